/*
 * The preloaded map: a file's extents in memory, kept in step with the tree. It is made of pieces
 * that each begin as a copy of one leaf, so that neither loading nor a change costs more for a huge
 * file than for a small one. A tree that fits in its root is in memory as it is.
 */
#include "base/counters.h"
#include "extent/internal.h"

enum {
    LEAVES_AT_OPEN = 8,
    /* A piece that grows past this is dropped, and comes back as several. */
    MAX_PIECE_EXTENTS = 1024,
};

/* All the extents in [first, end), in order. */
struct piece {
    uint32_t first;
    uint32_t end;
    size_t count;
    struct extent *extents;
};

struct preloaded {
    struct block_map *map;
    struct piece *pieces; /* in order; they do not overlap */
    size_t count;
    size_t capacity;
    bool is_closed; /* and so on the budget's list */
    TAILQ_ENTRY(preloaded) link;
};

void preload_budget_init(struct preload_budget *budget, uint64_t bytes)
{
    *budget = (struct preload_budget){.bytes_left = (int64_t)bytes};
    TAILQ_INIT(&budget->closed);
}

static int64_t cost_of(size_t extents)
{
    return (int64_t)(sizeof(struct piece) + extents * sizeof(struct extent));
}

/* The first piece that ends after `lblk`, or their count. */
static size_t find_piece(const struct preloaded *preloaded, uint32_t lblk)
{
    size_t low = 0;
    size_t high = preloaded->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (preloaded->pieces[middle].end <= lblk)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* How many extents start at or before `lblk`. */
static size_t count_up_to(const struct piece *piece, uint32_t lblk)
{
    size_t low = 0;
    size_t high = piece->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (piece->extents[middle].lblk <= lblk)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_preloadable(const struct block_map *map)
{
    return map->budget && map->kind == MAP_EXTENTS;
}

bool preloaded_lookup(struct block_map *map, uint32_t lblk, struct extent *run)
{
    if (is_preloadable(map) && map->root->eh_depth == 0)
        return tree_lookup(map, lblk, run) == 0;
    const struct preloaded *preloaded = map->preloaded;
    size_t place = preloaded ? find_piece(preloaded, lblk) : 0;
    if (!preloaded || place == preloaded->count || preloaded->pieces[place].first > lblk)
        return false;
    const struct piece *piece = &preloaded->pieces[place];
    size_t next = count_up_to(piece, lblk);
    *run = extents_run_at(lblk, next > 0 ? &piece->extents[next - 1] : NULL,
                          next < piece->count ? &piece->extents[next] : NULL, piece->end);
    return true;
}

static void set_closed(struct block_map *map, bool is_closed)
{
    struct preload_budget *budget = map->budget;
    if (!map->preloaded || map->preloaded->is_closed == is_closed)
        return;
    map->preloaded->is_closed = is_closed;
    pthread_mutex_lock(&budget->mutex);
    if (is_closed)
        TAILQ_INSERT_TAIL(&budget->closed, map->preloaded, link);
    else
        TAILQ_REMOVE(&budget->closed, map->preloaded, link);
    budget->closed_count += is_closed ? 1 : -1;
    pthread_mutex_unlock(&budget->mutex);
}

static void drop_piece(struct block_map *map, size_t place)
{
    struct preloaded *preloaded = map->preloaded;
    struct piece *piece = &preloaded->pieces[place];
    map->budget->bytes_left += cost_of(piece->count);
    free(piece->extents);
    memmove(piece, piece + 1, (--preloaded->count - place) * sizeof(*piece));
}

void preloaded_discard(struct block_map *map)
{
    if (!map->preloaded)
        return;
    set_closed(map, false);
    while (map->preloaded->count > 0)
        drop_piece(map, map->preloaded->count - 1);
    free(map->preloaded->pieces);
    free(map->preloaded);
    map->preloaded = NULL;
}

/* A map that is on the list stays in memory, since unloading it takes it off under the mutex. */
static bool discard_a_closed_map(struct preload_budget *budget)
{
    pthread_mutex_lock(&budget->mutex);
    struct preloaded *victim;
    TAILQ_FOREACH (victim, &budget->closed, link)
        if (lock_try_exclusive(&victim->map->lock, RANK_BLOCK_MAP))
            break;
    pthread_mutex_unlock(&budget->mutex);
    if (!victim)
        return false;
    struct block_map *map = victim->map;
    preloaded_discard(map);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return true;
}

/* The last piece may overdraw the budget. */
static bool make_room(struct preload_budget *budget)
{
    while (budget->bytes_left <= 0)
        if (budget->closed_count == 0 || !discard_a_closed_map(budget))
            return false;
    return true;
}

bool preloaded_can_grow(const struct block_map *map)
{
    return is_preloadable(map) && (map->budget->bytes_left > 0 || map->budget->closed_count > 0);
}

/* False if none of it lies within the piece. */
static bool clip(struct extent *extent, const struct piece *piece)
{
    if (extent->lblk >= piece->end || extent_end(extent) <= piece->first)
        return false;
    extent_skip(extent, piece->first - min_u64(piece->first, extent->lblk));
    extent->length = min_u64(extent->length, piece->end - extent->lblk);
    return true;
}

static void copy_leaf(const extent_node *leaf, struct piece *piece)
{
    piece->extents = must_alloc(leaf->eh_entries * sizeof(*piece->extents));
    for (unsigned i = 0; i < leaf->eh_entries; i++) {
        struct extent extent = extent_leaf_get(leaf, i);
        if (clip(&extent, piece))
            piece->extents[piece->count++] = extent;
    }
}

/* A failure is left to the lookup that needs the leaf; the rest of the file may be fine. */
uint32_t preloaded_add_leaf(struct block_map *map, uint32_t lblk)
{
    DEBUG_ASSERT(lock_is_held_exclusively(&map->lock));
    if (!is_preloadable(map) || map->root->eh_depth == 0 || !make_room(map->budget))
        return LBLK_END;
    if (!map->preloaded) {
        map->preloaded = must_zalloc(sizeof(*map->preloaded));
        map->preloaded->map = map;
        set_closed(map, !map->is_open);
    }
    struct preloaded *preloaded = map->preloaded;
    size_t place = find_piece(preloaded, lblk);
    if (place < preloaded->count && preloaded->pieces[place].first <= lblk)
        return preloaded->pieces[place].end;
    struct tree_path path;
    if (tree_descend(map, lblk, &path) != 0)
        return LBLK_END;

    /* Since its neighbours were copied, the tree's leaves may have split or merged. */
    struct piece piece = {
        .first = max_u64(path.first, place > 0 ? preloaded->pieces[place - 1].end : 0),
        .end = min_u64(path.limit,
                       place < preloaded->count ? preloaded->pieces[place].first : LBLK_END),
    };
    copy_leaf(path.levels[path.depth].node, &piece);
    tree_release(map, &path);
    preloaded->pieces =
        grow_array(preloaded->pieces, &preloaded->capacity, preloaded->count + 1, sizeof(piece));
    memmove(preloaded->pieces + place + 1, preloaded->pieces + place,
            (preloaded->count++ - place) * sizeof(piece));
    preloaded->pieces[place] = piece;
    map->budget->bytes_left -= cost_of(piece.count);
    COUNT(preload_extents, piece.count);
    return piece.end;
}

/* Returns how many extents the piece has gained. */
static int64_t apply_to_piece(struct piece *piece, const struct extent *change)
{
    size_t next = count_up_to(piece, change->lblk);
    size_t first = next - min_u64(next, 2);
    size_t end = min_u64(count_up_to(piece, extent_end(change) - 1) + 1, piece->count);
    struct extent after[EDIT_MAX_AFTER];
    unsigned made = extents_overlay(piece->extents + first, end - first, change, false, after);
    int64_t growth = (int64_t)made - (int64_t)(end - first);

    if (growth > 0)
        piece->extents = must_realloc(piece->extents, (piece->count + growth) * sizeof(*after));
    memmove(piece->extents + first + made, piece->extents + end,
            (piece->count - end) * sizeof(*after));
    memcpy(piece->extents + first, after, made * sizeof(*after));
    piece->count += growth;
    if (growth < 0)
        piece->extents = must_realloc(piece->extents, piece->count * sizeof(*after));
    return growth;
}

void preloaded_apply(struct block_map *map, const struct extent *change)
{
    struct preloaded *preloaded = map->preloaded;
    if (!preloaded)
        return;
    for (size_t place = find_piece(preloaded, change->lblk); place < preloaded->count;) {
        struct piece *piece = &preloaded->pieces[place];
        struct extent part = *change;
        if (!clip(&part, piece))
            break;
        int64_t growth = apply_to_piece(piece, &part);
        if (growth != 0)
            map->budget->bytes_left -= growth * (int64_t)sizeof(part);
        if (piece->count > MAX_PIECE_EXTENTS || (growth > 0 && !make_room(map->budget)))
            drop_piece(map, place);
        else
            place++;
    }
}

void map_open(struct block_map *map, struct preload_budget *budget)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    bool is_first = !map->budget;
    map->budget = budget;
    map->is_open = true;
    set_closed(map, false);
    if (is_first && is_preloadable(map)) {
        COUNT(preload_files, 1);
        COUNT(preload_extents, map->root->eh_depth == 0 ? map->root->eh_entries : 0);
    }
    uint32_t lblk = 0;
    for (unsigned leaves = 0; leaves < LEAVES_AT_OPEN && lblk < LBLK_END; leaves++)
        lblk = preloaded_add_leaf(map, lblk);
    unlock(&map->lock, RANK_BLOCK_MAP);
}

void map_close(struct block_map *map)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    map->is_open = false;
    set_closed(map, true);
    unlock(&map->lock, RANK_BLOCK_MAP);
}

void map_unload(struct block_map *map)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    preloaded_discard(map);
    map->budget = NULL;
    unlock(&map->lock, RANK_BLOCK_MAP);
}
