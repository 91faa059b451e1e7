/* Listing all the blocks that a map leads to, its own included. */
#include "extent/internal.h"

int map_blocks_add(struct block_map *map, struct map_blocks *blocks, struct map_range range)
{
    const struct geometry *geometry = &map->volume->geometry;
    /* A damaged map can name the same tables over and over. */
    blocks->total += range.count;
    if (blocks->total > min_u64(*map->block_count, geometry->block_count))
        return -EUCLEAN;
    while (range.count > 0) {
        uint32_t count = min_u64(range.count, blocks_to_group_end(geometry, range.pblk));
        struct map_range *last = blocks->count > 0 ? &blocks->ranges[blocks->count - 1] : NULL;
        if (last && last->pblk + last->count == range.pblk &&
            last->holds_metadata == range.holds_metadata &&
            group_of_block(geometry, last->pblk) == group_of_block(geometry, range.pblk)) {
            last->count += count;
        } else {
            blocks->ranges =
                grow_array(blocks->ranges, &blocks->capacity, blocks->count + 1, sizeof(range));
            blocks->ranges[blocks->count++] =
                (struct map_range){range.pblk, count, range.holds_metadata};
        }
        range.pblk += count;
        range.count -= count;
    }
    return 0;
}

static int compare_ranges(const void *a, const void *b)
{
    return compare_u64(((const struct map_range *)a)->pblk, ((const struct map_range *)b)->pblk);
}

void map_blocks_sort(struct map_blocks *blocks)
{
    if (blocks->count > 1)
        qsort(blocks->ranges, blocks->count, sizeof(*blocks->ranges), compare_ranges);
}

int map_list_blocks(struct block_map *map, bool holds_metadata, struct map_blocks *blocks)
{
    int err = 0;
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    if (map->kind == MAP_EXTENTS)
        err = tree_list(map, holds_metadata, blocks);
    else if (map->kind == MAP_INDIRECT)
        err = indirect_list(map, holds_metadata, blocks);
    unlock(&map->lock, RANK_BLOCK_MAP);
    if (map->volume->geometry.cluster_shift > 0)
        cluster_round_list(&map->volume->geometry, blocks);
    return err;
}
