/* A group's two bitmaps: loaded, built when uninitialised, and sealed after a change. */
#pragma once

#include "alloc/volume.h"

enum bitmap_kind {
    BITMAP_OF_BLOCKS,
    BITMAP_OF_INODES,
};

/* A run of bits in one group's block bitmap. */
struct clusters {
    uint32_t group;
    uint32_t start;
    uint32_t count;
};

/* All that the blocks touch. They lie within one group. */
static inline struct clusters clusters_of(const struct geometry *geometry, uint64_t pblk,
                                          uint32_t count)
{
    uint32_t group = group_of_block(geometry, pblk);
    uint32_t offset = pblk - group_first_block(geometry, group);
    uint32_t start = offset >> geometry->cluster_shift;
    return (struct clusters){group, start,
                             clusters_for(geometry, (uint64_t)offset + count) - start};
}

static inline struct block_range blocks_of(const struct geometry *geometry, struct clusters run)
{
    uint64_t first =
        group_first_block(geometry, run.group) + ((uint64_t)run.start << geometry->cluster_shift);
    return (struct block_range){first, first + ((uint64_t)run.count << geometry->cluster_shift)};
}

/* If the bitmap turns out to be damaged, this also calls group_bitmap_give_up(). */
int group_bitmap_get(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                     struct page **bitmap);
/* With no handle open: verifies a changed bitmap, and the descriptor that changed with it. */
const char *group_verify_change(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                                const struct page *bitmap);
/* Nothing more is allocated from the bitmap, or counted as usable. Hold no mutex. */
void group_bitmap_give_up(struct volume *volume, uint32_t number, enum bitmap_kind kind);
/* volume_damaged(), for a bitmap that loaded and then proved wrong. Also gives it up. */
int group_bitmap_damaged(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                         const char *problem);
/*
 * Ends a change made under the group's mutex: updates checksums and flags, unlocks, and adds the
 * bitmap and the descriptor to the transaction.
 */
void group_bitmap_end_change(struct handle *handle, struct volume *volume, uint32_t number,
                             enum bitmap_kind kind, struct page *bitmap);
