#include "inode/posix_acl.h"

static struct xattr_key key_of(enum xattr_space space)
{
    return (struct xattr_key){space, name_of("")};
}

int inode_acl_get(struct inode *inode, enum xattr_space space, struct acl **acl)
{
    *acl = NULL;
    if (inode->table->ignores_acls)
        return 0;
    uint8_t *value;
    size_t bytes;
    int err = xattr_get(inode, key_of(space), &value, &bytes);
    if (err)
        return err == -ENODATA ? 0 : err;
    *acl = acl_parse(value, bytes, ACL_FORM_DISK);
    free(value);
    /* A version number alone is an empty ACL. */
    return *acl || bytes == sizeof(uint32_t) ? 0 : inode_damaged(inode, "bad ACL");
}

int inode_acl_set(struct handle *handle, struct inode *inode, enum xattr_space space,
                  const struct acl *acl, enum space_class space_class)
{
    bool sets_mode = acl && space == XATTR_SPACE_ACL_ACCESS;
    struct xattr_change change = {.key = key_of(space), .space_class = space_class};
    uint8_t *value = NULL;
    if (acl && !(sets_mode && acl_is_just_a_mode(acl)))
        change.value = value = acl_serialise(acl, ACL_FORM_DISK, &change.bytes);
    int err = xattr_apply(handle, inode, &change);
    free(value);
    if (!err && sets_mode)
        inode->record.mode = (inode->record.mode & ~ACCESSPERMS) | acl_permissions(acl);
    return err;
}

int inode_acl_chmod(struct handle *handle, struct inode *inode, mode_t mode,
                    enum space_class space_class)
{
    struct acl *acl;
    int err = inode_acl_get(inode, XATTR_SPACE_ACL_ACCESS, &acl);
    if (acl) {
        acl_set_permissions(acl, mode);
        err = inode_acl_set(handle, inode, XATTR_SPACE_ACL_ACCESS, acl, space_class);
        free(acl);
    }
    if (!err)
        inode->record.mode = inode->type | (mode & ALLPERMS);
    return err;
}

int inode_acl_inherit(struct handle *handle, struct inode *inode, struct acl *inherited,
                      enum space_class space_class)
{
    if (S_ISDIR(inode->type)) {
        int err = inode_acl_set(handle, inode, XATTR_SPACE_ACL_DEFAULT, inherited, space_class);
        if (err)
            return err;
    }
    acl_set_permissions(inherited, acl_permissions(inherited) & inode->record.mode);
    return inode_acl_set(handle, inode, XATTR_SPACE_ACL_ACCESS, inherited, space_class);
}
