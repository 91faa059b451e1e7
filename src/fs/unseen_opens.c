/*
 * Files that the client opens without telling us. Such a file counts as open from the first call
 * that borrows it until the client forgets the inode. Once the volume is writable, it counts as
 * open for writing too, and as mapped.
 */
#include "fs/internal.h"

/* Readers of one file that are this far apart each get their own readahead. */
#define STREAM_REGION_BYTES (256 * MIB)

enum fs_opens fs_judge_opens(struct fs *fs, bool may_be_remounted)
{
    /*
     * Only an open can give ENOKEY, or load a verity descriptor. A client that owns the times
     * leaves more to it as well, and so does a reproducible image.
     */
    if (fs->volume.journal || fs->config.client_owns_times || fs->config.is_reproducible ||
        (~fs->volume.geometry.foreign_inode_flags & (EXT4_ENCRYPT_FL | EXT4_VERITY_FL)))
        return FS_OPENS_NEEDED;
    enum fs_opens need =
        may_be_remounted && !fs->config.skips_replay ? guarded_files_search(fs) : FS_OPENS_NEEDLESS;
    /* In this order, so that a remount and a chattr cannot both slip in between. */
    if (need == FS_OPENS_NEEDLESS && !fs->volume.journal)
        fs->has_given_up_opens = true;
    return fs->volume.journal ? FS_OPENS_NEEDED : need;
}

/* It may use the reserved blocks, since refusing root's stores would lose them. */
static struct fs_file unseen_writer(struct inode *inode)
{
    return (struct fs_file){.inode = inode, .is_privileged = true};
}

/* With the inode locked exclusively. */
static void assume_writer(struct fs *fs, struct inode *inode)
{
    struct node *node = as_node(inode);
    if (!fs->volume.journal || !node->has_unseen_opens || node->has_unseen_writer)
        return;
    node->has_unseen_writer = true;
    as_file(inode)->writers++;
    bypass_withdraw(fs, inode);
    struct fs_file writer = unseen_writer(inode);
    client_add_writer(fs, &writer);
}

static void begin_unseen_opens(struct fs *fs, struct inode *inode)
{
    struct node *node = as_node(inode);
    inode_lock_shared(inode);
    bool has_begun = node->has_unseen_opens && (node->has_unseen_writer || !fs->volume.journal);
    inode_unlock(inode);
    if (has_begun)
        return;
    inode_lock(inode);
    bool is_first = !atomic_exchange(&node->has_unseen_opens, true);
    assume_writer(fs, inode);
    inode_unlock(inode);
    /* Closed again, so that its map can give way to another. */
    if (is_first && fs->config.preload) {
        map_open(&inode->map, &fs->preload_budget);
        map_close(&inode->map);
    }
}

void end_unseen_opens(struct fs *fs, struct inode *inode)
{
    struct node *node = as_node(inode);
    inode_lock(inode);
    if (node->users == 0) {
        bypass_withdraw(fs, inode);
        struct fs_file writer = unseen_writer(inode);
        if (node->has_unseen_writer)
            client_remove_writer(fs, &writer);
        as_file(inode)->writers -= node->has_unseen_writer;
        node->has_unseen_opens = node->has_unseen_writer = false;
    }
    inode_unlock(inode);
}

void assume_unseen_writers(struct fs *fs)
{
    size_t count;
    struct inode **inodes = inode_table_snapshot(&fs->files.inodes, &count);
    for (size_t i = 0; i < count; i++) {
        inode_lock(inodes[i]);
        assume_writer(fs, inodes[i]);
        inode_unlock(inodes[i]);
        inode_put(inodes[i]);
    }
    free(inodes);
}

struct fs_file *fs_borrow_file(struct fs *fs, struct inode *inode, int flags)
{
    begin_unseen_opens(fs, inode);
    struct fs_file *file = must_alloc(sizeof(*file));
    *file = (struct fs_file){
        .inode = inode,
        .is_borrowed = true,
        .can_write = true,
        .updates_atime = !(flags & O_NOATIME),
        .reads_ahead = !(flags & O_DIRECT),
        .was_opened_to_append = true,
        /* Each open file is owed an error, and they cannot be told apart: so it is repeated. */
        .error_cursor = 0,
    };
    return file;
}

void fs_return_file(struct fs_file *file)
{
    free(file);
}

struct readahead *unseen_stream(struct fs *fs, const struct inode *inode, uint64_t offset)
{
    return &fs->unseen_streams[(hash_to_bits(inode->ino, 32) + offset / STREAM_REGION_BYTES) %
                               UNSEEN_STREAMS];
}
