/* The preloaded map: a file's extents as one sorted array, kept in step with the tree. */
#include "base/counters.h"
#include "extent/internal.h"

/* Neighbours merge at any length here, so a run of the tree never spans two of these. */
struct preloaded {
    preload_budget *budget;
    struct extent *extents;
    size_t count;
    size_t capacity;
};

/* How many extents start at or before `lblk`. */
static size_t count_up_to(const struct preloaded *preloaded, uint32_t lblk)
{
    size_t low = 0;
    size_t high = preloaded->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (preloaded->extents[middle].lblk <= lblk)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct extent preloaded_lookup(const struct preloaded *preloaded, uint32_t lblk)
{
    size_t next = count_up_to(preloaded, lblk);
    return extents_run_at(lblk, next > 0 ? &preloaded->extents[next - 1] : NULL,
                          next < preloaded->count ? &preloaded->extents[next] : NULL, LBLK_END);
}

void preloaded_discard(struct block_map *map)
{
    struct preloaded *preloaded = map->preloaded;
    if (!preloaded)
        return;
    *preloaded->budget += (int64_t)preloaded->count;
    free(preloaded->extents);
    free(preloaded);
    map->preloaded = NULL;
}

void preloaded_apply(struct block_map *map, const struct extent *change)
{
    struct preloaded *preloaded = map->preloaded;
    if (!preloaded)
        return;
    size_t next = count_up_to(preloaded, change->lblk);
    size_t first = next - min_u64(next, 2);
    size_t end = min_u64(next + 1, preloaded->count);
    struct extent *extents = preloaded->extents = grow_array(
        preloaded->extents, &preloaded->capacity, preloaded->count + 2, sizeof(*extents));

    struct extent after[EDIT_MAX_AFTER];
    unsigned made = extents_overlay(extents + first, end - first, change, false, after);
    memmove(extents + first + made, extents + end, (preloaded->count - end) * sizeof(*extents));
    memcpy(extents + first, after, made * sizeof(*extents));

    int64_t growth = (int64_t)made - (int64_t)(end - first);
    preloaded->count += growth;
    if (growth != 0 && atomic_fetch_sub(preloaded->budget, growth) < growth)
        preloaded_discard(map);
}

static int load(struct block_map *map, preload_budget *budget)
{
    map->preloaded = must_zalloc(sizeof(*map->preloaded));
    map->preloaded->budget = budget;
    struct extent run;
    for (uint32_t lblk = 0; lblk < LBLK_END && map->preloaded; lblk += run.length) {
        int err = tree_lookup(map, lblk, &run);
        if (err) {
            preloaded_discard(map);
            return err;
        }
        if (run.state != EXTENT_HOLE)
            preloaded_apply(map, &run);
    }
    if (map->preloaded) {
        COUNT(preload_files, 1);
        COUNT(preload_extents, map->preloaded->count);
    }
    return 0;
}

int map_preload(struct block_map *map, preload_budget *budget)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    int err = map->preloaded || map->kind != MAP_EXTENTS ? 0 : load(map, budget);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}

void map_unload(struct block_map *map)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    preloaded_discard(map);
    unlock(&map->lock, RANK_BLOCK_MAP);
}
