/* Adding and removing names of existing inodes, and the link counts that follow. */
#include "fs/internal.h"

static bool may_stop_counting(const struct inode *dir)
{
    return dir->volume->geometry.has_dir_nlink && has_flags(dir, EXT2_INDEX_FL);
}

int check_name_is_free(struct inode *dir, const char *name)
{
    uint32_t ino;
    int err = dir_lookup(dir, name_of(name), &ino);
    if (err == -ENOENT)
        return 0;
    return err ? err : -EEXIST;
}

int check_can_add(const struct inode *dir, bool adds_subdirectory)
{
    if (dir->record.links == 0)
        return -ENOENT;
    if (has_flags(dir, EXT2_IMMUTABLE_FL))
        return -EPERM;
    if (has_flags(dir, EXT4_ENCRYPT_FL))
        return -ENOKEY;
    bool is_full = dir->record.links >= EXT2_LINK_MAX && !may_stop_counting(dir);
    return adds_subdirectory && is_full ? -EMLINK : 0;
}

int check_can_remove(struct inode *dir, struct inode *victim)
{
    uint32_t protection = EXT2_IMMUTABLE_FL | EXT2_APPEND_FL;
    if (victim->record.links == 0)
        return inode_damaged(victim, "it has a name, but no links");
    return has_flags(dir, protection) || has_flags(victim, protection) ? -EPERM : 0;
}

int check_victim_kind(struct inode *victim, bool means_directory)
{
    if (!S_ISDIR(victim->type))
        return means_directory ? -ENOTDIR : 0;
    return means_directory ? dir_check_empty(victim) : -EISDIR;
}

static int add_link(struct fs *fs, const struct caller *caller, struct inode *inode,
                    struct inode *dir, const char *name, const struct holdings *holdings)
{
    struct handle handle;
    int err = journal_start(fs->journal,
                            DIR_ADD_CREDITS + holdings->credits + 2 * INODE_STORE_CREDITS, &handle);
    if (err)
        return err;
    err = dir_add(&handle, dir, name_of(name), inode, caller_space_class(fs, caller));
    if (!err)
        err = ghost_revive(&handle, inode, holdings);
    if (!err) {
        inode_touch_contents(dir);
        as_node(inode)->found_in = dir->ino;
        inode->record.links++;
        inode->record.ctime = inode_now(inode);
        err = inode_store(&handle, inode);
    }
    return inode_store_and_stop(&handle, dir, err);
}

/* A ghost that is too large for add_link()'s handle becomes an orphan first. */
static int prepare_ghost(struct inode *inode, struct holdings *holdings)
{
    holdings_survey(inode, holdings);
    return holdings->error == -EFBIG ? ghost_make_orphan(inode, holdings) : holdings->error;
}

static int link_locked(struct fs *fs, const struct caller *caller, struct inode *inode,
                       struct inode *dir, const char *name)
{
    int err = check_can_add(dir, false);
    if (!err)
        err = check_name_is_free(dir, name);
    if (!err && has_flags(inode, EXT2_IMMUTABLE_FL | EXT2_APPEND_FL))
        err = -EPERM;
    if (!err && inode->record.links >= EXT2_LINK_MAX)
        err = -EMLINK;
    if (!err)
        err = check_project(dir, inode);
    if (!err)
        err = dir_prepare_change(dir, caller_space_class(fs, caller));
    if (err)
        return err;
    /* A temporary file is named once it is complete, so its data must not come later. */
    if (inode->record.links == 0 && (err = writeback_range_locked(inode, 0, LBLK_END)))
        return err;

    inode_expand(dir, caller_space_class(fs, caller));
    inode_expand(inode, caller_space_class(fs, caller));
    struct holdings holdings = {.credits = ORPHAN_CREDITS};
    if (inode_is_ghost(inode))
        err = prepare_ghost(inode, &holdings);
    if (!err)
        err = add_link(fs, caller, inode, dir, name, &holdings);
    holdings_free(&holdings);
    return err;
}

int fs_link(struct fs *fs, const struct caller *caller, struct inode *inode, struct inode *dir,
            const char *name, struct fs_entry *entry)
{
    int err = check_directory_change(fs, dir, name);
    if (!err)
        err = S_ISDIR(inode->type) ? -EPERM : fs_wake(fs);
    if (err)
        return err;
    unsigned tries = 0;
    do {
        /* A ghost may be given a new map, and an orphan must not be in the middle of a truncation.
         */
        struct range_lock lock;
        range_lock_whole(&lock, inode);
        inode_lock(dir);
        inode_lock(inode);
        err = link_locked(fs, caller, inode, dir, name);
        inode_unlock(inode);
        range_unlock(&lock);
        err = end_directory_change(fs, dir, err);
    } while (fs_should_retry(fs, err, &tries));
    err = fs_end_change(fs, err);
    if (!err) {
        use_inode(inode);
        fill_entry(inode, entry);
    }
    return err;
}

static int remove_locked(struct dir_spot *spot, struct inode *victim, bool means_directory)
{
    int err = check_can_remove(spot->dir, victim);
    if (!err)
        err = check_victim_kind(victim, means_directory);
    return err ? err : remove_link(spot, victim);
}

static int remove_name(struct fs *fs, struct inode *dir, const char *name, bool means_directory)
{
    int err = check_directory_change(fs, dir, name);
    if (!err)
        err = fs_wake(fs);
    if (err)
        return err;
    struct dir_spot spot = {0};
    struct inode *victim = NULL;
    inode_lock(dir);
    err = dir_find(dir, name_of(name), &spot);
    if (!err)
        err = child_get(dir, spot.entry->inode, &victim);
    if (!err) {
        inode_lock(victim);
        err = remove_locked(&spot, victim, means_directory);
        inode_unlock(victim);
    }
    dir_spot_release(&spot);
    err = end_directory_change(fs, dir, err);
    fs_forget(fs, victim, 1);
    return fs_end_change(fs, err);
}

int fs_unlink(struct fs *fs, struct inode *dir, const char *name)
{
    return remove_name(fs, dir, name, false);
}

int fs_rmdir(struct fs *fs, struct inode *dir, const char *name)
{
    return remove_name(fs, dir, name, true);
}
