#include "base/counters.h"
#include "extent/internal.h"
#include "format/inode_record.h"

enum {
    /* Each costs a cache lookup, and perhaps a revoke. */
    METADATA_BLOCKS_PER_STEP = 128
};

void map_reset(struct block_map *map, enum map_kind kind)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    preloaded_discard(map);
    map->kind = kind;
    memset(map->root, 0, INODE_ROOT_BYTES);
    if (kind == MAP_EXTENTS)
        extent_node_init(map->root, INODE_ROOT_BYTES, 0);
    unlock(&map->lock, RANK_BLOCK_MAP);
}

void map_restore(struct block_map *map, const uint8_t *root, uint64_t block_count)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    preloaded_discard(map);
    memcpy(map->root, root, INODE_ROOT_BYTES);
    map_charge(map, (int64_t)(block_count - *map->block_count));
    unlock(&map->lock, RANK_BLOCK_MAP);
}

const char *map_verify_root(const struct block_map *map)
{
    if (map->kind == MAP_NONE)
        return NULL;
    return map->kind == MAP_EXTENTS ? tree_verify_root(map) : indirect_verify_root(map);
}

int map_lookup_locked(struct block_map *map, uint32_t lblk, struct extent *run)
{
    DEBUG_ASSERT(lock_is_held(&map->lock));
    if (map->kind != MAP_NONE)
        return map->kind == MAP_EXTENTS ? tree_lookup(map, lblk, run)
                                        : indirect_lookup(map, lblk, run);
    *run = (struct extent){lblk, LBLK_END - lblk, 0, EXTENT_HOLE};
    return 0;
}

int map_lookup(struct block_map *map, uint32_t lblk, struct extent *run)
{
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    bool is_hit = preloaded_lookup(map, lblk, run);
    int err = is_hit ? 0 : map_lookup_locked(map, lblk, run);
    bool should_load = !is_hit && !err && preloaded_can_grow(map);
    unlock(&map->lock, RANK_BLOCK_MAP);
    COUNT(map_hits, is_hit);
    COUNT(map_misses, !is_hit);
    /* The leaf is cached now. If others are using the map, a later lookup will copy it. */
    if (should_load && lock_try_exclusive(&map->lock, RANK_BLOCK_MAP)) {
        preloaded_add_leaf(map, lblk);
        unlock(&map->lock, RANK_BLOCK_MAP);
    }
    return err;
}

uint64_t map_block_count(struct block_map *map)
{
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    uint64_t count = *map->block_count;
    unlock(&map->lock, RANK_BLOCK_MAP);
    return count;
}

/* A damaged inode may count fewer blocks than it has. */
void map_charge(struct block_map *map, int64_t blocks)
{
    bool is_short = blocks < 0 && (uint64_t)-blocks > *map->block_count;
    *map->block_count = is_short ? 0 : *map->block_count + blocks;
    if (blocks > 0)
        quota_take(map->payers, (struct quota_usage){.blocks = blocks}, SPACE_PROMISED);
    else
        quota_give_back(map->payers, (struct quota_usage){.blocks = -blocks});
}

uint64_t map_max_bytes(const struct block_map *map)
{
    const struct geometry *geometry = &map->volume->geometry;
    if (map->kind != MAP_INDIRECT)
        return geometry->max_file_bytes;
    return min_u64(geometry->max_file_bytes, indirect_max_blocks(geometry)
                                                 << geometry->block_shift);
}

/* An extent tree's split can climb higher, but so rarely that the volume's pool covers it. */
unsigned map_growth_blocks(const struct block_map *map, uint32_t lblk)
{
    return map->kind == MAP_INDIRECT ? max_u64(indirect_depth(&map->volume->geometry, lblk), 1) : 1;
}

int map_allocate_range(struct handle *handle, struct block_map *map,
                       const struct block_request *request, struct block_range *given)
{
    uint32_t cluster = blocks_per_cluster(&map->volume->geometry);
    struct block_request allowed = *request;
    allowed.count = quota_take_blocks(map->payers, round_up(request->count, cluster), cluster,
                                      request->space_class);
    int err = allowed.count ? blocks_allocate(handle, map->volume, &allowed, given) : -EDQUOT;
    uint64_t count = err ? 0 : given->end - given->first;
    *map->block_count += count;
    quota_give_back(map->payers, (struct quota_usage){.blocks = allowed.count - count});
    if (err)
        return err;
    return map->is_disowned
               ? blocks_disown(handle, map->volume, given->first, given->end - given->first)
               : 0;
}

int map_free_range(struct handle *handle, struct block_map *map, uint64_t pblk, uint32_t count)
{
    map_charge(map, -(int64_t)round_up(count, blocks_per_cluster(&map->volume->geometry)));
    if (!map->is_disowned)
        return blocks_free(handle, map->volume, pblk, count);
    blocks_free_disowned(handle, map->volume, pblk, count);
    return 0;
}

int map_block_allocate(struct handle *handle, struct block_map *map, enum block_kind kind,
                       enum space_class space_class, struct page **buffer)
{
    struct volume *volume = map->volume;
    struct block_request request = {
        .group = group_of_inode(&volume->geometry, map->ino),
        .count = 1,
        .space_class = space_class,
        .needs_32_bits = map->kind == MAP_INDIRECT,
    };
    struct block_range given;
    int err = map_allocate_range(handle, map, &request, &given);
    if (err)
        return err;
    *buffer = buffer_create(volume->cache, given.first, buffer_kind(kind, map->ino));
    return 0;
}

int map_block_free(struct handle *handle, struct block_map *map, uint64_t pblk)
{
    journal_forget(handle, pblk);
    if (!map->volume->is_replaying)
        return map_free_range(handle, map, pblk, 1);
    map_charge(map, -(int64_t)blocks_per_cluster(&map->volume->geometry));
    return blocks_free_at_once(handle, map->volume, pblk);
}

static int apply(struct handle *handle, struct block_map *map, const struct extent *change,
                 enum space_class space_class)
{
    DEBUG_ASSERT(lock_is_held_exclusively(&map->lock));
    if (map->kind == MAP_INDIRECT)
        return indirect_apply(handle, map, change, space_class);
    int err = tree_apply(handle, map, change, space_class);
    if (!err)
        preloaded_apply(map, change);
    else if (err != -ENOSPC)
        preloaded_discard(map); /* the tree may have changed all the same */
    return err;
}

static int allocate_run(struct handle *handle, struct block_map *map, const struct fill *fill,
                        struct extent *run)
{
    struct volume *volume = map->volume;
    uint32_t group = group_of_inode(&volume->geometry, map->ino);
    uint32_t skip = offset_in_cluster(&volume->geometry, run->lblk);
    struct block_request request = {
        .goal = run->pblk,
        .group = group - group % volume->geometry.groups_per_flex,
        .count = skip + run->length,
        .growing_room = fill->growing_room,
        .space_class = fill->space_class,
    };
    if (map->kind == MAP_INDIRECT)
        indirect_shape_request(map, run->lblk, &request);
    struct block_range given;
    int err = map_allocate_range(handle, map, &request, &given);
    if (err)
        return err;
    run->pblk = given.first + skip;
    run->length = min_u64(run->length, given.end - run->pblk);
    err = apply(handle, map, run, max_u64(fill->space_class, SPACE_POOL));
    if (!err) {
        map->last_pblk = given.end - 1;
        return 0;
    }
    int undo_err = map_free_range(handle, map, given.first, given.end - given.first);
    return undo_err ? undo_err : err;
}

static int fill_hole(struct handle *handle, struct block_map *map, const struct fill *fill,
                     struct extent *run)
{
    if (map->volume->geometry.cluster_shift == 0)
        return allocate_run(handle, map, fill, run);
    bool is_implied = false;
    int err = map->kind == MAP_EXTENTS
                  ? cluster_fit_hole(map, run, &is_implied)
                  : volume_damaged(map->volume, "it has indirect blocks, which bigalloc rules out",
                                   "inode %" PRIu32, map->ino);
    if (err)
        return err;
    return is_implied ? apply(handle, map, run, max_u64(fill->space_class, SPACE_POOL))
                      : allocate_run(handle, map, fill, run);
}

static int fill_run(struct handle *handle, struct block_map *map, const struct fill *fill,
                    struct extent *run)
{
    enum extent_state was = run->state;
    enum extent_state wanted = fill->kind == FILL_WRITTEN ? EXTENT_WRITTEN : EXTENT_UNWRITTEN;
    run->length = min_u64(run->length, fill->count);
    if (was == wanted || (was == EXTENT_WRITTEN && fill->kind == FILL_ALLOCATED))
        return 0;
    run->state = wanted;
    run->length = min_u64(run->length, extent_max_length(wanted));
    if (was == EXTENT_HOLE)
        return fill_hole(handle, map, fill, run);
    return apply(handle, map, run, max_u64(fill->space_class, SPACE_POOL));
}

int map_fill(struct handle *handle, struct block_map *map, const struct fill *fill,
             struct extent *done)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    int err = map_lookup_locked(map, fill->lblk, done);
    if (!err)
        err = fill_run(handle, map, fill, done);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}

static int free_run(struct handle *handle, struct block_map *map, struct extent *run,
                    bool holds_metadata)
{
    run->length = min_u64(run->length, blocks_to_group_end(&map->volume->geometry, run->pblk));
    if (holds_metadata)
        run->length = min_u64(run->length, METADATA_BLOCKS_PER_STEP);

    struct block_range own;
    int err = cluster_find_own(map, run, CLUSTERS_UNSHARED, &own);
    if (!err)
        err = apply(handle, map, &(struct extent){run->lblk, run->length, 0, EXTENT_HOLE},
                    SPACE_POOL);
    if (err)
        return err;
    for (uint32_t i = 0; holds_metadata && i < run->length; i++)
        journal_forget(handle, run->pblk + i);
    /* Data in a cluster that stays is not revoked: the file may log that block again at once. */
    if (own.first == own.end)
        return 0;
    if (!holds_metadata)
        journal_forget_data(handle, own.first, own.end - own.first);
    return map_free_range(handle, map, own.first, own.end - own.first);
}

int map_free(struct handle *handle, struct block_map *map, uint32_t *lblk, uint32_t end,
             bool holds_metadata)
{
    struct extent run;
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    int err = map_lookup_locked(map, *lblk, &run);
    if (!err) {
        run.length = min_u64(run.length, end - *lblk);
        if (run.state != EXTENT_HOLE)
            err = free_run(handle, map, &run, holds_metadata);
        else if (map->kind == MAP_INDIRECT)
            err = indirect_apply(handle, map, &run, SPACE_POOL);
    }
    unlock(&map->lock, RANK_BLOCK_MAP);
    if (!err)
        *lblk += run.length;
    return err;
}

static int place_run(struct handle *handle, struct block_map *map, const struct extent *old,
                     struct extent *run)
{
    bool was_mapped = old->state != EXTENT_HOLE;
    bool is_mapped = run->state != EXTENT_HOLE;
    run->length = min_u64(run->length, old->length);
    if (old->state == run->state && (!is_mapped || old->pblk == run->pblk))
        return 0;
    if (is_mapped)
        run->length = min_u64(run->length, extent_max_length(run->state));
    if (map->kind == MAP_INDIRECT) {
        if (run->state == EXTENT_UNWRITTEN || (run->pblk + run->length - is_mapped) >> 32)
            return -EOPNOTSUPP;
        struct block_request request = {.count = run->length};
        indirect_shape_request(map, run->lblk, &request);
        run->length = request.count;
    }
    /* Only the number of clusters matters, so the run's place in the file will do. */
    struct block_range own;
    int err = cluster_find_own(map, &(struct extent){run->lblk, run->length, run->lblk, run->state},
                               CLUSTERS_UNSHARED, &own);
    if (!err)
        err = apply(handle, map, run, SPACE_PROMISED);
    if (!err)
        map_charge(map, (is_mapped - was_mapped) * (int64_t)(own.end - own.first));
    return err;
}

int map_place(struct handle *handle, struct block_map *map, struct extent *rest)
{
    struct extent old;
    struct extent run = *rest;
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    int err = map_lookup_locked(map, rest->lblk, &old);
    if (!err)
        err = place_run(handle, map, &old, &run);
    unlock(&map->lock, RANK_BLOCK_MAP);
    if (!err)
        extent_skip(rest, run.length);
    return err;
}
