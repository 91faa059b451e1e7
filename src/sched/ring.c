#include "sched/ring.h"

#include <poll.h>
#include <unistd.h>

#define SQE_BYTES 128
#define SQPOLL_IDLE_MS 2

#define ALLOW_ENTRY(op)                                                                            \
    {                                                                                              \
        .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_##op                              \
    }
#define ALLOW_CALL(op)                                                                             \
    {                                                                                              \
        .opcode = IORING_RESTRICTION_REGISTER_OP, .register_op = IORING_##op                       \
    }

/* seccomp does not see what a ring does. All of these need a descriptor that is already open. */
static int restrict_and_enable(int ring_fd)
{
    static const struct io_uring_restriction allowed[] = {
        ALLOW_ENTRY(READ),
        ALLOW_ENTRY(READV),
        ALLOW_ENTRY(READ_FIXED),
        ALLOW_ENTRY(WRITEV),
        ALLOW_ENTRY(WRITE_FIXED),
        ALLOW_ENTRY(FSYNC),
        ALLOW_ENTRY(FALLOCATE),
        ALLOW_ENTRY(POLL_ADD),
        ALLOW_ENTRY(TIMEOUT),
        ALLOW_ENTRY(URING_CMD),
        {.opcode = IORING_RESTRICTION_SQE_FLAGS_ALLOWED, .sqe_flags = IOSQE_ASYNC},
        ALLOW_CALL(REGISTER_BUFFERS2),
        ALLOW_CALL(REGISTER_BUFFERS_UPDATE),
        ALLOW_CALL(UNREGISTER_BUFFERS),
        ALLOW_CALL(REGISTER_IOWQ_MAX_WORKERS),
    };
    int err = io_uring_register(ring_fd, IORING_REGISTER_RESTRICTIONS, allowed, ARRAY_LEN(allowed));
    return err ? err : io_uring_register(ring_fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
}

/* Not io_uring_queue_init(): newer liburing asks for a ring without the index array. */
static int setup(struct ring *ring, struct io_uring_params params)
{
    params.flags |= IORING_SETUP_SUBMIT_ALL | IORING_SETUP_SQE128 | IORING_SETUP_CQE32;
    params.flags |= ring->is_restricted ? IORING_SETUP_R_DISABLED : 0;
    int fd = io_uring_setup(RING_SLOTS, &params);
    if (fd < 0)
        return fd;
    int err = ring->is_restricted ? restrict_and_enable(fd) : 0;
    if (!err)
        err = io_uring_queue_mmap(fd, &params, &ring->uring);
    if (err) {
        close(fd);
        return err;
    }
    /* Newer liburing leaves these to the caller. */
    ring->uring.ring_fd = ring->uring.enter_ring_fd = fd;
    ring->uring.flags = params.flags;
    ring->uring.features = params.features;
    for (unsigned slot = 0; slot < RING_SLOTS; slot++)
        ring->free_slots[slot] = RING_SLOTS - 1 - slot;
    ring->free_count = RING_SLOTS;
    return 0;
}

int ring_open(struct ring *ring)
{
    unsigned flags = IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
    unsigned newer_flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN;
    int err = setup(ring, (struct io_uring_params){.flags = flags | newer_flags});
    return err == -EINVAL ? setup(ring, (struct io_uring_params){.flags = flags}) : err;
}

void ring_open_plain(struct ring *ring)
{
    ring->is_plain = true;
}

int ring_open_iopoll(struct ring *ring)
{
    return setup(ring, (struct io_uring_params){.flags = IORING_SETUP_IOPOLL});
}

int ring_open_sqpoll(struct ring *ring, const struct ring *sibling)
{
    struct io_uring_params params = {
        .flags = IORING_SETUP_SQPOLL | (sibling ? IORING_SETUP_ATTACH_WQ : 0),
        .sq_thread_idle = SQPOLL_IDLE_MS,
        .wq_fd = sibling ? sibling->uring.ring_fd : 0,
    };
    return setup(ring, params);
}

void ring_close(struct ring *ring)
{
    if (!ring->is_plain)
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

void ring_watch(struct ring *ring, int fd, struct ring_op *op)
{
    if (!ring->is_plain) {
        io_uring_prep_poll_add(ring_prepare(ring, op), fd, POLLIN);
        return;
    }
    ASSERT(ring->watch_count < RING_MAX_WATCHES);
    ring->watches[ring->watch_count++] = (struct ring_watch){fd, op};
}

/* Entries that a failed submit leaves behind stay queued for the next one. */
void ring_submit(struct ring *ring)
{
    if (!ring->is_plain && io_uring_sq_ready(&ring->uring) > 0)
        io_uring_submit(&ring->uring);
}

bool ring_is_idle(const struct ring *ring)
{
    return ring->free_count == RING_SLOTS;
}

unsigned ring_reap(struct ring *ring)
{
    ring_submit(ring);
    unsigned reaped = 0;
    struct io_uring_cqe *cqe;
    while (!ring->is_plain && io_uring_peek_cqe(&ring->uring, &cqe) == 0) {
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

static void wait_plainly(struct ring *ring, const struct timespec *timeout)
{
    struct pollfd events[RING_MAX_WATCHES];
    for (unsigned i = 0; i < ring->watch_count; i++)
        events[i] = (struct pollfd){ring->watches[i].fd, POLLIN, 0};
    if (ppoll(events, ring->watch_count, timeout, NULL) <= 0)
        return;
    for (unsigned i = ring->watch_count; i-- > 0;) {
        if (events[i].revents) {
            struct ring_op *op = ring->watches[i].op;
            ring->watches[i] = ring->watches[--ring->watch_count];
            op->done(op, events[i].revents);
        }
    }
}

void ring_wait(struct ring *ring, uint64_t deadline_ns)
{
    uint64_t left_ns = deadline_ns - min_u64(deadline_ns, monotonic_ns());
    struct timespec left = {.tv_sec = left_ns / NS_PER_S, .tv_nsec = left_ns % NS_PER_S};
    struct io_uring_cqe *cqe;
    if (ring->is_plain)
        wait_plainly(ring, deadline_ns == NO_DEADLINE ? NULL : &left);
    else if (deadline_ns == NO_DEADLINE)
        io_uring_submit_and_wait(&ring->uring, 1);
    else
        io_uring_submit_and_wait_timeout(
            &ring->uring, &cqe, 1, &(struct __kernel_timespec){left.tv_sec, left.tv_nsec}, NULL);
}
