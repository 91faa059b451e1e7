/* copy_file_range(), made of the calls that a program would use, without their round trips. */
#include "fs/internal.h"

/* The caller cannot be interrupted meanwhile. */
#define LONGEST_COPY_NS NS_PER_S

struct copying {
    struct fs *fs;
    const struct caller *caller;
    struct fs_copy rest; /* it ends within the source */
    uint64_t deadline_ns;
    uint8_t *buffer;
    size_t buffered_bytes;
};

static uint64_t size_of(struct inode *inode)
{
    inode_lock_shared(inode);
    uint64_t size = inode->size;
    inode_unlock(inode);
    return size;
}

static void advance(struct fs_copy *copy, uint64_t bytes)
{
    copy->source_offset += bytes;
    copy->target_offset += bytes;
    copy->bytes -= bytes;
}

static void fill_buffer(void *context, const struct iovec *pieces, size_t count)
{
    struct copying *copying = context;
    uint8_t *end = copying->buffer;
    for (size_t i = 0; i < count; i++)
        end = mempcpy(end, pieces[i].iov_base, pieces[i].iov_len);
    copying->buffered_bytes = end - copying->buffer;
}

static int copy_data(struct copying *copying, uint64_t bytes)
{
    struct fs_copy *rest = &copying->rest;
    uint64_t end = rest->source_offset + bytes;
    do {
        int err = fs_read(copying->fs, rest->source, rest->source_offset,
                          min_u64(end - rest->source_offset, MAX_READ_BYTES), fill_buffer, copying);
        if (err || copying->buffered_bytes == 0)
            return err ? err : -ENODATA;
        ssize_t written = fs_write(copying->fs, copying->caller, rest->target, rest->target_offset,
                                   copying->buffer, copying->buffered_bytes, 0);
        if (written < 0)
            return (int)written;
        advance(rest, written);
        fiber_yield();
    } while (rest->source_offset < end && monotonic_ns() < copying->deadline_ns);
    return 0;
}

/* What is preallocated there stays so. */
static int punch_data(const struct copying *copying, uint64_t offset, uint64_t end)
{
    struct fs_file *target = copying->rest.target;
    struct file_run run;
    int err;
    do {
        run.bytes = end - offset;
        err = file_measure_run(target->inode, offset, &run);
        if (!err && run.bytes > 0 && run.is_data)
            err = fs_fallocate(copying->fs, copying->caller, target,
                               FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, run.bytes);
        offset += run.bytes;
    } while (!err && run.bytes > 0);
    return err;
}

static int copy_hole(struct copying *copying, uint64_t bytes)
{
    struct fs_copy *rest = &copying->rest;
    struct inode *target = rest->target->inode;
    int err = punch_data(copying, rest->target_offset, rest->target_offset + bytes);
    struct stat wanted = {.st_size = (off_t)(rest->target_offset + bytes),
                          .st_mtim.tv_nsec = UTIME_NOW};
    unsigned which = (uint64_t)wanted.st_size > size_of(target) ? SET_SIZE : SET_MTIME;
    if (!err)
        err = fs_setattr(copying->fs, copying->caller, target, which, &wanted);
    if (!err)
        advance(rest, bytes);
    return err;
}

/* -ENODATA if the source has shrunk meanwhile. */
static int copy_next_run(struct copying *copying)
{
    struct file_run run = {.bytes = copying->rest.bytes};
    int err = file_measure_run(copying->rest.source->inode, copying->rest.source_offset, &run);
    if (err || run.bytes == 0)
        return err ? err : -ENODATA;
    return run.is_data ? copy_data(copying, run.bytes) : copy_hole(copying, run.bytes);
}

/* Afterwards the client drops whole pages, with whatever has just been stored beside the range. */
static bool could_lose_stores(const struct fs_copy *copy)
{
    struct inode *target = copy->target->inode;
    uint64_t end = copy->target_offset + copy->bytes;
    bool shares_a_page = copy->target_offset % getpagesize() != 0 ||
                         (end % getpagesize() != 0 && end < size_of(target));
    return shares_a_page && as_node(target)->client_cache.writers > 0;
}

ssize_t fs_copy(struct fs *fs, const struct caller *caller, const struct fs_copy *copy)
{
    struct copying copying = {fs, caller, *copy, monotonic_ns() + LONGEST_COPY_NS, NULL, 0};
    uint64_t size = size_of(copy->source->inode);
    copying.rest.bytes = min_u64(copy->bytes, size - min_u64(size, copy->source_offset));
    /* Only the client knows sizes, if it owns the times; and whether its mount is `sync`. */
    if (fs->config.client_owns_times || fs->config.syncs_directories ||
        could_lose_stores(&copying.rest))
        return -EOPNOTSUPP;
    /* A verity file's holes have to be verified too. And the test above depends on timing. */
    if (copy->source->verity || fs->config.is_reproducible)
        return -EOPNOTSUPP;

    copying.buffer = must_alloc(min_u64(copying.rest.bytes, MAX_READ_BYTES));
    int err = 0;
    while (!err && copying.rest.bytes > 0) {
        err = copy_next_run(&copying);
        if (copying.rest.source_offset > copy->source_offset &&
            monotonic_ns() >= copying.deadline_ns)
            break;
    }
    free(copying.buffer);
    ssize_t copied = (ssize_t)(copying.rest.source_offset - copy->source_offset);
    if (copied == 0)
        return err == -ENODATA ? 0 : err;
    int flags = copy->target->sync_flags;
    err = flags ? fs_fsync(fs, copy->target, flags != O_SYNC) : 0;
    return err ? err : copied;
}
