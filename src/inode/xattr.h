/*
 * An inode's extended attributes, in its slot or in one block, which other inodes may share.
 * Callers hold the inode's lock: shared to read, exclusive to change, and then they store it.
 */
#pragma once

#include "format/xattr_area.h"
#include "inode/inode.h"

/* The inode, an old block and a new one, and the allocation of each. */
#define XATTR_CREDITS (INODE_STORE_CREDITS + 2 * (1 + BLOCK_ALLOC_CREDITS))

/* All of an inode's attributes. The list points into copies that this owns. */
struct xattr_set {
    struct xattr_list list;
    uint8_t *bytes;
    size_t spare_bytes; /* the room in the inode */
};

/* Free the set whatever the result. */
int xattr_set_load(struct inode *inode, struct xattr_set *set);
void xattr_set_free(struct xattr_set *set);

/* A copy of the value, to free(). -ENODATA if there is none. */
int xattr_get(struct inode *inode, struct xattr_key key, uint8_t **value, size_t *bytes);

struct xattr_change {
    struct xattr_key key;
    const void *value; /* NULL removes */
    size_t bytes;
    int flags; /* XATTR_CREATE or XATTR_REPLACE */
    enum space_class space_class;
};

int xattr_apply(struct handle *handle, struct inode *inode, const struct xattr_change *change);
/* Makes the inode's block hold those of the list that belong there, or releases it. */
int xattr_store_block(struct handle *handle, struct inode *inode, struct xattr_list *list,
                      enum space_class space_class);
int xattr_release_block(struct handle *handle, struct inode *inode);
/* Does nothing if the block is the inode's alone. It keeps no reference to the block's values. */
int xattr_leave_shared_block(struct handle *handle, struct inode *inode, bool *has_left);
/* Gives the inode its own copy of a shared block. The caller stores the inode. */
int xattr_unshare_block(struct handle *handle, struct inode *inode);

/* xattr_owner.c */
/* What changing one xattr to a value of that size needs: more than XATTR_CREDITS only under
 * ea_inode.
 */
unsigned xattr_credits(struct inode *inode, size_t value_bytes);
/* Before a deletion, with no handle: lets go of the values that are in inodes of their own. */
int xattr_remove_value_inodes(struct inode *inode);
int xattr_count_value_inodes(struct inode *inode, uint64_t *count);
