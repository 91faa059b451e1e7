/*
 * Inline data: contents that begin in the inode's root and go on in the xattr system.data. We read
 * and shrink it where it is, since a full disk must allow that, and move it to a block for any
 * other change. Callers hold the inode's lock.
 */
#pragma once

#include "inode/xattr.h"

#define INLINE_END_CREDITS (MAP_STEP_CREDITS + XATTR_CREDITS + 1)

static inline bool inode_is_inline(const struct inode *inode)
{
    return inode->record.flags & EXT4_INLINE_DATA_FL;
}

/* A private page with all that is stored, and then zeros. */
int inline_read(struct inode *inode, struct page **contents);
/* Stores `bytes`, or as many as were stored before if that is less. The caller stores the inode. */
int inline_write(struct handle *handle, struct inode *inode, const uint8_t *contents, size_t bytes);
/*
 * Gives the inode a map. Unless `pblk` is NULL, that has a first block, which the caller puts into
 * the same transaction. With no space for it, nothing changes. The caller stores the inode.
 */
int inline_end(struct handle *handle, struct inode *inode, enum space_class space_class,
               uint64_t *pblk);
