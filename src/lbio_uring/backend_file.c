#include "lbio_uring/backends.h"
#include "lbio_uring/lbio.h"

#include <unistd.h>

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

static void uring_start(struct lbio *request)
{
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
                         request->vectors[0].iov_base, request->bytes, request->offset);
        sqe->buf_index = fixed_buffer;
    } else {
        io_uring_prep_rw(is_read ? IORING_OP_READV : IORING_OP_WRITEV, sqe, fd, request->vectors,
                         request->vector_count, request->offset);
    }
    sqe->rw_flags = write_flags(request);
}

static void sync_start(struct lbio *request)
{
    int fd = request->device->fd;
    ssize_t result;
    if (request->op == IO_FLUSH)
        result = fdatasync(fd);
    else if (request->op == IO_READ)
        result = preadv(fd, request->vectors, request->vector_count, request->offset);
    else
        result = pwritev2(fd, request->vectors, request->vector_count, request->offset,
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
