/* Opening, reading and syncing files. */
#include "fs/internal.h"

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
    if (file_has_verity(inode))
        return -EPERM;
    bool only_appends = flags & O_APPEND;
    return has_flags(inode, EXT2_IMMUTABLE_FL | (only_appends ? 0 : EXT2_APPEND_FL)) ? -EPERM : 0;
}

static struct open_files *open_files_of(struct fs *fs, const struct inode *inode)
{
    return &fs->open_files[inode->ino % OPEN_FILE_SHARDS];
}

int fs_open(struct fs *fs, struct inode *inode, int flags, struct fs_file **file)
{
    bool can_write = (flags & O_ACCMODE) != O_RDONLY;
    inode_lock_shared(inode);
    int err = check_open(fs, inode, flags, can_write);
    bool is_guarded = can_write && has_flags(inode, EXT2_APPEND_FL);
    bool has_verity = file_has_verity(inode);
    inode_unlock(inode);
    struct verity_tree *verity = NULL;
    if (!err && has_verity)
        err = verity_open(inode, &verity);
    if (err)
        return err;
    if (as_node(inode)->opens++ == 0 && fs->config.preload)
        map_open(&inode->map, &fs->preload_budget);

    use_inode(inode);
    as_file(inode)->writers += can_write;
    if (can_write)
        bypass_withdraw(fs, inode);
    *file = must_alloc(sizeof(**file));
    **file = (struct fs_file){
        .inode = inode,
        .can_write = can_write,
        .updates_atime = !(flags & O_NOATIME),
        .reads_ahead = !(flags & O_DIRECT),
        .was_opened_to_append = flags & O_APPEND,
        .is_guarded = is_guarded,
        .sync_flags = flags & O_SYNC,
        .verity = verity,
        .error_cursor = file_write_error_cursor(inode),
    };
    struct open_files *open_files = open_files_of(fs, inode);
    pthread_mutex_lock(&open_files->mutex);
    LIST_INSERT_HEAD(&open_files->list, *file, link);
    pthread_mutex_unlock(&open_files->mutex);
    return 0;
}

void fs_close(struct fs *fs, struct fs_file *file)
{
    struct inode *inode = file->inode;
    struct open_files *open_files = open_files_of(fs, inode);
    pthread_mutex_lock(&open_files->mutex);
    LIST_REMOVE(file, link);
    pthread_mutex_unlock(&open_files->mutex);

    fs_end_caching(fs, file);
    readahead_stop(&file->readahead);
    if (file->can_write) {
        as_file(inode)->writers--;
        inode_lock(inode);
        /* A file rewritten in place should not be left empty by a crash. */
        if (as_file(inode)->was_emptied && inode->record.links > 0) {
            other_writer_check(fs);
            writeback_range_locked(inode, 0, LBLK_END);
        }
        as_file(inode)->was_emptied = false;
        /* Without delayed allocation every file of two writes would leave a gap. */
        const struct data_policy *policy = &fs->files.policy;
        if (policy->writes_through && !policy->places_each_block && inode->map.last_pblk &&
            as_file(inode)->writers == 0)
            blocks_return_room(&fs->volume, inode->map.last_pblk);
        inode_unlock(inode);
    }
    if (--as_node(inode)->opens == 0) {
        bypass_withdraw(fs, inode);
        map_close(&inode->map);
    }
    free(file->verity);
    free(file);
    fs_forget(fs, inode, 1);
}

struct inode *fs_inode_of(const struct fs_file *file)
{
    return file->inode;
}

static int read_file(struct fs *fs, struct fs_file *file, const struct file_read *read)
{
    struct inode *inode = file->inode;
    if (file->updates_atime)
        touch_atime(fs, inode);
    if (file->reads_ahead && !read->direct_buffer)
        readahead_advance(file->is_borrowed ? unseen_stream(fs, inode, read->offset)
                                            : &file->readahead,
                          inode, read->offset, read->bytes);
    inode_hold(inode);
    int err = file_read(inode, read);
    inode_put(inode);
    return err;
}

int fs_read(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes, read_sink *sink,
            void *context)
{
    return read_file(fs, file,
                     &(struct file_read){offset, bytes, sink, context, NULL, NULL, file->verity});
}

int fs_read_direct(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes, void *buffer,
                   read_sink *sink, void *context)
{
    return read_file(fs, file,
                     &(struct file_read){offset, bytes, sink, context, NULL, buffer, file->verity});
}

int fs_read_pages(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes,
                  read_sink *sink, void *context)
{
    if (fs->config.is_reproducible && file->dirties_client_pages)
        reproducible_prepare_for_stores(fs, file, offset, bytes);
    struct client_cache *client = &as_node(file->inode)->client_cache;
    return read_file(fs, file,
                     &(struct file_read){offset, bytes, sink, context, client, NULL, file->verity});
}

int fs_seek(struct fs *fs, struct fs_file *file, int whence, uint64_t *offset)
{
    if (whence != SEEK_DATA && whence != SEEK_HOLE)
        return -EINVAL;
    const struct client_cache *client = &as_node(file->inode)->client_cache;
    if (fs->config.client_owns_times && client->writers > 0)
        return -ENOSYS;
    return file_seek(file->inode, client, whence, offset);
}

/* On a resting volume, file_sync() has only errors to report. */
static int sync_inode(struct fs *fs, struct inode *inode, bool data_only)
{
    bool is_awake = fs_keep_awake(fs);
    int err = file_sync(inode, data_only);
    if (is_awake)
        fs_allow_rest(fs);
    return err;
}

int fs_fsync(struct fs *fs, struct fs_file *file, bool data_only)
{
    if (!fs->volume.journal)
        return 0;
    file->syncs_each_write = atomic_exchange(&file->writes_since_sync, 0) == 1 && data_only;
    int err = sync_inode(fs, file->inode, data_only);
    int write_err = file_take_write_error(file->inode, &file->error_cursor);
    return err ? err : write_err;
}

int fs_fsync_directory(struct fs *fs, struct inode *dir)
{
    return fs->volume.journal ? sync_inode(fs, dir, false) : 0;
}
