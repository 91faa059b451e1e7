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
/* Gives the inode its own copy of a shared block. The caller stores the inode. */
int xattr_unshare_block(struct handle *handle, struct inode *inode);
