#include "lbio_uring/backends.h"
#include "lbio_uring/lbio.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define PUNCH_MODE (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)

static uint64_t position_of(const struct lbio *request)
{
    return request->device->start_bytes + request->offset;
}

static int write_flags(const struct lbio *request)
{
    return request->op == IO_WRITE_FUA ? RWF_DSYNC : 0;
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
    bool may_pass = result >= 0 || result == -EINTR || result == -EAGAIN;
    if (!may_pass || !lbio_retry(request))
        lbio_complete(request, result < 0 ? (int)result : -EIO);
}

static void uring_done(struct ring_op *op, int result)
{
    finish(CONTAINER_OF(op, struct lbio, ring_op), result);
}

static void discard_done(struct ring_op *op, int result)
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
    io_uring_prep_fallocate(lbio_prepare_entry(request, discard_done), request->device->fd,
                            PUNCH_MODE, position_of(request), request->bytes);
}

static void uring_start(struct lbio *request)
{
    if (request->op == IO_DISCARD) {
        uring_discard(request);
        return;
    }
    int fd = request->device->fd;
    struct io_uring_sqe *sqe = lbio_prepare_entry(request, uring_done);
    if (request->op == IO_FLUSH) {
        io_uring_prep_fsync(sqe, fd, IORING_FSYNC_DATASYNC);
        return;
    }
    bool is_read = request->op == IO_READ;
    int fixed_buffer = lbio_fixed_buffer(request);
    if (fixed_buffer >= 0) {
        io_uring_prep_rw(is_read ? IORING_OP_READ_FIXED : IORING_OP_WRITE_FIXED, sqe, fd,
                         request->vectors[0].iov_base, request->bytes, position_of(request));
        sqe->buf_index = fixed_buffer;
    } else {
        io_uring_prep_rw(is_read ? IORING_OP_READV : IORING_OP_WRITEV, sqe, fd, request->vectors,
                         request->vector_count, position_of(request));
    }
    sqe->rw_flags = write_flags(request);
}

/* Never pread() or pwrite(): Apptainer preloads a library that would add the offset again. */
static void sync_start(struct lbio *request)
{
    if (request->op == IO_DISCARD) {
        discard_blocking(request);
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
                          write_flags(request));
    finish(request, result < 0 ? -errno : result);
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
