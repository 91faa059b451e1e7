/* Changing a file's contents: write and fallocate. */
#include "base/log.h"
#include "file/uncached_writes.h"
#include "fs/internal.h"

/*
 * As in Linux, direct overwrites within one tick share a time unless someone has looked at that
 * time meanwhile.
 */
#define TIME_TICK_NS NS_PER_MS

struct write_request {
    struct fs *fs;
    const struct caller *caller;
    const struct fs_file *file;
    struct file_write rest;
    int flags;
    /* A small overwrite that an fdatasync is likely to follow. Sent with FUA now, it spares that a
     * FLUSH. */
    bool expects_sync;
};

/* The times reach the journal with the next writeback. */
static int begin_content_change(struct fs *fs, const struct caller *caller, struct inode *inode)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    /* The kernel's pages were accepted earlier, so they are taken for as long as can be. */
    if (caller->is_page_cache ? journal_is_aborted(fs->journal) : fs_is_read_only(fs))
        return -EROFS;
    bool is_refused = has_flags(inode, EXT2_IMMUTABLE_FL) && !caller->is_page_cache;
    int err = is_refused ? -EPERM : drop_privileges(fs, caller, inode);
    if (!err && !fs->config.client_owns_times && !caller->keeps_times) {
        inode_expand(inode, caller_space_class(fs, caller));
        inode_touch_contents(inode);
        inode->has_stale_times = true;
        as_node(inode)->times_good_until_ns = monotonic_ns() + TIME_TICK_NS;
    }
    return err;
}

/* With the inode locked exclusively. */
static int begin_write(struct write_request *request)
{
    struct inode *inode = request->file->inode;
    int err =
        request->caller->is_page_cache
            ? 0
            : append_only_check(request->fs, request->file, request->rest.offset, request->flags);
    if (has_flags(inode, EXT2_SYNC_FL))
        request->flags |= O_SYNC;
    return err ? err : begin_content_change(request->fs, request->caller, inode);
}

static enum writeback_reason reason_for(const struct write_request *request)
{
    if (!(request->flags & O_DSYNC))
        return request->expects_sync ? WRITEBACK_FOR_FDATASYNC : WRITEBACK_DATA;
    return (request->flags & O_SYNC) == O_SYNC ? WRITEBACK_FOR_FSYNC : WRITEBACK_FOR_FDATASYNC;
}

static int write_pages(struct write_request *request, uint64_t size)
{
    struct inode *inode = request->file->inode;
    uint64_t from = request->rest.offset;
    file_prepare_write(inode, &request->rest, size);
    inode_lock(inode);
    int err = begin_write(request);
    if (!err)
        err = file_write(inode, &request->rest);
    inode_unlock(inode);
    if (request->rest.is_direct && request->rest.offset > from)
        file_write_through(inode, from, request->rest.offset, reason_for(request));
    else if (request->expects_sync)
        writeback_range(inode, 0, LBLK_END, WRITEBACK_FOR_FDATASYNC);
    return err;
}

/* The client's page may be older than parts of the file; see uncached_writes.h. */
static int write_client_pages(struct write_request *request, uint64_t size)
{
    struct file_write *rest = &request->rest;
    uint64_t end = rest->offset + rest->bytes;
    int err = 0;
    while (!err && rest->bytes > 0) {
        struct byte_range newer =
            uncached_writes_find(request->file->inode, rest->offset, rest->bytes);
        rest->bytes = newer.offset - rest->offset;
        err = rest->bytes > 0 ? write_pages(request, size) : 0;
        rest->bytes = end - rest->offset;
        file_write_advance(rest, err ? 0 : newer.bytes);
    }
    return err;
}

static void note_client_view(const struct write_request *request, uint64_t from)
{
    struct inode *inode = request->file->inode;
    /* With O_DIRECT the kernel may drop its pages before the write has ended. */
    if (request->file->is_uncached && !request->rest.is_direct)
        uncached_writes_add(inode, from, request->rest.offset - from);
    else if (!request->caller->is_page_cache)
        uncached_writes_forget(inode, from, request->rest.offset - from);
}

static bool times_are_current(const struct inode *inode)
{
    const struct inode_record *record = &inode->record;
    return monotonic_ns() < as_node(inode)->times_good_until_ns &&
           record->mtime.tv_sec == record->ctime.tv_sec &&
           record->mtime.tv_nsec == record->ctime.tv_nsec;
}

/* False if begin_write() is sure to do nothing, so that the inode's lock can stay shared. */
static bool needs_beginning(const struct write_request *request)
{
    struct inode *inode = request->file->inode;
    inode_lock_shared(inode);
    bool is_needed = fs_is_read_only(request->fs) ||
                     has_flags(inode, EXT2_IMMUTABLE_FL | EXT2_APPEND_FL | EXT2_SYNC_FL) ||
                     may_have_privileges(request->caller, inode) ||
                     (!request->fs->config.client_owns_times && !times_are_current(inode));
    inode_unlock(inode);
    return is_needed;
}

static int overwrite(struct write_request *request, const struct overwrite *plan)
{
    struct inode *inode = request->file->inode;
    int err = 0;
    if (needs_beginning(request)) {
        inode_lock(inode);
        err = begin_write(request);
        flusher_queue(inode);
        inode_unlock(inode);
    }
    if (!err)
        file_overwrite(inode, &request->rest, plan, reason_for(request));
    return err;
}

static int try_write(struct write_request *request)
{
    struct inode *inode = request->file->inode;
    struct range_lock lock;
    struct overwrite plan;
    uint64_t size = file_lock_for_write(&lock, inode, &request->rest);
    request->expects_sync &= request->rest.offset + request->rest.bytes <= size;
    /* O_SYNC needs a commit for the times, which can carry the data too. */
    bool overwrites = reason_for(request) != WRITEBACK_FOR_FSYNC &&
                      file_plan_overwrite(inode, &request->rest, size, &plan);
    uint64_t from = request->rest.offset;
    int err = overwrites                       ? overwrite(request, &plan)
              : request->caller->is_page_cache ? write_client_pages(request, size)
                                               : write_pages(request, size);
    note_client_view(request, from);
    range_unlock(&lock);
    return err;
}

/* Moves `rest` past what it took, and returns what stopped it. */
static int accept_write(struct write_request *request)
{
    if (!request->rest.is_direct)
        flusher_throttle(request->file->inode);
    unsigned tries = 0;
    int err;
    do {
        size_t left = request->rest.bytes;
        err = try_write(request);
        if (request->rest.bytes < left)
            tries = 0;
    } while (fs_should_retry(request->fs, err, &tries));
    return err;
}

/* For the standing record. No recovery could find a ghost's data. */
static int keep_write(const struct write_request *request, unsigned errors_before)
{
    struct inode *inode = request->file->inode;
    const struct fs *fs = request->fs;
    bool must_keep =
        fs->config.is_reproducible || (fs->files.policy.writes_through && !inode_is_ghost(inode));
    if (must_keep)
        file_write_through(inode, 0, UINT64_MAX, WRITEBACK_ALL);
    bool has_failed = as_file(inode)->write_errors != errors_before;
    return has_failed && (must_keep || request->rest.is_direct) ? -EIO : 0;
}

void note_refused_pages(struct fs *fs, struct inode *inode, const struct file_write *pages,
                        int error)
{
    as_file(inode)->write_errors++;
    fs->files.has_lost_data = true;
    if (atomic_exchange(&as_node(inode)->has_logged_refusal, true) && !log_allowed())
        return;
    char *path = fs_path_of(inode);
    log_line("%s: lost %zu bytes written at offset %" PRIu64 " of %s (inode %" PRIu32 "): %s",
             fs->device->path, pages->bytes, pages->offset, path ? path : "a file without a name",
             inode->ino, strerror(-error));
    free(path);
}

ssize_t fs_write(struct fs *fs, const struct caller *caller, struct fs_file *file, uint64_t offset,
                 const void *data, size_t bytes, int flags)
{
    if (!file->can_write)
        return -EBADF;
    if (!(flags & O_DIRECT) && !file->is_uncached)
        client_may_cache(file->inode, offset, bytes);
    append_only_await_turn(file, offset, flags);
    /* This early, since another fiber may write our pages as soon as they are in the cache. */
    unsigned errors_before = as_file(file->inode)->write_errors;
    struct write_request request = {
        .fs = fs,
        .caller = caller,
        .file = file,
        .rest = {offset, data, bytes, caller_space_class(fs, caller), flags & O_DIRECT,
                 caller->is_page_cache},
        .flags = flags,
        .expects_sync = file->writes_since_sync++ == 0 && file->syncs_each_write &&
                        !(flags & O_DSYNC) && bytes <= SMALL_SYNC_BYTES &&
                        fs->files.policy.syncs_in_one_write,
    };
    int err = 0;
    int refusal = fs_wake(fs);
    if (!refusal) {
        refusal = accept_write(&request);
        err = fs_end_change(fs, keep_write(&request, errors_before));
    }
    if (refusal && caller->is_page_cache)
        note_refused_pages(fs, file->inode, &request.rest, refusal);
    /* The kernel would take a short write of its pages for a whole one. */
    if (request.rest.bytes == bytes || (refusal && caller->is_page_cache))
        return refusal;

    /* The kernel follows most synchronous writes with an FSYNC, but not those of AIO. */
    if (!err && (request.flags & O_DSYNC))
        err = fs_fsync(fs, file, reason_for(&request) == WRITEBACK_FOR_FDATASYNC);
    return err ? err : (ssize_t)(bytes - request.rest.bytes);
}

static int allocate_locked(struct fs *fs, const struct caller *caller, struct inode *inode,
                           int mode, uint64_t offset, uint64_t bytes)
{
    if (has_flags(inode, EXT2_APPEND_FL) && (mode & ~FALLOC_FL_KEEP_SIZE))
        return -EPERM;
    int err = begin_content_change(fs, caller, inode);
    if (err)
        return err;
    bool clears = mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE);
    if (clears) {
        client_may_keep_punched(inode, offset);
        client_may_keep_punched(inode, offset + bytes);
    }
    flusher_queue(inode);
    err = file_allocate(inode, mode, offset, bytes, caller_space_class(fs, caller));
    /* After a failure the client keeps its pages, though a part of the range may be cleared. */
    if (err && clears)
        as_node(inode)->has_wrong_pages = true;
    return err;
}

int fs_fallocate(struct fs *fs, const struct caller *caller, struct fs_file *file, int mode,
                 uint64_t offset, uint64_t bytes)
{
    if (!file->can_write)
        return -EBADF;
    if (bytes == 0 || offset > INT64_MAX || bytes > INT64_MAX)
        return -EINVAL;
    int err = fs_wake(fs);
    if (err)
        return err;
    unsigned tries = 0;
    fs->rest.long_changes++;
    do {
        struct range_lock lock;
        range_lock_whole(&lock, file->inode);
        inode_lock(file->inode);
        err = allocate_locked(fs, caller, file->inode, mode, offset, bytes);
        inode_unlock(file->inode);
        range_unlock(&lock);
    } while (fs_should_retry(fs, err, &tries));
    fs->rest.long_changes--;
    return fs_end_change(fs, err);
}
