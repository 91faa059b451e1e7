/* A group's two bitmaps: loaded, built when uninitialised, and sealed after a change. */
#pragma once

#include "alloc/volume.h"

enum bitmap_kind {
    BITMAP_OF_BLOCKS,
    BITMAP_OF_INODES,
};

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
