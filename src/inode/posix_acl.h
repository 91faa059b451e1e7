/* ACLs as an inode keeps them: in step with its mode. Locking is as for xattrs. */
#pragma once

#include "format/acl.h"
#include "inode/xattr.h"

/* `space` is one of the two ACL spaces. `*acl` is NULL if there is none, else to free(). */
int inode_acl_get(struct inode *inode, enum xattr_space space, struct acl **acl);
/* NULL removes. An access ACL also sets the mode's permission bits. */
int inode_acl_set(struct handle *handle, struct inode *inode, enum xattr_space space,
                  const struct acl *acl, enum space_class space_class);
int inode_acl_chmod(struct handle *handle, struct inode *inode, mode_t mode,
                    enum space_class space_class);
/* Gives a new inode its directory's default ACL, narrowed to the mode that was asked for. */
int inode_acl_inherit(struct handle *handle, struct inode *inode, struct acl *inherited,
                      enum space_class space_class);
