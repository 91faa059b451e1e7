/*
 * Opening the source for one read. An image is always read so, since the daemon can take no lease
 * while it is open.
 *
 * A descriptor is the simple way, and its file can be checked; but another thread could see it, or
 * replace it. So a program with threads has its ring open, read and close the file in one chain.
 */
#include "source.h"

#include <sys/single_threaded.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_image(const struct source *source)
{
    return S_ISREG(source->layout.file.type);
}

/* With O_NONBLOCK, a lease gives EAGAIN. */
static int open_flags(const struct source *source)
{
    return O_NONBLOCK | (source->layout.is_direct ? O_DIRECT : 0);
}

static int open_descriptor(struct source *source)
{
    source->fd =
        node_open(&source->layout.file, source->mount->maps->file_path, open_flags(source));
    return source->fd < 0 ? source->fd : 0;
}

static int prepare_for_chains(struct source *source)
{
    if (!source->layout.has_guarded_path)
        return -EPERM;
    /* An older kernel may put off a ring's close for a second. */
    if (!queue_open_ring(source->queue, source->switches.cache.use_fixed_buffers) ||
        !source->queue->ring.is_linux_6_7)
        return -EOPNOTSUPP;
    const char *path = source->mount->maps->file_path;
    return node_is_at(&source->layout.file, path, &source->ctime_ns) ? 0 : -ENODEV;
}

/* The daemon withdraws the ticket and then looks for the mark. */
int brief_begin(struct source *source, const struct ticket *ticket)
{
    source->fd = -1;
    int err = is_image(source) ? image_mark_set(&source->queue->image_mark, source->mount) : 0;
    if (err)
        return err;
    bool uses_descriptor = __libc_single_threaded && !node_may_be_locked(&source->layout.file);
    err = !ticket_is_valid(ticket) ? -EAGAIN
          : uses_descriptor        ? open_descriptor(source)
                                   : prepare_for_chains(source);
    if (err)
        brief_end(source);
    return err;
}

static bool read_by_chain(struct source *source, uint64_t position, uint8_t *memory, size_t bytes)
{
    struct queue *queue = source->queue;
    const char *path = source->mount->maps->file_path;
    struct io_uring_sqe *sqe = queue_prepare_command(queue, (struct command){0});
    io_uring_prep_openat_direct(sqe, AT_FDCWD, path, NODE_OPEN_FLAGS | open_flags(source), 0,
                                BRIEF_FILE);
    sqe->flags |= IOSQE_IO_LINK;
    sqe = queue_prepare_command(queue, (struct command){.expected = (int)bytes});
    io_uring_prep_read(sqe, BRIEF_FILE, memory, bytes, position);
    sqe->flags |= IOSQE_FIXED_FILE | IOSQE_IO_HARDLINK;
    io_uring_prep_close_direct(queue_prepare_command(queue, (struct command){0}), BRIEF_FILE);
    queue_submit(queue);
    uint64_t ctime_ns;
    /* A rename changes the ctime, even if it is undone. */
    return queue_wait(queue, LANE_SLEEPS) == 0 &&
           node_is_at(&source->layout.file, path, &ctime_ns) && ctime_ns == source->ctime_ns;
}

bool brief_read(struct source *source, uint64_t offset, uint8_t *memory, size_t bytes)
{
    uint64_t position = source->layout.start_bytes + offset;
    if (source->fd < 0)
        return read_by_chain(source, position, memory, bytes);
    return syscall(SYS_pread64, source->fd, memory, bytes, position) == (long)bytes;
}

void brief_end(struct source *source)
{
    if (source->fd >= 0)
        close_own(source->fd);
    if (is_image(source))
        image_mark_clear(&source->queue->image_mark);
}
