/*
 * What follows a failed passthrough command. While a controller resets, a fabric reconnects or the
 * paths change, passthrough fails at once. The block layer waits, changes paths and retries, so the
 * request is resent through the block device, whose answer is final. The next request tries
 * passthrough again.
 *
 * A discard cannot be resent that way, nor a write if we may only read the block device. Nor one
 * whose right to write can lapse, since the block layer would deliver it however late. They wait
 * for a read of the block device to come back, and are then sent by passthrough again.
 */
#include "base/log.h"
#include "lbio_uring/backends.h"
#include "lbio_uring/nvme.h"

#include <fcntl.h>
#include <libnvme.h>
#include <unistd.h>

#define BACKOFF_STEP_NS (10 * NS_PER_MS)

enum {
    /* Linux's default. It does not count path errors, but here EINVAL could be a lasting one. */
    MAX_RETRIES = 5,
    MAX_PATH_RETRIES = 50,
    RETRY_DELAY_SHIFT = 11,
};

static bool is_status(int failure)
{
    return failure > 0;
}

static bool is_path_error(int failure)
{
    return is_status(failure) ? nvme_status_code_type(failure) == NVME_SCT_PATH
                              : failure == -EINVAL || failure == -EINTR;
}

static void log_command_failure(const struct lbio *request, const char *consequence)
{
    int failure = request->nvme.failure;
    if (!log_allowed())
        return;
    if (is_status(failure))
        log_line("%s: NVMe status %#x: %s%s", request->device->path, failure,
                 nvme_status_to_string(failure, false), consequence);
    else
        log_line("%s: passthrough failed: %s%s", request->device->path, strerror(-failure),
                 consequence);
}

static void give_up(struct lbio *request)
{
    log_command_failure(request, "");
    /* If that FLUSH stood in for FUA, it may still have lost any write. */
    if (request->nvme.sent_op == IO_FLUSH)
        request->device->flush_error = -EIO;
    nvme_finish(request, -EIO);
}

/* Never the polled ring, on which a worker would spin for as long as the drive is away. */
static struct io_uring_sqe *prepare_step(struct lbio *request, void (*done)(struct ring_op *, int))
{
    request->ring_op.done = done;
    request->ring = &worker_self()->ring;
    return ring_prepare(request->ring, &request->ring_op);
}

static void retry_within(struct lbio *request, unsigned *retries, unsigned limit)
{
    const struct device *device = request->device;
    /* It cannot wait for a heartbeat, which may need its tag. */
    if (request->op != IO_READ && request->op != IO_FLUSH && device_claim_has_lapsed(device)) {
        if (log_allowed())
            log_line("%s: the drive was away for longer than our claim on the volume lasts",
                     device->path);
        nvme_finish(request, -EROFS);
    } else if ((*retries)++ < limit) {
        request->device->backend->start(request);
    } else {
        give_up(request);
    }
}

static void resend_done(struct ring_op *op, int result)
{
    struct lbio *request = CONTAINER_OF(op, struct lbio, ring_op);
    if (result == (int)request->bytes)
        nvme_finish(request, 0);
    else if (result >= 0 || result == -EAGAIN || result == -EINTR)
        retry_within(request, &request->retries, MAX_RETRIES);
    else
        give_up(request);
}

/* A read that failed may only have met the bad sector which our write is about to mend. */
static void wait_done(struct ring_op *op, int result)
{
    struct lbio *request = CONTAINER_OF(op, struct lbio, ring_op);
    if (result > 0 && is_path_error(request->nvme.failure))
        retry_within(request, &request->nvme.path_retries, MAX_PATH_RETRIES);
    else
        retry_within(request, &request->retries, MAX_RETRIES);
}

/*
 * Opened only now, since some kernels refuse a fuseblk mount of a device that is open for writing.
 * Once it is mounted they refuse this open, and the result is negative.
 */
static int block_writer(const struct device *device)
{
    struct nvme_drive *drive = device->nvme;
    if (drive->block_writer_fd >= 0)
        return drive->block_writer_fd;
    int fd = device->opener->reopen(drive->block_reader_fd, O_RDWR | O_DIRECT);
    if (fd < 0)
        return -1;
    /* Only one descriptor can have the lock, and it is the one that every worker uses. */
    struct flock lock = {.l_type = F_WRLCK, .l_start = FIRST_LOCKED_BYTE, .l_len = 1};
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
        drive->block_writer_fd = fd;
    else
        close(fd);
    return drive->block_writer_fd;
}

static int descriptor_to_resend_on(const struct lbio *request)
{
    struct nvme_drive *drive = request->device->nvme;
    if (request->op == IO_READ || request->op == IO_FLUSH)
        return drive->block_reader_fd;
    return request->op == IO_DISCARD || request->device->may_write_until_ns
               ? -1
               : block_writer(request->device);
}

static void turn_to_block_device(struct lbio *request)
{
    const struct device *device = request->device;
    int fd = descriptor_to_resend_on(request);
    struct io_uring_sqe *sqe = prepare_step(request, fd >= 0 ? resend_done : wait_done);
    COUNT(device_resent_commands, fd >= 0);
    if (fd >= 0)
        uring_describe(request, fd, sqe);
    else
        io_uring_prep_read(sqe, device->nvme->block_reader_fd, nvme_zeroed_page(request),
                           device->lba_bytes, device->start_bytes + request->offset);
    /* From a kernel thread, which may wait for a queue that is frozen. */
    sqe->flags |= IOSQE_ASYNC;
}

static void delay_done(struct ring_op *op, int result UNUSED)
{
    turn_to_block_device(CONTAINER_OF(op, struct lbio, ring_op));
}

static uint64_t delay_before_retry_ns(const struct lbio *request)
{
    int failure = request->nvme.failure;
    unsigned named = is_status(failure) ? (failure & NVME_SC_CRD) >> RETRY_DELAY_SHIFT : 0;
    uint64_t asked_ns = named ? request->device->nvme->retry_delays_ns[named - 1] : 0;
    return max_u64(asked_ns, (request->retries + request->nvme.path_retries) * BACKOFF_STEP_NS);
}

void nvme_recover(struct lbio *request, int result)
{
    request->nvme.failure = result;
    if (is_status(result) && (result & NVME_SC_DNR)) {
        give_up(request);
        return;
    }
    COUNT(device_retries, 1);
    if (!atomic_exchange(&request->device->nvme->is_failing, true))
        log_command_failure(request, "; trying again");
    uint64_t delay_ns = delay_before_retry_ns(request);
    if (delay_ns == 0) {
        turn_to_block_device(request);
        return;
    }
    request->nvme.delay = (struct __kernel_timespec){delay_ns / NS_PER_S, delay_ns % NS_PER_S};
    io_uring_prep_timeout(prepare_step(request, delay_done), &request->nvme.delay, 0, 0);
}
