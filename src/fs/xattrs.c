/* Extended attributes and ACLs, as programs see them. */
#include "fs/internal.h"

#include <sys/xattr.h>

static bool is_acl(struct xattr_key key)
{
    return key.space == XATTR_SPACE_ACL_ACCESS || key.space == XATTR_SPACE_ACL_DEFAULT;
}

static int parse_key(const struct inode *inode, const char *name, struct xattr_key *key)
{
    int err = xattr_key_parse(name, key);
    return !err && is_acl(*key) && inode->table->ignores_acls ? -EOPNOTSUPP : err;
}

static int get_acl(struct inode *inode, enum xattr_space space, uint8_t **value, size_t *bytes)
{
    struct acl *acl;
    int err = inode_acl_get(inode, space, &acl);
    if (!acl)
        return err ? err : -ENODATA;
    *value = acl_serialise(acl, ACL_FORM_XATTR, bytes);
    free(acl);
    return 0;
}

int fs_getxattr(struct inode *inode, const char *name, uint8_t **value, size_t *bytes)
{
    struct xattr_key key;
    int err = parse_key(inode, name, &key);
    if (err)
        return err;
    inode_lock_shared(inode);
    err =
        is_acl(key) ? get_acl(inode, key.space, value, bytes) : xattr_get(inode, key, value, bytes);
    inode_unlock(inode);
    return err;
}

int fs_listxattr(const struct caller *caller, struct inode *inode, char **names, size_t *bytes)
{
    struct xattr_set set;
    inode_lock_shared(inode);
    int err = xattr_set_load(inode, &set);
    inode_unlock(inode);

    size_t capacity = 0;
    *names = NULL;
    *bytes = 0;
    for (size_t i = 0; !err && i < set.list.count; i++) {
        struct xattr_key key = set.list.items[i].key;
        const char *prefix = xattr_space_prefix(key.space);
        if (!prefix || (key.space == XATTR_SPACE_TRUSTED && !caller_is_root(caller)) ||
            (is_acl(key) && inode->table->ignores_acls))
            continue;
        size_t length = strlen(prefix) + key.name.length + 1;
        *names = grow_array(*names, &capacity, *bytes + length, 1);
        *(char *)mempcpy(stpcpy(*names + *bytes, prefix), key.name.text, key.name.length) = '\0';
        *bytes += length;
    }
    xattr_set_free(&set);
    return err;
}

static int set_acl(struct handle *handle, const struct caller *caller, struct inode *inode,
                   const struct xattr_change *change)
{
    enum xattr_space space = change->key.space;
    if (space == XATTR_SPACE_ACL_DEFAULT && !S_ISDIR(inode->type))
        return change->value ? -EACCES : 0;
    struct acl *acl = NULL;
    bool has_rules = change->value && change->bytes > sizeof(uint32_t);
    if (has_rules && !(acl = acl_parse(change->value, change->bytes, ACL_FORM_XATTR)))
        return -EINVAL;
    int err = inode_acl_set(handle, inode, space, acl, change->space_class);
    if (!err && acl && space == XATTR_SPACE_ACL_ACCESS && caller->drops_setid)
        inode->record.mode &= ~S_ISGID;
    free(acl);
    return err;
}

static int set_locked(struct fs *fs, const struct caller *caller, struct inode *inode,
                      const struct xattr_change *change)
{
    if (has_flags(inode, EXT2_IMMUTABLE_FL | EXT2_APPEND_FL))
        return -EPERM;
    inode_expand(inode, change->space_class);
    struct handle handle;
    int err = journal_start(fs->journal, xattr_credits(inode, change->bytes), &handle);
    if (err)
        return err;
    err = is_acl(change->key) ? set_acl(&handle, caller, inode, change)
                              : xattr_apply(&handle, inode, change);
    if (!err)
        inode->record.ctime = inode_now(inode);
    return inode_store_and_stop(&handle, inode, err);
}

int fs_setxattr(struct fs *fs, const struct caller *caller, struct inode *inode, const char *name,
                const void *value, size_t bytes, int flags)
{
    struct xattr_change change = {
        .value = value,
        .bytes = bytes,
        .flags = value ? flags : XATTR_REPLACE,
        .space_class = caller_space_class(fs, caller),
    };
    int err = fs_is_read_only(fs) ? -EROFS : parse_key(inode, name, &change.key);
    if (!err)
        err = fs_wake(fs);
    if (err)
        return err;
    bool may_fit = bytes < fs->volume.geometry.block_bytes || fs->volume.geometry.has_xattr_inodes;
    unsigned tries = 0;
    do {
        inode_lock(inode);
        err = set_locked(fs, caller, inode, &change);
        inode_unlock(inode);
    } while (may_fit && fs_should_retry(fs, err, &tries));
    return fs_end_change(fs, err);
}
