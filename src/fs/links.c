/* Adding and removing names of existing inodes, and the link counts that follow. */
#include "fs/internal.h"

/* An indexed directory with too many subdirectories to count. */
#define LINKS_UNCOUNTED 1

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

void count_subdirectory(struct inode *dir, int change)
{
    uint16_t *links = &dir->record.links;
    if (change > 0 && *links != LINKS_UNCOUNTED)
        *links = *links < EXT2_LINK_MAX ? *links + 1 : LINKS_UNCOUNTED;
    if (change < 0 && *links > 2)
        --*links;
}

int drop_link(struct fs *fs, struct handle *handle, struct inode *inode)
{
    inode->record.links = S_ISDIR(inode->type) ? 0 : inode->record.links - 1;
    inode->record.ctime = inode_now(inode);
    int err = inode_store(handle, inode);
    if (err || inode->record.links > 0)
        return err;
    fs->last_unlink_ns = monotonic_ns();
    return orphan_add(handle, inode);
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
        err = dir_prepare_change(dir, caller_reach(fs, caller));
    if (err)
        return err;
    /* A temporary file is named once it is complete, so its data must not come later. */
    if (inode->record.links == 0 &&
        (err = writeback_range_locked(&fs->flusher, inode, 0, LBLK_END)))
        return err;

    struct handle handle;
    err = journal_start(fs->journal, DIR_ADD_CREDITS + ORPHAN_CREDITS + 2 * INODE_STORE_CREDITS,
                        &handle);
    if (err)
        return err;
    err = dir_add(&handle, dir, name_of(name), inode, caller_reach(fs, caller));
    if (!err) {
        inode_touch_contents(dir);
        inode->record.links++;
        inode->record.ctime = inode_now(inode);
        err = inode_store(&handle, inode);
    }
    if (!err)
        err = orphan_remove(&handle, inode);
    return inode_store_and_stop(&handle, dir, err);
}

int fs_link(struct fs *fs, const struct caller *caller, struct inode *inode, struct inode *dir,
            const char *name, struct fs_entry *entry)
{
    int err = check_directory_change(fs, dir, name);
    if (err || S_ISDIR(inode->type))
        return err ? err : -EPERM;
    unsigned tries = 0;
    do {
        inode_lock(dir);
        inode_lock(inode);
        err = link_locked(fs, caller, inode, dir, name);
        inode_unlock(inode);
        err = end_directory_change(fs, dir, err);
    } while (fs_should_retry(fs, err, &tries));
    if (!err) {
        use_inode(inode);
        fill_entry(inode, entry);
    }
    return err;
}

static int remove_locked(struct fs *fs, struct dir_spot *spot, struct inode *victim,
                         bool means_directory)
{
    struct inode *dir = spot->dir;
    int err = check_can_remove(dir, victim);
    if (!err)
        err = check_victim_kind(victim, means_directory);
    struct handle handle;
    if (!err)
        err = journal_start(fs->journal,
                            DIR_EDIT_CREDITS + ORPHAN_CREDITS + 2 * INODE_STORE_CREDITS, &handle);
    if (err)
        return err;
    err = dir_remove(&handle, spot);
    if (err)
        return journal_stop(&handle, err);
    count_subdirectory(dir, -means_directory);
    inode_touch_contents(dir);
    return inode_store_and_stop(&handle, dir, drop_link(fs, &handle, victim));
}

static int remove_name(struct fs *fs, struct inode *dir, const char *name, bool means_directory)
{
    int err = check_directory_change(fs, dir, name);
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
        err = remove_locked(fs, &spot, victim, means_directory);
        inode_unlock(victim);
    }
    dir_spot_release(&spot);
    err = end_directory_change(fs, dir, err);
    fs_forget(fs, victim, 1);
    return err;
}

int fs_unlink(struct fs *fs, struct inode *dir, const char *name)
{
    return remove_name(fs, dir, name, false);
}

int fs_rmdir(struct fs *fs, struct inode *dir, const char *name)
{
    return remove_name(fs, dir, name, true);
}
