#include "queue.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#define SQE_BYTES 128
#define SPIN_NS (300 * NS_PER_US)
/* A longer yield means that others are queuing for this CPU. */
#define CROWDED_NS (40 * NS_PER_US)
/* Registering pins memory, so only the start of the pool is. */
#define FIXED_BYTES (132 * KIB)

enum {
    RING_ENTRIES = 2 * QUEUE_TAGS,
    /* Pinned memory counts against a user's limit, which the program's own rings need too. */
    MAX_PINNING_THREADS = 16,
};

PER_THREAD struct queue *own_queue;
static pthread_key_t thread_end;
static bool knows_thread_ends;
static atomic_uint pinning_threads;

/* The kernel ends the ring with the thread. */
static void end_queue(void *argument)
{
    struct queue *queue = argument;
    own_queue = NULL;
    pinning_threads -= queue->has_fixed_buffer;
    if (queue->has_ring)
        io_uring_queue_exit(&queue->ring);
    munmap(queue, sizeof(*queue));
}

__attribute__((constructor)) static void follow_threads(void)
{
    knows_thread_ends = pthread_key_create(&thread_end, end_queue) == 0;
}

struct queue *queue_of_thread(bool makes_one)
{
    if (own_queue || !makes_one || !knows_thread_ends)
        return own_queue;
    struct queue *queue =
        mmap(NULL, sizeof(*queue), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (queue == MAP_FAILED)
        return NULL;
    madvise(queue, sizeof(*queue), MADV_NOHUGEPAGE);
    /* Unlike pthread_atfork(), this also covers a raw clone. */
    if (madvise(queue, sizeof(*queue), MADV_WIPEONFORK) != 0 ||
        pthread_setspecific(thread_end, queue) != 0) {
        munmap(queue, sizeof(*queue));
        return NULL;
    }
    return own_queue = queue;
}

static void register_pool(struct queue *queue)
{
    if (geteuid() != 0 && pinning_threads >= MAX_PINNING_THREADS)
        return;
    queue->has_fixed_buffer =
        io_uring_register_buffers(&queue->ring, &(struct iovec){queue->pool, FIXED_BYTES}, 1) == 0;
    pinning_threads += queue->has_fixed_buffer;
}

/* Not DEFER_TASKRUN, under which a recall would wait for this thread's next read. */
static bool set_up_ring(struct queue *queue, bool registers_pool)
{
    struct io_uring *ring = &queue->ring;
    unsigned flags = IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN |
                     IORING_SETUP_TASKRUN_FLAG | IORING_SETUP_SQE128 | IORING_SETUP_CQE32;
    if (io_uring_queue_init(RING_ENTRIES, ring, flags) != 0)
        return false;
    /* A child's copy of the mappings would keep the ring, and so the source. */
    if (io_uring_ring_dontfork(ring) != 0 ||
        io_uring_register_files_sparse(ring, BRIEF_FILE + 1) != 0 ||
        io_uring_register_ring_fd(ring) != 1) {
        io_uring_queue_exit(ring);
        return false;
    }
    if (registers_pool)
        register_pool(queue);
    struct io_uring_probe probe = {0};
    io_uring_register_probe(ring, &probe, 0);
    queue->is_linux_6_7 = probe.last_op >= OP_FUTEX_WAIT;
    close_own(ring->ring_fd);
    ring->ring_fd = -1;
    return true;
}

int queue_open_ring(struct queue *queue, bool registers_pool)
{
    if (!queue->has_ring && !queue->lacks_ring) {
        if (!forks_hold_off())
            return -EAGAIN;
        queue->has_ring = set_up_ring(queue, registers_pool);
        queue->lacks_ring = !queue->has_ring;
        forks_allow();
    }
    return queue->has_ring ? 0 : -EOPNOTSUPP;
}

int queue_fixed_buffer(const struct queue *queue, struct iovec memory)
{
    uintptr_t start = (uintptr_t)memory.iov_base - (uintptr_t)queue->pool;
    bool is_inside = start < FIXED_BYTES && start + memory.iov_len <= FIXED_BYTES;
    return queue->has_fixed_buffer && is_inside ? 0 : -1;
}

struct io_uring_sqe *queue_prepare(struct queue *queue, unsigned tag)
{
    struct io_uring_sqe *sqe = memset(io_uring_get_sqe(&queue->ring), 0, SQE_BYTES);
    sqe->user_data = tag;
    return sqe;
}

struct io_uring_sqe *queue_prepare_command(struct queue *queue, struct command command)
{
    queue->commands[queue->tags_used] = command;
    queue->pending++;
    return queue_prepare(queue, queue->tags_used++);
}

/*
 * Entries that the kernel did not take are taken back, as in a child of vfork(), which has our
 * memory but not our ring. A later submission would send them to buffers that are long gone.
 */
static void enter(struct queue *queue, unsigned waits_for)
{
    struct io_uring_sq *entries = &queue->ring.sq;
    io_uring_submit_and_wait(&queue->ring, waits_for);
    while (entries->sqe_tail != *entries->khead) {
        unsigned slot = --entries->sqe_tail % RING_ENTRIES;
        const struct io_uring_sqe *sqe = (void *)((char *)entries->sqes + slot * SQE_BYTES);
        queue->pending -= sqe->user_data < QUEUE_TAGS;
        queue->failure = -EAGAIN;
        *entries->ktail = entries->sqe_head = entries->sqe_tail;
    }
}

void queue_submit(struct queue *queue)
{
    queue->submitted_ns = monotonic_ns();
    enter(queue, 0);
}

static void reap(struct queue *queue)
{
    struct io_uring_cqe *cqe;
    while (io_uring_cq_ready(&queue->ring) > 0 && io_uring_peek_cqe(&queue->ring, &cqe) == 0) {
        uint64_t tag = cqe->user_data;
        if (tag < QUEUE_TAGS && cqe->res != queue->commands[tag].expected)
            queue->failure = cqe->res ? cqe->res : -EIO;
        queue->pending -= tag < QUEUE_TAGS;
        queue->watches_user &= tag != TAG_OF_USER_CHANGE;
        if (tag >= TAG_OF_RELEASE && tag < TAG_OF_USER_WATCH)
            queue->holds[tag - TAG_OF_RELEASE].is_held = false;
        io_uring_cqe_seen(&queue->ring, cqe);
    }
}

/*
 * The kernel posts completions as any system call returns, and a loop device may need this CPU.
 * Returns the time spent in a crowd, where spinning slows the others down too.
 */
static uint64_t spin(struct queue *queue)
{
    uint64_t crowded_ns = 0;
    uint64_t now_ns = monotonic_ns();
    uint64_t deadline_ns = now_ns + SPIN_NS;
    while (queue->pending > 0 && now_ns < deadline_ns &&
           spin_is_allowed(&queue->governor, now_ns)) {
        sched_yield();
        reap(queue);
        uint64_t began_ns = now_ns;
        now_ns = monotonic_ns();
        spin_note_yield(&queue->governor, began_ns, now_ns);
        crowded_ns += now_ns - began_ns > CROWDED_NS ? now_ns - began_ns : 0;
    }
    return crowded_ns;
}

int queue_wait(struct queue *queue, enum lane_waiting how)
{
    bool is_submitted = io_uring_sq_ready(&queue->ring) == 0;
    bool measures = is_submitted && how == LANE_MEASURES;
    reap(queue);
    bool spins = measures ? waiting_should_spin(&queue->waiting) : how == LANE_SPINS;
    uint64_t crowded_ns = is_submitted && spins ? spin(queue) : 0;
    for (; queue->pending > 0; reap(queue))
        enter(queue, queue->pending);
    if (measures)
        waiting_note(&queue->waiting, monotonic_ns() - queue->submitted_ns + crowded_ns);
    int failure = queue->failure;
    queue->failure = 0;
    queue->tags_used = 0;
    return failure;
}
