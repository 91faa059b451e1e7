/* Making files, directories, symlinks and special files. */
#include "fs/internal.h"

static uint32_t inherited_flags(const struct inode *dir, mode_t mode)
{
    uint32_t mask = EXT2_NODUMP_FL | EXT2_NOATIME_FL;
    if (S_ISREG(mode) || S_ISDIR(mode))
        mask |= EXT2_SECRM_FL | EXT2_UNRM_FL | EXT2_COMPR_FL | EXT2_SYNC_FL | EXT2_NOCOMPR_FL |
                EXT3_JOURNAL_DATA_FL | EXT2_NOTAIL_FL;
    if (S_ISDIR(mode))
        mask |= EXT2_DIRSYNC_FL | EXT4_CASEFOLD_FL | EXT4_PROJINHERIT_FL;
    return dir->record.flags & mask;
}

static struct inode_record new_record(const struct fs *fs, const struct caller *caller,
                                      const struct inode *dir, const struct new_node *node,
                                      bool has_default_acl)
{
    struct timespec now =
        inode_time_clamp(dir->volume->geometry.wanted_extra_bytes, volume_clock(dir->volume));
    struct inode_record record = {
        .mode = node->mode & ~(has_default_acl ? 0 : caller->umask & ACCESSPERMS),
        .uid = caller->uid,
        .gid = caller->gid,
        .project = has_flags(dir, EXT4_PROJINHERIT_FL) ? dir->record.project : 0,
        .flags = inherited_flags(dir, node->mode),
        .atime = now,
        .mtime = now,
        .ctime = now,
    };
    if (fs->config.inherits_group) {
        record.gid = dir->record.gid;
    } else if (dir->record.mode & S_ISGID) {
        record.gid = dir->record.gid;
        record.mode |= S_ISDIR(node->mode) ? S_ISGID : 0;
    }
    if (S_ISLNK(node->mode)) {
        record.mode = S_IFLNK | ACCESSPERMS;
        record.disk_size = strlen(node->target);
    }
    if (S_ISCHR(node->mode) || S_ISBLK(node->mode))
        inode_record_set_device(&record, node->device);
    return record;
}

int node_prepare(struct fs *fs, const struct caller *caller, struct inode *dir, unsigned *credits)
{
    /* A directory inherits two ACLs. */
    *credits = INODE_CREATE_CREDITS + CONTENTS_ADD_CREDITS + 2 * xattr_credits(dir, 0);
    if (!fs->files.inodes.quota)
        return 0;
    struct inode_record record = new_record(fs, caller, dir, &(struct new_node){0}, false);
    return quota_prepare(&fs->files.inodes, &record);
}

int node_begin(struct fs *fs, struct handle *handle, const struct caller *caller, struct inode *dir,
               const struct new_node *node, struct inode **inode)
{
    *inode = NULL;
    struct acl *acl = NULL;
    int err = S_ISLNK(node->mode) ? 0 : inode_acl_get(dir, XATTR_SPACE_ACL_DEFAULT, &acl);
    struct inode_record record = new_record(fs, caller, dir, node, acl != NULL);
    enum space_class space_class = caller_space_class(fs, caller);
    if (!err)
        err = inode_create_within_quota(handle, dir, &record, space_class, inode);
    if (!err && acl)
        err = inode_acl_inherit(handle, *inode, acl, space_class);
    if (!err && S_ISDIR(node->mode))
        err = dir_format(handle, *inode, dir->ino, space_class);
    if (!err && S_ISLNK(node->mode))
        err = symlink_write(handle, *inode, node->target, space_class);
    free(acl);
    return err;
}

static int create_locked(struct fs *fs, const struct caller *caller, struct inode *dir,
                         const struct new_node *node, struct inode **inode)
{
    int err = check_can_add(dir, S_ISDIR(node->mode));
    if (!err && node->name)
        err = check_name_is_free(dir, node->name);
    if (!err && node->name)
        err = dir_prepare_change(dir, caller_space_class(fs, caller));
    if (!err && node->name)
        inode_expand(dir, caller_space_class(fs, caller));
    unsigned credits;
    if (!err)
        err = node_prepare(fs, caller, dir, &credits);
    struct handle handle;
    if (!err)
        err = journal_start(fs->journal, credits + DIR_ADD_CREDITS + INODE_STORE_CREDITS, &handle);
    if (err)
        return err;

    err = node_begin(fs, &handle, caller, dir, node, inode);
    if (!node->name)
        return journal_stop(&handle, node_finish(&handle, *inode, false, err));
    if (!err)
        err = dir_add(&handle, dir, name_of(node->name), *inode, caller_space_class(fs, caller));
    if (!err) {
        as_node(*inode)->found_in = dir->ino;
        count_subdirectory(dir, S_ISDIR(node->mode));
        inode_touch_contents(dir);
    }
    return inode_store_and_stop(&handle, dir, node_finish(&handle, *inode, !err, err));
}

static int check_node(const struct fs *fs, const struct inode *dir, const struct new_node *node)
{
    if (dir_type_of_mode(node->mode) == EXT2_FT_UNKNOWN || S_ISLNK(node->mode) != !!node->target)
        return -EINVAL;
    if (node->target && !*node->target)
        return -ENOENT;
    if (node->target && strlen(node->target) >= fs->volume.geometry.block_bytes)
        return -ENAMETOOLONG;
    return check_directory_change(fs, dir, node->name);
}

int fs_create(struct fs *fs, const struct caller *caller, struct inode *dir,
              const struct new_node *node, struct fs_entry *entry)
{
    int err = check_node(fs, dir, node);
    if (!err)
        err = fs_wake(fs);
    if (err)
        return err;
    struct inode *inode;
    unsigned tries = 0;
    do {
        inode = NULL;
        inode_lock(dir);
        err = create_locked(fs, caller, dir, node, &inode);
        if (inode)
            as_node(inode)->users++;
        err = end_directory_change(fs, dir, err);
        if (err)
            fs_forget(fs, inode, 1);
    } while (fs_should_retry(fs, err, &tries));
    bool is_made = !err;
    err = fs_end_change(fs, err);
    if (!err)
        fill_entry(inode, entry);
    else if (is_made)
        fs_forget(fs, inode, 1);
    return err;
}
