/*
 * For reproducible images. When a block or an inode number becomes free depends on when commits and
 * FORGETs happen, so none is handed out again before the volume has run out. Blocks are zeroed
 * first, since what reached them depends on the same.
 */
#pragma once

#include "alloc/bitmaps.h"

/* From now on, what is freed comes here. */
void quarantine_start(struct volume *volume);
/* These two take NULL. */
void quarantine_destroy(struct quarantine *quarantine);
uint32_t quarantine_count_inodes(struct quarantine *quarantine);

/* They are still held, and their free has been committed. Neither suspends. */
void quarantine_add_blocks(struct quarantine *quarantine, struct clusters run);
void quarantine_add_inode(struct quarantine *quarantine, uint32_t ino);

/* True if blocks are yet to be zeroed, or on their way here. */
bool quarantine_has_remains(struct volume *volume);
/* Hold no lock. The first zeroes the blocks, durably; the second then gives everything back. */
int quarantine_erase(struct volume *volume);
int quarantine_release(struct volume *volume);
