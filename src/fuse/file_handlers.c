/* Requests on open files. */
#include "base/counters.h"
#include "fuse/handlers.h"

#include <fcntl.h>
#include <limits.h>

static void reply_data(void *context, const struct iovec *pieces, size_t count)
{
    /* writev() takes only so many, and the header is one. */
    if (count < IOV_MAX) {
        fuse_reply_iov(context, pieces, (int)count);
        return;
    }
    char *joined = must_alloc(MAX_READ_BYTES);
    char *end = joined;
    for (size_t i = 0; i < count; i++)
        end = mempcpy(end, pieces[i].iov_base, pieces[i].iov_len);
    fuse_reply_buf(context, joined, end - joined);
    free(joined);
}

static uint64_t start_timing(enum latency until_submit)
{
    struct fiber *fiber = fiber_self();
    fiber->submit_latency = until_submit;
    return fiber->request_began_ns = monotonic_ns();
}

/* Over the ring, the device fills the reply itself. */
static int read_direct(fuse_req_t req, struct fs_file *file, off_t offset, size_t bytes)
{
    struct ring_entry *entry = current_request()->entry;
    void *buffer =
        entry ? ring_transport_payload(entry) : must_alloc_aligned(PAYLOAD_ALIGNMENT, bytes);
    int err = fs_read_direct(fs_of(req), file, offset, bytes, buffer, reply_data, req);
    if (!entry)
        free(buffer);
    return err;
}

static void handle_read(fuse_req_t req, fuse_ino_t node UNUSED, size_t bytes, off_t offset,
                        struct fuse_file_info *info)
{
    uint64_t start_ns = start_timing(LATENCY_READ_SUBMIT);
    struct server *server = server_of(req);
    struct fs_file *file = file_of(info);
    int err;
    /* Only a read that goes past the kernel's cache has an owner. */
    if (!info->lock_owner)
        err = fs_read_pages(server->fs, file, offset, bytes, reply_data, req);
    else if (info->flags & O_DIRECT)
        err = read_direct(req, file, offset, bytes);
    else
        err = fs_read(server->fs, file, offset, bytes, reply_data, req);
    if (err)
        fuse_reply_err(req, -err);
    latency_record(LATENCY_READ, monotonic_ns() - start_ns);
}

static ssize_t write_cached_pages(struct server *server, struct fs_file *file, off_t offset,
                                  const char *data, size_t bytes)
{
    server->cached_writes_begun++;
    int err = fs_write_pages(server->fs, file, offset, data, bytes);
    server->cached_writes_ended++;
    return err ? err : (ssize_t)bytes;
}

static void reply_written(fuse_req_t req, ssize_t written)
{
    if (written < 0)
        fuse_reply_err(req, (int)-written);
    else
        fuse_reply_write(req, written);
}

static void handle_write(fuse_req_t req, fuse_ino_t node UNUSED, const char *data, size_t bytes,
                         off_t offset, struct fuse_file_info *info)
{
    struct caller caller = caller_of(req);
    ssize_t written =
        info->writepage
            ? write_cached_pages(server_of(req), file_of(info), offset, data, bytes)
            : fs_write(fs_of(req), &caller, file_of(info), offset, data, bytes, info->flags);
    refresh_mode(req, fs_inode_of(file_of(info)));
    reply_written(req, written);
}

static void reply_synced(fuse_req_t req, int err, uint64_t start_ns)
{
    latency_record(LATENCY_FSYNC, monotonic_ns() - start_ns);
    fuse_reply_err(req, -err);
    /* A database answers its client, takes the next transaction and is back. */
    worker_linger();
}

static void handle_fsync(fuse_req_t req, fuse_ino_t node UNUSED, int data_only,
                         struct fuse_file_info *info)
{
    uint64_t start_ns = start_timing(LATENCY_FSYNC_SUBMIT);
    reply_synced(req, fs_fsync(fs_of(req), file_of(info), data_only), start_ns);
}

static void handle_fsyncdir(fuse_req_t req, fuse_ino_t node, int data_only UNUSED,
                            struct fuse_file_info *info UNUSED)
{
    uint64_t start_ns = start_timing(LATENCY_FSYNC_SUBMIT);
    reply_synced(req, fs_fsync_directory(fs_of(req), inode_of(req, node)), start_ns);
}

static void handle_fallocate(fuse_req_t req, fuse_ino_t node, int mode, off_t offset, off_t bytes,
                             struct fuse_file_info *info)
{
    struct caller caller = caller_of(req);
    int err = fs_fallocate(fs_of(req), &caller, file_of(info), mode, offset, bytes);
    /* A failure can leave part of the range allocated, and the file longer. */
    if (err)
        refresh_attributes(req, node);
    else
        note_change(req, node);
    refresh_mode(req, fs_inode_of(file_of(info)));
    fuse_reply_err(req, -err);
}

/* After ENOSYS the kernel takes every file for one without holes, which is always safe. */
static void handle_lseek(fuse_req_t req, fuse_ino_t node UNUSED, off_t offset, int whence,
                         struct fuse_file_info *info)
{
    uint64_t found = offset;
    int err = fs_seek(fs_of(req), file_of(info), whence, &found);
    if (err)
        fuse_reply_err(req, -err);
    else
        fuse_reply_lseek(req, (off_t)found);
}

/* After EOPNOTSUPP the kernel reads and writes. Without a handle, O_SYNC would go unnoticed. */
static void handle_copy(fuse_req_t req, fuse_ino_t source UNUSED, off_t source_offset,
                        struct fuse_file_info *source_info, fuse_ino_t target UNUSED,
                        off_t target_offset, struct fuse_file_info *target_info, size_t bytes,
                        int flags UNUSED)
{
    if (!target_info->fh) {
        fuse_reply_err(req, EOPNOTSUPP);
        return;
    }
    struct caller caller = caller_of(req);
    struct fs_copy copy = {file_of(source_info), source_offset, file_of(target_info), target_offset,
                           bytes};
    ssize_t copied = fs_copy(fs_of(req), &caller, &copy);
    refresh_mode(req, fs_inode_of(copy.target));
    reply_written(req, copied);
}

void add_file_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->read = handle_read;
    handlers->write = handle_write;
    handlers->fsync = handle_fsync;
    handlers->fsyncdir = handle_fsyncdir;
    handlers->fallocate = handle_fallocate;
    handlers->lseek = handle_lseek;
    handlers->copy_file_range = handle_copy;
}
