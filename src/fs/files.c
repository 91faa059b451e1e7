/* Open files and what is done through them. */
#include "fs/internal.h"

#include <fcntl.h>

static int check_open(const struct fs *fs, const struct inode *inode, int flags, bool can_write)
{
    if (!S_ISREG(inode->type))
        return S_ISDIR(inode->type) ? -EISDIR : -EINVAL;
    if (has_flags(inode, EXT4_ENCRYPT_FL))
        return -ENOKEY;
    if (!can_write)
        return 0;
    /* The create that came before may have met damage, and still have made the file. */
    if (fs_is_read_only(fs) && !(flags & O_CREAT))
        return -EROFS;
    bool only_appends = flags & O_APPEND;
    return has_flags(inode, EXT2_IMMUTABLE_FL | (only_appends ? 0 : EXT2_APPEND_FL)) ? -EPERM : 0;
}

int fs_open(struct fs *fs, struct inode *inode, int flags, struct fs_file **file)
{
    bool can_write = (flags & O_ACCMODE) != O_RDONLY;
    inode_lock_shared(inode);
    int err = check_open(fs, inode, flags, can_write);
    inode_unlock(inode);
    if (err)
        return err;
    /* A failure here is left to the read that needs the block; the rest of the file may be fine. */
    if (inode->opens++ == 0 && fs->config.preload)
        map_preload(&inode->map, &fs->preload_budget);

    use_inode(inode);
    inode->writers += can_write;
    *file = must_alloc(sizeof(**file));
    **file = (struct fs_file){
        .inode = inode,
        .can_write = can_write,
        .updates_atime = !(flags & O_NOATIME),
        .reads_ahead = !(flags & O_DIRECT),
        .error_cursor = file_write_error_cursor(inode),
    };
    pthread_mutex_lock(&fs->files_mutex);
    LIST_INSERT_HEAD(&fs->files, *file, link);
    pthread_mutex_unlock(&fs->files_mutex);
    return 0;
}

void fs_close(struct fs *fs, struct fs_file *file)
{
    struct inode *inode = file->inode;
    pthread_mutex_lock(&fs->files_mutex);
    LIST_REMOVE(file, link);
    pthread_mutex_unlock(&fs->files_mutex);

    pass_revoke(fs, file);
    readahead_stop(&file->readahead);
    if (file->can_write) {
        inode->writers--;
        inode_lock(inode);
        /* A file rewritten in place should not be left empty by a crash. */
        if (inode->was_emptied && inode->record.links > 0)
            writeback_range_locked(&fs->flusher, inode, 0, LBLK_END);
        inode->was_emptied = false;
        inode_unlock(inode);
    }
    if (--inode->opens == 0)
        map_unload(&inode->map);
    free(file);
    fs_forget(fs, inode, 1);
}

int fs_read(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes, read_sink *sink,
            void *context)
{
    struct inode *inode = file->inode;
    if (file->updates_atime)
        touch_atime(fs, inode);
    if (file->reads_ahead)
        readahead_advance(&file->readahead, &fs->flusher, inode, offset, bytes);
    inode_hold(inode);
    int err = file_read(&fs->flusher, inode, offset, bytes, sink, context);
    inode_put(inode);
    return err;
}

/* With the inode locked exclusively. The times reach the journal with the next writeback. */
static int begin_content_change(struct fs *fs, const struct caller *caller, struct inode *inode)
{
    /* The kernel's pages were accepted earlier, so they are taken for as long as can be. */
    bool can_commit = fs->volume.journal && !journal_is_aborted(fs->journal);
    if (caller->is_page_cache ? !can_commit : fs_is_read_only(fs))
        return -EROFS;
    bool is_refused = has_flags(inode, EXT2_IMMUTABLE_FL) && !caller->is_page_cache;
    int err = is_refused ? -EPERM : drop_privileges(fs, caller, inode);
    if (!err && !fs->config.client_owns_times) {
        inode_touch_contents(inode);
        inode->has_stale_times = true;
    }
    return err;
}

static int write_cached(struct fs *fs, const struct caller *caller, struct inode *inode,
                        struct file_write *write, int *flags)
{
    inode_lock(inode);
    int err = begin_content_change(fs, caller, inode);
    if (!err)
        err = file_write(&fs->flusher, inode, write);
    if (has_flags(inode, EXT2_SYNC_FL))
        *flags |= O_SYNC;
    inode_unlock(inode);
    return err;
}

/* The data still passes through our cache, but is on the device, or in the journal, at the return.
 */
static void write_through(struct fs *fs, struct inode *inode, uint64_t from, uint64_t to)
{
    uint32_t first = from >> fs->volume.geometry.block_shift;
    uint32_t end = div_round_up(to, fs->volume.geometry.block_bytes);
    writeback_range(&fs->flusher, inode, first, end, WRITEBACK_DATA);
    pages_wait_writeback(fs->cache, &inode->pages, first, end);
}

ssize_t fs_write(struct fs *fs, const struct caller *caller, struct fs_file *file, uint64_t offset,
                 const void *data, size_t bytes, int flags)
{
    if (!file->can_write)
        return -EBADF;
    flusher_throttle(&fs->flusher, file->inode);
    /* Copying it takes this worker, and then its sender a CPU, for longer than a small fsync. */
    if (write_is_bulk(bytes))
        pace_give_way(&fs->flusher.pace);
    /* This early, since another may write our pages as soon as they are in the cache. */
    unsigned errors_before = file->inode->write_errors;
    struct file_write write = {offset, data, bytes, caller_reach(fs, caller)};
    unsigned tries = 0;
    int err;
    do {
        size_t left = write.bytes;
        err = write_cached(fs, caller, file->inode, &write, &flags);
        if (write.bytes < left)
            tries = 0;
    } while (fs_should_retry(fs, err, &tries));
    fs_note_change(fs);
    if (write.bytes == bytes)
        return err;

    /* The kernel follows most synchronous writes with an FSYNC, but not those of AIO. */
    err = 0;
    if (flags & O_DSYNC) {
        err = fs_fsync(fs, file, (flags & O_SYNC) != O_SYNC);
    } else if (flags & O_DIRECT) {
        write_through(fs, file->inode, offset, write.offset);
        err = file->inode->write_errors == errors_before ? 0 : -EIO;
    } else if (write_is_bulk(bytes)) {
        flusher_write_behind(&fs->flusher, file->inode);
    }
    return err ? err : (ssize_t)(bytes - write.bytes);
}

bool fs_write_would_delay_syncs(const struct fs *fs, size_t bytes)
{
    return write_is_bulk(bytes) && pace_is_gentle(&fs->flusher.pace);
}

static int allocate_locked(struct fs *fs, const struct caller *caller, struct inode *inode,
                           int mode, uint64_t offset, uint64_t bytes)
{
    if (has_flags(inode, EXT2_APPEND_FL) && (mode & ~FALLOC_FL_KEEP_SIZE))
        return -EPERM;
    int err = begin_content_change(fs, caller, inode);
    if (err)
        return err;
    flusher_queue(&fs->flusher, inode);
    return file_allocate(&fs->flusher, inode, mode, offset, bytes, caller_reach(fs, caller));
}

int fs_fallocate(struct fs *fs, const struct caller *caller, struct fs_file *file, int mode,
                 uint64_t offset, uint64_t bytes)
{
    if (!file->can_write)
        return -EBADF;
    if (bytes == 0 || offset > INT64_MAX || bytes > INT64_MAX)
        return -EINVAL;
    unsigned tries = 0;
    int err;
    do {
        inode_lock(file->inode);
        err = allocate_locked(fs, caller, file->inode, mode, offset, bytes);
        inode_unlock(file->inode);
    } while (fs_should_retry(fs, err, &tries));
    fs_note_change(fs);
    return err;
}

int fs_seek(struct fs *fs, struct fs_file *file, int whence, uint64_t *offset)
{
    if (whence != SEEK_DATA && whence != SEEK_HOLE)
        return -EINVAL;
    return file_seek(&fs->flusher, file->inode, whence, offset);
}

int fs_fsync(struct fs *fs, struct fs_file *file, bool data_only)
{
    if (!fs->volume.journal)
        return 0;
    int err = file_sync(&fs->flusher, file->inode, data_only);
    int write_err = file_take_write_error(file->inode, &file->error_cursor);
    return err ? err : write_err;
}

int fs_fsync_directory(struct fs *fs, struct inode *dir)
{
    return fs->volume.journal ? file_sync(&fs->flusher, dir, false) : 0;
}
