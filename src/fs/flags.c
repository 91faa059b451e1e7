/* The inode flags that lsattr shows and chattr changes. */
#include "fs/internal.h"

#define VISIBLE_FLAGS (EXT2_FL_USER_VISIBLE | EXT4_VERITY_FL)
#define DIRECTORY_FLAGS (EXT2_DIRSYNC_FL | EXT2_TOPDIR_FL | EXT4_CASEFOLD_FL | EXT4_PROJINHERIT_FL)
/* TOPDIR, and those from NODUMP on, are only stored, for backup tools and for the kernel. */
#define SETTABLE_FLAGS                                                                             \
    (GUARDING_FLAGS | EXT2_SYNC_FL | EXT2_NOATIME_FL | DIRECTORY_FLAGS | EXT2_NODUMP_FL |          \
     EXT2_SECRM_FL | EXT2_UNRM_FL | EXT2_COMPR_FL | EXT2_NOTAIL_FL)
/* As in ext4, a request to change these is ignored, since chattr = drops them. */
#define IGNORED_FLAGS                                                                              \
    (EXT2_INDEX_FL | EXT4_EXTENTS_FL | EXT4_INLINE_DATA_FL | EXT4_ENCRYPT_FL | EXT4_VERITY_FL)

uint32_t fs_get_flags(struct inode *inode)
{
    inode_lock_shared(inode);
    uint32_t flags = inode->record.flags & VISIBLE_FLAGS;
    inode_unlock(inode);
    return flags;
}

static int refuse_without_opens(const struct fs *fs)
{
    if (log_allowed())
        log_line("%s: no file can be made immutable or append-only, since the kernel stopped "
                 "reporting opens before the remount; mount again, as rw or with opens=always",
                 fs->device->path);
    return -EOPNOTSUPP;
}

static int check_change(const struct fs *fs, const struct caller *caller, struct inode *inode,
                        uint32_t flags)
{
    uint32_t changed = (flags ^ (inode->record.flags & VISIBLE_FLAGS)) & ~IGNORED_FLAGS;
    if (!caller_is_root(caller) && (caller->uid != inode->record.uid || (changed & GUARDING_FLAGS)))
        return -EPERM;
    if ((changed & ~SETTABLE_FLAGS) || ((flags & DIRECTORY_FLAGS) && !S_ISDIR(inode->type)))
        return -EOPNOTSUPP;
    if ((changed & flags & GUARDING_FLAGS) && S_ISREG(inode->type) && fs->has_given_up_opens)
        return refuse_without_opens(fs);
    bool stays_immutable = has_flags(inode, flags & EXT2_IMMUTABLE_FL);
    if (changed && stays_immutable)
        return -EPERM;
    if (!(changed & EXT4_CASEFOLD_FL))
        return 0;
    return inode->volume->geometry.has_casefold ? dir_check_empty(inode) : -EOPNOTSUPP;
}

int fs_set_flags(struct fs *fs, const struct caller *caller, struct inode *inode, uint32_t flags)
{
    bool freezes = flags & ~fs_get_flags(inode) & EXT2_IMMUTABLE_FL;
    struct page_sums *sums = freezes ? page_sums_take(fs, caller, inode, SUMS_FOR_IMMUTABLE) : NULL;
    if (fs_is_read_only(fs) || fs_wake(fs) != 0) {
        free(sums);
        return -EROFS;
    }
    struct handle handle;
    inode_lock(inode);
    int err = check_change(fs, caller, inode, flags);
    if (!err) {
        inode_expand(inode, caller_space_class(fs, caller));
        err = journal_start(fs->journal, INODE_STORE_CREDITS, &handle);
    }
    if (!err) {
        inode->record.flags = (inode->record.flags & ~SETTABLE_FLAGS) | (flags & SETTABLE_FLAGS);
        inode->record.ctime = inode_now(inode);
        err = inode_store_and_stop(&handle, inode, 0);
    }
    if (!err && sums)
        page_sums_replace(inode, sums);
    else
        free(sums);
    inode_unlock(inode);
    return fs_end_change(fs, err);
}
