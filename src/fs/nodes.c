/* Reaching inodes by name, and letting go of them. */
#include "fs/internal.h"

bool caller_is_root(const struct caller *caller)
{
    return caller->uid == 0 || caller->acts_as_root;
}

bool caller_in_group(const struct caller *caller, gid_t gid)
{
    return caller->gid == gid || (caller->has_group && caller->has_group(caller, gid));
}

enum space_class caller_reach(const struct fs *fs, const struct caller *caller)
{
    const struct ext2_super_block *super = fs->volume.super;
    bool is_privileged = caller_is_root(caller) || fs->config.shares_reserved_blocks ||
                         caller->uid == super->s_def_resuid ||
                         (super->s_def_resgid != 0 && caller_in_group(caller, super->s_def_resgid));
    return is_privileged ? SPACE_ROOT : SPACE_USER;
}

static int check_name(const struct inode *dir, const char *name)
{
    if (!S_ISDIR(dir->type))
        return -ENOTDIR;
    if (!name)
        return 0;
    if (strlen(name) > EXT2_NAME_LEN)
        return -ENAMETOOLONG;
    return !*name || strchr(name, '/') || name_is_dots(name_of(name)) ? -EINVAL : 0;
}

int check_directory_change(const struct fs *fs, const struct inode *dir, const char *name)
{
    int err = check_name(dir, name);
    return !err && fs_is_read_only(fs) ? -EROFS : err;
}

void use_inode(struct inode *inode)
{
    inode_hold(inode);
    inode->users++;
}

int child_get(struct inode *dir, uint32_t ino, struct inode **child)
{
    if (ino == dir->ino || ino == EXT2_ROOT_INO) {
        inode_damaged(dir, "a name in it leads to itself or to the root");
        return -EUCLEAN;
    }
    int err = inode_get(dir->table, ino, INODE_BY_NAME, child);
    if (!err)
        (*child)->users++;
    return err;
}

void fill_entry(struct inode *inode, struct fs_entry *entry)
{
    entry->inode = inode;
    entry->generation = inode->record.generation;
}

int fs_lookup(struct inode *dir, const char *name, struct fs_entry *entry)
{
    int err = check_name(dir, name);
    if (err)
        return err;
    uint32_t ino;
    struct inode *child;
    inode_lock_shared(dir);
    err = dir_lookup(dir, name_of(name), &ino);
    if (!err)
        err = child_get(dir, ino, &child);
    inode_unlock(dir);
    if (!err)
        fill_entry(child, entry);
    return err;
}

void fs_forget(struct fs *fs, struct inode *inode, uint64_t uses)
{
    if (!inode || uses == 0)
        return;
    bool is_dead = false;
    if (atomic_fetch_sub(&inode->users, uses) == uses && fs->volume.journal) {
        inode_lock(inode);
        is_dead = inode->record.links == 0 && inode->users == 0;
        /* A temporary file's data need never reach the device. */
        if (is_dead)
            flusher_discard(&fs->flusher, inode);
        inode_unlock(inode);
    }
    inode->references -= uses - 1;
    inode_put(inode);
    if (is_dead)
        fs_note_change(fs);
}

int fs_readdir(struct fs *fs, struct inode *dir, uint64_t cookie, dir_visitor *visit, void *context)
{
    if (!S_ISDIR(dir->type))
        return -ENOTDIR;
    touch_atime(fs, dir);
    inode_lock_shared(dir);
    int err = dir->record.links > 0 ? dir_list(dir, cookie, visit, context) : -ENOENT;
    inode_unlock(dir);
    return err;
}

int fs_readdir_entry(struct inode *dir, const struct dir_item *item, struct fs_entry *entry)
{
    struct inode *child;
    int err = child_get(dir, item->ino, &child);
    if (!err)
        fill_entry(child, entry);
    return err;
}

int fs_readlink(struct fs *fs, struct inode *inode, char **target)
{
    if (!S_ISLNK(inode->type))
        return -EINVAL;
    touch_atime(fs, inode);
    inode_lock_shared(inode);
    int err = symlink_read(inode, target);
    inode_unlock(inode);
    return err;
}
