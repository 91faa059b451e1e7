/* Project ids, which let a quota cover a tree of directories. */
#include "fs/internal.h"

int check_project(const struct inode *dir, const struct inode *inode)
{
    bool is_foreign =
        has_flags(dir, EXT4_PROJINHERIT_FL) && dir->record.project != inode->record.project;
    return is_foreign ? -EXDEV : 0;
}

uint32_t fs_get_project(struct inode *inode)
{
    inode_lock_shared(inode);
    uint32_t project = inode->record.project;
    inode_unlock(inode);
    return project;
}

static int set_locked(struct fs *fs, const struct caller *caller, struct inode *inode,
                      uint32_t project)
{
    if (has_flags(inode, EXT2_IMMUTABLE_FL) ||
        (!caller_is_root(caller) && caller->uid != inode->record.uid))
        return -EPERM;
    inode_expand(inode, caller_space_class(fs, caller));
    if (!inode_record_has_project(&inode->record))
        return -EOVERFLOW;
    struct inode_record wanted = inode->record;
    wanted.project = project;
    struct handle handle;
    int err = transfer_quota(fs, caller, inode, &wanted);
    if (!err)
        err = journal_start(fs->journal, INODE_STORE_CREDITS + QUOTA_CREDITS, &handle);
    if (err)
        return err;
    inode->record.project = project;
    inode->record.ctime = inode_now(inode);
    return inode_store_and_stop(&handle, inode, 0);
}

int fs_set_project(struct fs *fs, const struct caller *caller, struct inode *inode,
                   uint32_t project)
{
    if (project == fs_get_project(inode))
        return 0;
    if (!fs->volume.geometry.has_projects)
        return -EOPNOTSUPP;
    int err = fs_is_read_only(fs) ? -EROFS : fs_wake(fs);
    if (err)
        return err;
    unsigned tries = 0;
    do {
        inode_lock(inode);
        err = set_locked(fs, caller, inode, project);
        inode_unlock(inode);
    } while (fs_should_retry(fs, err, &tries));
    return fs_end_change(fs, err);
}
