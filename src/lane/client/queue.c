#include "queue.h"
#include "waiting.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#define SPIN_NS (300 * NS_PER_US)
/* After so long without a read, the program was doing something else. */
#define PAUSE_NS (300 * NS_PER_US)
/* Registering pins memory, so only the start of the pool is. */
#define FIXED_BYTES (132 * KIB)

enum {
    /* Pinned memory counts against a user's limit, which the program's own rings need too. */
    MAX_PINNING_THREADS = 16,
};

PER_THREAD struct queue *own_queue;
static pthread_key_t thread_end;
static bool knows_thread_ends;
static atomic_uint pinning_threads;
CACHE_ALIGNED static struct waiting waiting;

static void end_queue(void *argument)
{
    struct queue *queue = argument;
    own_queue = NULL;
    pinning_threads -= queue->ring.has_fixed_buffer;
    hidden_ring_unmap(&queue->ring);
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

bool queue_open_ring(struct queue *queue, bool registers_pool)
{
    if (!queue->has_ring && !queue->lacks_ring) {
        bool pins = registers_pool && (geteuid() == 0 || pinning_threads < MAX_PINNING_THREADS);
        struct iovec fixed_buffer = {queue->pool, pins ? FIXED_BYTES : 0};
        queue->has_ring = hidden_ring_open(&queue->ring, BRIEF_FILE + 1, fixed_buffer);
        queue->lacks_ring = !queue->has_ring;
        pinning_threads += queue->ring.has_fixed_buffer;
    }
    return queue->has_ring;
}

int queue_fixed_buffer(const struct queue *queue, struct iovec memory)
{
    uintptr_t start = (uintptr_t)memory.iov_base - (uintptr_t)queue->pool;
    bool is_inside = start < FIXED_BYTES && start + memory.iov_len <= FIXED_BYTES;
    return queue->ring.has_fixed_buffer && is_inside ? 0 : -1;
}

struct io_uring_sqe *queue_prepare(struct queue *queue, unsigned tag)
{
    struct io_uring_sqe *sqe = hidden_ring_prepare(&queue->ring);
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
    hidden_ring_enter(&queue->ring, waits_for);
    for (const struct io_uring_sqe *sqe; (sqe = hidden_ring_take_back(&queue->ring));) {
        queue->pending -= sqe->user_data < QUEUE_TAGS;
        queue->failure = -EAGAIN;
    }
}

void queue_submit(struct queue *queue)
{
    queue->submitted_ns = monotonic_ns();
    enter(queue, 0);
}

static void reap(struct queue *queue)
{
    uint64_t tag;
    int result;
    while (hidden_ring_reap(&queue->ring, &tag, &result)) {
        if (tag < QUEUE_TAGS && result != queue->commands[tag].expected)
            queue->failure = result ? result : -EIO;
        queue->pending -= tag < QUEUE_TAGS;
        queue->watches_user &= tag != TAG_OF_USER_CHANGE;
        if (tag >= TAG_OF_RELEASE && tag < TAG_OF_USER_WATCH)
            queue->holds[tag - TAG_OF_RELEASE].is_held = false;
    }
}

/* The kernel posts completions as any system call returns, and a loop device may need this CPU. */
static void spin(struct queue *queue)
{
    uint64_t now_ns = monotonic_ns();
    uint64_t deadline_ns = now_ns + SPIN_NS;
    while (queue->pending > 0 && now_ns < deadline_ns &&
           spin_is_allowed(&queue->governor, now_ns)) {
        sched_yield();
        reap(queue);
        uint64_t began_ns = now_ns;
        now_ns = monotonic_ns();
        spin_note_yield(&queue->governor, began_ns, now_ns);
    }
}

/* With the program's own work before it, which sleepers interrupt as they wake. */
static uint64_t measure_read(struct queue *queue)
{
    bool follows_pause = queue->submitted_ns - queue->measured_until_ns > PAUSE_NS;
    uint64_t began_ns = follows_pause ? queue->submitted_ns : queue->measured_until_ns;
    queue->measured_until_ns = monotonic_ns();
    return queue->measured_until_ns - began_ns;
}

int queue_wait(struct queue *queue, enum lane_waiting how)
{
    bool is_submitted = hidden_ring_is_submitted(&queue->ring);
    bool measures = is_submitted && how == LANE_MEASURES;
    reap(queue);
    bool spins = measures ? waiting_should_spin(&waiting) : how == LANE_SPINS;
    if (is_submitted && spins)
        spin(queue);
    for (; queue->pending > 0; reap(queue))
        enter(queue, queue->pending);
    if (measures)
        waiting_note(&waiting, spins, measure_read(queue));
    int failure = queue->failure;
    queue->failure = 0;
    queue->tags_used = 0;
    return failure;
}
