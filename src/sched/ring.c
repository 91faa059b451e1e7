#include "sched/ring.h"

#include <unistd.h>

#define SQE_BYTES 128

/* Not io_uring_queue_init(): newer liburing asks for a ring without the index array. */
static int setup(struct ring *ring, unsigned flags)
{
    struct io_uring_params params = {.flags = flags | IORING_SETUP_SQE128 | IORING_SETUP_CQE32};
    int fd = io_uring_setup(RING_SLOTS, &params);
    if (fd < 0)
        return fd;
    int err = io_uring_queue_mmap(fd, &params, &ring->uring);
    if (err) {
        close(fd);
        return err;
    }
    /* Newer liburing leaves these to the caller. */
    ring->uring.ring_fd = ring->uring.enter_ring_fd = fd;
    ring->uring.flags = params.flags;
    ring->uring.features = params.features;
    return 0;
}

int ring_open(struct ring *ring)
{
    unsigned flags =
        IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
    int err = setup(ring, flags | IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN);
    if (err == -EINVAL)
        err = setup(ring, flags);
    for (unsigned slot = 0; slot < RING_SLOTS; slot++)
        ring->free_slots[slot] = RING_SLOTS - 1 - slot;
    ring->free_count = RING_SLOTS;
    return err;
}

void ring_close(struct ring *ring)
{
    io_uring_queue_exit(&ring->uring);
}

struct io_uring_sqe *ring_prepare(struct ring *ring, struct ring_op *op)
{
    ASSERT(ring->free_count > 0);
    unsigned slot = ring->free_slots[--ring->free_count];
    ring->owners[slot] = op;

    struct io_uring_sq *queue = &ring->uring.sq;
    struct io_uring_sqe *sqe = (struct io_uring_sqe *)((char *)queue->sqes + slot * SQE_BYTES);
    memset(sqe, 0, SQE_BYTES);
    sqe->user_data = slot;
    queue->array[queue->sqe_tail++ % RING_SLOTS] = slot;
    return sqe;
}

/* Entries that a failed submit leaves behind stay queued for the next one. */
void ring_submit(struct ring *ring)
{
    if (io_uring_sq_ready(&ring->uring) > 0)
        io_uring_submit(&ring->uring);
}

unsigned ring_reap(struct ring *ring)
{
    ring_submit(ring);
    unsigned reaped = 0;
    struct io_uring_cqe *cqe;
    while (io_uring_peek_cqe(&ring->uring, &cqe) == 0) {
        unsigned slot = cqe->user_data;
        int result = cqe->res;
        io_uring_cqe_seen(&ring->uring, cqe);
        struct ring_op *op = ring->owners[slot];
        ring->free_slots[ring->free_count++] = slot;
        op->done(op, result);
        reaped++;
    }
    return reaped;
}

void ring_wait(struct ring *ring, uint64_t deadline_ns)
{
    if (deadline_ns == NO_DEADLINE) {
        io_uring_submit_and_wait(&ring->uring, 1);
        return;
    }
    uint64_t left_ns = deadline_ns - min_u64(deadline_ns, monotonic_ns());
    struct __kernel_timespec timeout = {.tv_sec = left_ns / NS_PER_S,
                                        .tv_nsec = left_ns % NS_PER_S};
    struct io_uring_cqe *cqe;
    io_uring_submit_and_wait_timeout(&ring->uring, &cqe, 1, &timeout, NULL);
}
