/*
 * Under bigalloc a file owns whole clusters, though it maps single blocks. A block has the same
 * offset in its cluster in the file as on the disk, and a cluster is freed with its last block.
 */
#include "extent/internal.h"

/* The first run within [from, end) that is no hole, or else a hole. */
static int find_mapped(struct block_map *map, uint64_t from, uint64_t end, struct extent *run)
{
    *run = (struct extent){.state = EXTENT_HOLE};
    int err = 0;
    for (; !err && from < min_u64(end, LBLK_END) && run->state == EXTENT_HOLE; from += run->length)
        err = map_lookup_locked(map, from, run);
    return err;
}

static uint32_t cluster_start(const struct block_map *map, uint32_t lblk)
{
    return lblk - offset_in_cluster(&map->volume->geometry, lblk);
}

static uint64_t cluster_end(const struct block_map *map, uint32_t lblk)
{
    return (uint64_t)cluster_start(map, lblk) + blocks_per_cluster(&map->volume->geometry);
}

/* Where a mapped block of [from, end) puts `lblk`, all in one cluster; 0 if there is none. */
static int imply(struct block_map *map, uint32_t lblk, uint32_t from, uint64_t end, uint64_t *pblk)
{
    struct extent run;
    int err = find_mapped(map, from, end, &run);
    *pblk = 0;
    if (err || run.state == EXTENT_HOLE)
        return err;
    if (offset_in_cluster(&map->volume->geometry, run.pblk - run.lblk) != 0)
        return volume_damaged(map->volume, "a block is out of line with its cluster",
                              "inode %" PRIu32, map->ino);
    *pblk = run.pblk - run.lblk + lblk;
    return 0;
}

int cluster_fit_hole(struct block_map *map, struct extent *hole, bool *is_implied)
{
    uint64_t end = cluster_end(map, hole->lblk);
    uint64_t pblk;
    int err = imply(map, hole->lblk, cluster_start(map, hole->lblk), end, &pblk);
    *is_implied = pblk != 0;
    if (*is_implied) {
        hole->pblk = pblk;
        hole->length = min_u64(hole->length, end - hole->lblk);
        return blocks_are_ordinary(map->volume, pblk, hole->length)
                   ? 0
                   : volume_damaged(map->volume, "one of its clusters holds metadata",
                                    "inode %" PRIu32, map->ino);
    }
    uint32_t last = extent_end(hole) - 1;
    if (!err && last >= end)
        err = imply(map, last, last + 1, cluster_end(map, last), &pblk);
    if (pblk)
        hole->length = cluster_start(map, last) - hole->lblk;
    return err;
}

int cluster_find_own(struct block_map *map, const struct extent *run, enum cluster_claim claim,
                     struct block_range *own)
{
    const struct geometry *geometry = &map->volume->geometry;
    uint32_t cluster = blocks_per_cluster(geometry);
    struct extent before;
    struct extent after = {.state = EXTENT_HOLE};
    int err = find_mapped(map, cluster_start(map, run->lblk), run->lblk, &before);
    if (!err && claim == CLUSTERS_UNSHARED)
        err = find_mapped(map, extent_end(run), cluster_end(map, extent_end(run) - 1), &after);
    own->first = run->pblk - offset_in_cluster(geometry, run->pblk);
    own->end = clusters_for(geometry, run->pblk + run->length) << geometry->cluster_shift;
    own->first += before.state == EXTENT_HOLE ? 0 : cluster;
    own->end = max_u64(own->first, own->end - (after.state == EXTENT_HOLE ? 0 : cluster));
    return err;
}

void cluster_round_list(const struct geometry *geometry, struct map_blocks *blocks)
{
    map_blocks_sort(blocks);
    size_t kept = 0;
    uint64_t done = 0;
    blocks->total = 0;
    for (size_t i = 0; i < blocks->count; i++) {
        struct map_range range = blocks->ranges[i];
        uint64_t first = max_u64(done, range.pblk - offset_in_cluster(geometry, range.pblk));
        uint64_t end = clusters_for(geometry, range.pblk + range.count) << geometry->cluster_shift;
        if (first < end) {
            blocks->ranges[kept++] = (struct map_range){first, end - first, range.holds_metadata};
            blocks->total += end - first;
            done = end;
        }
    }
    blocks->count = kept;
}

int map_fit_hole(struct block_map *map, struct extent *hole, bool *is_implied)
{
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    int err = cluster_fit_hole(map, hole, is_implied);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}

int map_earlier_in_cluster(struct block_map *map, uint32_t lblk, uint64_t *pblk)
{
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    int err = imply(map, lblk, cluster_start(map, lblk), lblk, pblk);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}

int map_clusters_begun(struct block_map *map, const struct extent *run, struct block_range *own)
{
    lock_shared(&map->lock, RANK_BLOCK_MAP);
    int err = cluster_find_own(map, run, CLUSTERS_BEGUN, own);
    unlock(&map->lock, RANK_BLOCK_MAP);
    return err;
}
