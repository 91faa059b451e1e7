/* Requests on open files. There is no FLUSH handler: the kernel then stops sending it. */
#include "base/counters.h"
#include "fuse/handlers.h"

#include <limits.h>

static int open_file(fuse_req_t req, struct inode *inode, struct fuse_file_info *info)
{
    struct fs_file *file = NULL;
    int err = fs_open(fs_of(req), inode, info->flags, &file);
    info->fh = (uintptr_t)file;
    info->keep_cache = true;
    return err;
}

static void handle_open(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    struct fs *fs = fs_of(req);
    int err = open_file(req, inode_of(req, node), info);
    if (err)
        fuse_reply_err(req, -err);
    else if (fuse_reply_open(req, info) != 0)
        fs_close(fs, file_of(info));
}

static void handle_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
                          struct fuse_file_info *info)
{
    struct fs *fs = fs_of(req);
    struct caller caller = caller_of(req);
    struct new_node node = {
        .name = current_request()->is_tmpfile ? NULL : name,
        .mode = S_IFREG | (mode & ALLPERMS),
    };
    struct fs_entry entry = {0};
    int err = fs_create(fs, &caller, inode_of(req, parent), &node, &entry);
    note_change(req, parent);
    if (!err)
        err = open_file(req, entry.inode, info);
    if (err) {
        fuse_reply_err(req, -err);
    } else {
        struct fuse_entry_param parameters = entry_parameters(req, &entry);
        if (fuse_reply_create(req, &parameters, info) == 0)
            return;
        fs_close(fs, file_of(info));
    }
    fs_forget(fs, entry.inode, 1);
}

static void handle_release(fuse_req_t req, fuse_ino_t node UNUSED, struct fuse_file_info *info)
{
    fs_close(fs_of(req), file_of(info));
    fuse_reply_err(req, 0);
}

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

static void handle_read(fuse_req_t req, fuse_ino_t node UNUSED, size_t bytes, off_t offset,
                        struct fuse_file_info *info)
{
    uint64_t start_ns = start_timing(LATENCY_READ_SUBMIT);
    struct server *server = server_of(req);
    int err = fs_read(server->fs, file_of(info), offset, bytes, reply_data, req);
    if (err)
        fuse_reply_err(req, -err);
    lanes_note_ordinary_read(server->lanes);
    latency_record(LATENCY_READ, monotonic_ns() - start_ns);
}

static void handle_write(fuse_req_t req, fuse_ino_t node, const char *data, size_t bytes,
                         off_t offset, struct fuse_file_info *info)
{
    struct caller caller = caller_of(req);
    /* A cached page comes from nobody in particular, and its writer was told that it fits. */
    if (info->writepage)
        caller = (struct caller){.is_page_cache = true};
    ssize_t written = fs_write(fs_of(req), &caller, file_of(info), offset, data, bytes,
                               info->writepage ? 0 : info->flags);
    /* The kernel takes any success as the whole of a cached page's write. */
    if (info->writepage && written >= 0 && (size_t)written < bytes)
        written = -ENOSPC;
    refresh_mode(req, node);
    if (written < 0)
        fuse_reply_err(req, (int)-written);
    else
        fuse_reply_write(req, written);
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
    refresh_mode(req, node);
    fuse_reply_err(req, -err);
}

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

void add_file_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->open = handle_open;
    handlers->create = handle_create;
    handlers->release = handle_release;
    handlers->read = handle_read;
    handlers->write = handle_write;
    handlers->fsync = handle_fsync;
    handlers->fsyncdir = handle_fsyncdir;
    handlers->fallocate = handle_fallocate;
    handlers->lseek = handle_lseek;
}
