#include "lbio_uring/backends.h"
#include "lbio_uring/lbio.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define PUNCH_MODE (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)

static uint64_t position_of(const struct lbio *request)
{
    return request->device->start_bytes + request->offset;
}

static void skip_written(struct lbio *request, size_t bytes)
{
    request->offset += bytes;
    request->bytes -= bytes;
    struct iovec *vector = request->vectors;
    for (; bytes >= vector->iov_len; vector++, request->vector_count--)
        bytes -= vector->iov_len;
    *vector = (struct iovec){(uint8_t *)vector->iov_base + bytes, vector->iov_len - bytes};
    memmove(request->vectors, vector, request->vector_count * sizeof(*vector));
}

static void finish(struct lbio *request, ssize_t result)
{
    if (result == (ssize_t)request->bytes) {
        lbio_complete(request, 0);
        return;
    }
    /* Writing the rest tells why it stopped. A short read is simply repeated. */
    if (result > 0 && request->op != IO_READ)
        skip_written(request, result);
    bool is_transient = result >= 0 || result == -EINTR || result == -EAGAIN;
    if (!is_transient || !lbio_retry(request))
        lbio_complete(request, result < 0 ? (int)result : -EIO);
}

static void uring_done(struct ring_op *op, int result)
{
    finish(CONTAINER_OF(op, struct lbio, ring_op), result);
}

static void range_done(struct ring_op *op, int result)
{
    lbio_complete(CONTAINER_OF(op, struct lbio, ring_op), result);
}

static void discard_blocking(struct lbio *request)
{
    const struct device *device = request->device;
    int result =
        device->is_image
            ? fallocate(device->fd, PUNCH_MODE, position_of(request), request->bytes)
            : ioctl(device->fd, BLKDISCARD, (uint64_t[]){position_of(request), request->bytes});
    lbio_complete(request, result == 0 ? 0 : -errno);
}

/* Before Linux 6.12 a ring cannot discard on a block device. */
static void uring_discard(struct lbio *request)
{
    if (!request->device->is_image) {
        discard_blocking(request);
        return;
    }
    io_uring_prep_fallocate(lbio_prepare_entry(request, range_done), request->device->fd,
                            PUNCH_MODE, position_of(request), request->bytes);
}

/* msync() is the one plain call that flushes part of a file. Not every host can map one. */
static void flush_range_blocking(struct lbio *request)
{
    int fd = request->device->fd;
    size_t lead = position_of(request) % getpagesize();
    size_t bytes = lead + request->bytes;
    void *view = mmap(NULL, bytes, PROT_NONE, MAP_SHARED, fd, position_of(request) - lead);
    int result = view == MAP_FAILED ? fdatasync(fd) : msync(view, bytes, MS_SYNC);
    int error = result == 0 ? 0 : -errno;
    if (view != MAP_FAILED)
        munmap(view, bytes);
    lbio_complete(request, error);
}

/* Never pread() or pwrite(): Apptainer preloads a library that would add the offset again. */
static void sync_start(struct lbio *request)
{
    if (request->op == IO_DISCARD) {
        discard_blocking(request);
        return;
    }
    if (request->op == IO_FLUSH_RANGE) {
        flush_range_blocking(request);
        return;
    }
    int fd = request->device->fd;
    ssize_t result;
    if (request->op == IO_FLUSH)
        result = fdatasync(fd);
    else if (request->op == IO_READ)
        result = preadv(fd, request->vectors, request->vector_count, position_of(request));
    else
        result = pwritev2(fd, request->vectors, request->vector_count, position_of(request),
                          request->op == IO_WRITE_FUA ? RWF_DSYNC : 0);
    finish(request, result < 0 ? -errno : result);
}

static void uring_flush_range(struct lbio *request)
{
    struct io_uring_sqe *sqe = lbio_prepare_entry(request, range_done);
    io_uring_prep_fsync(sqe, request->device->fd, IORING_FSYNC_DATASYNC);
    sqe->off = position_of(request);
    sqe->len = request->bytes;
}

void uring_describe(const struct lbio *request, int fd, struct io_uring_sqe *sqe)
{
    if (request->op == IO_FLUSH) {
        io_uring_prep_fsync(sqe, fd, IORING_FSYNC_DATASYNC);
        return;
    }
    struct transfer transfer = lbio_transfer(request, request->op, position_of(request));
    transfer_describe(&transfer, fd, sqe);
}

static void uring_start(struct lbio *request)
{
    if (request->op == IO_DISCARD) {
        uring_discard(request);
        return;
    }
    if (request->op == IO_FLUSH_RANGE) {
        uring_flush_range(request);
        return;
    }
    /* Such a write is only a copy, and a ring would hand it to another thread. */
    if (request->op == IO_WRITE && device_is_cached_image(request->device)) {
        sync_start(request);
        return;
    }
    uring_describe(request, request->device->fd, lbio_prepare_entry(request, uring_done));
}

const struct backend uring_backend = {
    .name = "uring",
    .start = uring_start,
    .unplug = lbio_unplug_ring,
    .uses_ring = true,
};

const struct backend sync_backend = {
    .name = "sync",
    .start = sync_start,
};
