#include "base/counters.h"
#include "extent/internal.h"
#include "format/inode_record.h"

enum {
    /* Each costs a cache lookup, and perhaps a revoke. */
    METADATA_BLOCKS_PER_STEP = 128
};

void map_init_root(struct block_map *map)
{
    extent_node_init(map->root, INODE_ROOT_BYTES, 0);
}

int map_lookup(struct block_map *map, uint32_t lblk, struct extent *run)
{
    int err = 0;
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    if (map->preloaded) {
        *run = preloaded_lookup(map->preloaded, lblk);
        COUNT(map_hits, 1);
    } else {
        err = tree_lookup(map, lblk, run);
        COUNT(map_misses, 1);
    }
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}

uint64_t map_block_count(struct block_map *map)
{
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    uint64_t count = *map->block_count;
    unlock(&map->lock, RANK_BLOCK_MAP);
    return count;
}

static int apply(struct handle *handle, struct block_map *map, const struct extent *change,
                 enum space_class reach)
{
    int err = tree_apply(handle, map, change, reach);
    if (!err)
        preloaded_apply(map, change);
    else if (err != -ENOSPC)
        preloaded_discard(map); /* the tree may have changed all the same */
    return err;
}

static int fill_hole(struct handle *handle, struct block_map *map, const struct fill *fill,
                     struct extent *run)
{
    struct volume *volume = map->volume;
    uint32_t group = group_of_inode(&volume->geometry, map->ino);
    struct block_request request = {
        .goal = run->pblk,
        .group = group - group % volume->geometry.groups_per_flex,
        .count = run->length,
        .growing_room = fill->growing_room,
        .reach = fill->reach,
    };
    struct block_range given;
    int err = blocks_allocate(handle, volume, &request, &given);
    if (err)
        return err;
    run->pblk = given.first;
    run->length = given.end - given.first;
    err = apply(handle, map, run, max_u64(fill->reach, SPACE_POOL));
    if (!err) {
        *map->block_count += run->length;
        return 0;
    }
    int undo_err = blocks_free(handle, volume, run->pblk, run->length);
    return undo_err ? undo_err : err;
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
    run->length =
        min_u64(run->length, wanted == EXTENT_WRITTEN ? EXTENT_MAX_WRITTEN : EXTENT_MAX_UNWRITTEN);
    if (was == EXTENT_HOLE)
        return fill_hole(handle, map, fill, run);
    return apply(handle, map, run, max_u64(fill->reach, SPACE_POOL));
}

int map_fill(struct handle *handle, struct block_map *map, const struct fill *fill,
             struct extent *done)
{
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    int err = tree_lookup(map, fill->lblk, done);
    if (!err)
        err = fill_run(handle, map, fill, done);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}

static int free_run(struct handle *handle, struct block_map *map, struct extent *run,
                    bool holds_metadata)
{
    const struct geometry *geometry = &map->volume->geometry;
    uint64_t group_end = group_first_block(geometry, group_of_block(geometry, run->pblk) + 1);
    run->length = min_u64(run->length, group_end - run->pblk);
    if (holds_metadata)
        run->length = min_u64(run->length, METADATA_BLOCKS_PER_STEP);

    int err =
        apply(handle, map, &(struct extent){run->lblk, run->length, 0, EXTENT_HOLE}, SPACE_POOL);
    if (err)
        return err;
    *map->block_count -= min_u64(*map->block_count, run->length);
    for (uint32_t i = 0; holds_metadata && i < run->length; i++)
        journal_forget(handle, run->pblk + i);
    if (!holds_metadata)
        journal_forget_data(handle, run->pblk, run->length);
    return blocks_free(handle, map->volume, run->pblk, run->length);
}

int map_free(struct handle *handle, struct block_map *map, uint32_t *lblk, uint32_t end,
             bool holds_metadata)
{
    struct extent run;
    lock_exclusive(&map->lock, RANK_BLOCK_MAP);
    int err = tree_lookup(map, *lblk, &run);
    if (!err) {
        run.length = min_u64(run.length, end - *lblk);
        if (run.state != EXTENT_HOLE)
            err = free_run(handle, map, &run, holds_metadata);
    }
    unlock(&map->lock, RANK_BLOCK_MAP);
    if (!err)
        *lblk += run.length;
    return err;
}
