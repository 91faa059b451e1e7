/* Reaching inodes without a name, for those who have kept a file handle. */
#include "fs/internal.h"

int fs_lookup_number(struct fs *fs, uint64_t ino, struct fs_entry *entry)
{
    const struct geometry *geometry = &fs->volume.geometry;
    if (ino > geometry->inode_count || inode_is_reserved(geometry, ino))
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
