/* A group's two bitmaps: loaded, built when uninitialised, and sealed after a change. */
#pragma once

#include "alloc/volume.h"

enum bitmap_kind {
    BITMAP_OF_BLOCKS,
    BITMAP_OF_INODES,
};

int group_bitmap_get(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                     struct page **bitmap);
/*
 * Ends a change made under the group's mutex: updates checksums and flags, unlocks, and adds the
 * bitmap and the descriptor to the transaction.
 */
void group_bitmap_end_change(struct handle *handle, struct volume *volume, uint32_t number,
                             enum bitmap_kind kind, struct page *bitmap);
