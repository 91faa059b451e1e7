/* What values in inodes of their own mean for the inode whose xattrs they are. */
#include "inode/xattr.h"
#include "inode/xattr_values.h"

#include <linux/limits.h>

int xattr_count_value_inodes(struct inode *inode, uint64_t *count)
{
    struct xattr_set set = {0};
    int err = inode->volume->geometry.has_xattr_inodes ? xattr_set_load(inode, &set) : 0;
    *count = 0;
    for (size_t i = 0; i < set.list.count; i++)
        *count += set.list.items[i].value_ino != 0;
    xattr_set_free(&set);
    return err;
}

/* A set that cannot be loaded will fail the change too. */
unsigned xattr_credits(struct inode *inode, size_t value_bytes)
{
    const struct geometry *geometry = &inode->volume->geometry;
    if (!geometry->has_xattr_inodes)
        return XATTR_CREDITS;
    struct xattr_set set;
    unsigned credits = XATTR_CREDITS + 2 * VALUE_REFERENCE_CREDITS;
    xattr_set_load(inode, &set);
    for (size_t i = 0; i < set.list.count; i++) {
        const struct xattr *xattr = &set.list.items[i];
        credits += xattr_block_names_inode(xattr);
        /* An ACL is stored again by chmod, and by each new file that inherits it. */
        if (xattr->key.space == XATTR_SPACE_ACL_ACCESS ||
            xattr->key.space == XATTR_SPACE_ACL_DEFAULT)
            value_bytes = max_u64(value_bytes, min_u64(xattr->value_bytes, XATTR_SIZE_MAX));
    }
    xattr_set_free(&set);
    return credits + (value_bytes ? xattr_value_store_credits(geometry, value_bytes) : 0);
}

static int remove_value_inode(struct handle *handle, struct inode *inode,
                              const struct xattr_list *list, const struct xattr *xattr)
{
    bool has_left = false;
    int err =
        xattr->place == XATTR_IN_BLOCK ? xattr_leave_shared_block(handle, inode, &has_left) : 0;
    for (size_t i = 0; has_left && !err && i < list->count; i++)
        if (xattr_block_names_inode(&list->items[i]))
            err = xattr_value_uncharge(handle, inode, &list->items[i]);
    if (err || has_left)
        return err;
    return xattr_apply(handle, inode,
                       &(struct xattr_change){.key = xattr->key, .space_class = SPACE_POOL});
}

int xattr_remove_value_inodes(struct inode *inode)
{
    int err = 0;
    for (bool has_more = inode->volume->geometry.has_xattr_inodes; !err && has_more;) {
        struct xattr_set set;
        err = xattr_set_load(inode, &set);
        const struct xattr *found = NULL;
        for (size_t i = 0; !err && !found && i < set.list.count; i++)
            found = set.list.items[i].value_ino ? &set.list.items[i] : NULL;
        has_more = found != NULL;
        struct handle handle;
        if (found &&
            !(err = journal_start(inode->volume->journal, xattr_credits(inode, 0), &handle)))
            err = inode_store_and_stop(&handle, inode,
                                       remove_value_inode(&handle, inode, &set.list, found));
        xattr_set_free(&set);
        xattr_values_reap(inode->table);
    }
    return err;
}
