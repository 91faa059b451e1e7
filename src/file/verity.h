/*
 * Verifying the contents of a file that has fs-verity. Such a file never changes. As in Linux, a
 * mismatch fails the read with EIO, and is no damage to the volume.
 */
#pragma once

#include "file/state.h"
#include "format/verity.h"

/* The units of the tree that one read has verified so far. */
struct verity_walk {
    struct inode *inode;
    const struct verity_tree *tree;
    struct verity_step {
        struct page *page; /* NULL until a unit of this level is verified */
        uint64_t unit_at;
    } steps[VERITY_MAX_LEVELS];
};

/* With the inode locked. */
static inline bool file_has_verity(const struct inode *inode)
{
    return S_ISREG(inode->type) && has_flags(inode, EXT4_VERITY_FL);
}

/* Hold no lock. `*tree` is to free(), and NULL on failure. */
int verity_open(struct inode *inode, struct verity_tree **tree);
/* With a range locked. Begin a walk with its first two fields, and end it whatever the result. */
int verity_check_block(struct verity_walk *walk, uint32_t lblk, const uint8_t *data);
void verity_end_walk(struct verity_walk *walk);
