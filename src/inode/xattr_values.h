/*
 * ea_inode: xattr values in inodes of their own. Such a *value inode* never changes its contents,
 * and counts the entries that name it. An entry in a shared xattr block counts once, but each of
 * the block's inodes is charged for the value.
 *
 * One that loses its last reference becomes an orphan, until xattr_values_reap() deletes it.
 */
#pragma once

#include "format/xattr_area.h"
#include "inode/inode.h"

/* An entry's reference: the value's inode, and making that an orphan. */
#define VALUE_REFERENCE_CREDITS (1 + ORPHAN_CREDITS)

static inline bool xattr_block_names_inode(const struct xattr *xattr)
{
    return xattr->value_ino && xattr->place == XATTR_IN_BLOCK;
}

/* With the owner locked. `value` has room for all of it. */
int xattr_value_read(struct inode *owner, const struct xattr *xattr, uint8_t *value);

unsigned xattr_value_store_credits(const struct geometry *geometry, size_t bytes);
/* These need the owner locked exclusively. The caller stores it. */
/* Puts the entry's value into an inode, or finds one that has it, and charges the owner. */
int xattr_value_store(struct handle *handle, struct inode *owner, struct xattr *xattr,
                      enum space_class space_class);
/* Undoes that. */
int xattr_value_remove(struct handle *handle, struct inode *owner, const struct xattr *xattr);
/* Only the one or the other half, for when the owner leaves a shared block. */
int xattr_value_add_references(struct handle *handle, struct inode *owner,
                               const struct xattr *xattr, int change);
int xattr_value_uncharge(struct handle *handle, struct inode *owner, const struct xattr *xattr);

/* Hold no handle. */
void xattr_values_reap(struct inode_table *table);
