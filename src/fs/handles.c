/* Reaching inodes without a name, for those who have kept a file handle. */
#include "fs/internal.h"

/* These have ordinary numbers, but no names. */
static bool belongs_to_volume(const struct ext2_super_block *super, uint32_t ino)
{
    return ino == super->s_journal_inum || ino == super->s_orphan_file_inum ||
           ino == super->s_usr_quota_inum || ino == super->s_grp_quota_inum ||
           ino == super->s_prj_quota_inum;
}

int fs_lookup_number(struct fs *fs, uint64_t ino, struct fs_entry *entry)
{
    const struct geometry *geometry = &fs->volume.geometry;
    if ((ino < geometry->first_user_ino && ino != EXT2_ROOT_INO) || ino > geometry->inode_count ||
        belongs_to_volume(fs->volume.super, ino))
        return -ESTALE;
    struct inode *inode;
    int err = inode_get_if_used(&fs->files.inodes, ino, &inode);
    if (err)
        return err;
    inode_lock_shared(inode);
    bool has_name = inode->record.links > 0 && !has_flags(inode, EXT4_EA_INODE_FL);
    as_node(inode)->users += has_name;
    inode_unlock(inode);
    if (!has_name) {
        inode_put(inode);
        return -ESTALE;
    }
    fill_entry(inode, entry);
    return 0;
}

int fs_lookup_parent(struct inode *dir, struct fs_entry *entry)
{
    struct inode *parent;
    int err = S_ISDIR(dir->type) ? parent_get(dir, &parent) : -ENOTDIR;
    if (err)
        return err;
    as_node(parent)->users++;
    fill_entry(parent, entry);
    return 0;
}
