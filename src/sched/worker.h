/* Workers: one thread each, running fibers and their own ring, and spinning briefly before sleep.
 */
#pragma once

#include "sched/fiber.h"
#include "sched/ring.h"
#include "sched/spin.h"

#include <pthread.h>

enum {
    MAX_WORKERS = 256
};

enum poll_mode {
    POLL_HYBRID,
    POLL_OFF,
    /* These spin as POLL_HYBRID does, and for as long as the polled ring has work. */
    POLL_IOPOLL,
    POLL_SQPOLL,
};

struct sched_config {
    unsigned workers;
    enum poll_mode poll;
    bool restricts_rings;
    unsigned yield_seed; /* tests only; see fiber_maybe_yield() */
};

/* A source of work that a worker checks on each turn of its loop. */
struct poller {
    /* True if it found work. */
    bool (*poll)(struct poller *poller);
    /* Whether more work is likely enough to spin for. */
    bool (*is_hot)(struct poller *poller);
    /* Arranges for new work to wake the worker, or to go elsewhere. */
    void (*before_sleep)(struct poller *poller);
    TAILQ_ENTRY(poller) link;
    bool is_added;
};

TAILQ_HEAD(fiber_queue, fiber);
STAILQ_HEAD(errand_queue, errand);

/* Private to the worker's thread, except where noted. */
struct worker {
    struct sched *sched;
    unsigned index;
    pthread_t thread;
    struct ring ring;
    struct ring *polled_ring; /* a second one, for the device, under iopoll and sqpoll */
    struct context context;
    TAILQ_HEAD(, poller) pollers;
    unsigned device_requests; /* in flight */
    unsigned yield_state;
    struct spin_governor governor;
    uint64_t lingers_until_ns;
    struct fiber_queue ready;
    struct fiber_queue timers;
    SLIST_HEAD(, fiber) idle_fibers;
    SLIST_HEAD(, fiber) all_fibers;

    /* How other threads reach it. */
    pthread_mutex_t inbox_mutex;
    struct fiber_queue inbox;
    struct errand_queue errands;
    atomic_bool has_mail;
    atomic_bool is_asleep;
    atomic_bool should_stop;
    int doorbell_fd;
    struct ring_op doorbell;
    bool doorbell_armed;
};

struct sched {
    struct sched_config config;
    struct worker *workers;
    int ring_error; /* why the kernel gave no io_uring, if it did not; all rings are then plain */
};

int sched_start(const struct sched_config *config, struct sched **started);
/* Every fiber must have finished. */
void sched_stop(struct sched *sched);

/* Runs `call` in a fiber on that worker and waits for it. For plain threads and fibers alike. */
int sched_call(struct sched *sched, unsigned worker_index, int (*call)(void *), void *argument);
/* Calls `visit` for each ring, on the worker that owns it, until one returns an error. */
int sched_each_ring(struct sched *sched, int (*visit)(struct ring *, void *), void *argument);
/* Logs every fiber that is waiting, and for what. */
void sched_dump(struct sched *sched);
/* Where long-lived services run: away from worker 0, which takes requests first. */
struct worker *sched_background_worker(struct sched *sched);

/* Zeroed, with one item for each worker. Give the type CACHE_ALIGNED; free() the array. */
void *sched_alloc_per_worker(const struct sched *sched, size_t item_bytes);

/* NULL outside a worker. */
struct worker *worker_self(void);
bool worker_has_ready_fibers(void);
/* Lets this worker spin for longer than usual, since its next request is likely to be near. */
void worker_linger(void);
/* On the poller's worker. Either does nothing the second time. */
void worker_add_poller(struct poller *poller);
void worker_remove_poller(struct poller *poller);
void worker_enqueue(struct worker *worker, struct fiber *fiber);
/* From another thread: has the worker spawn a fiber. */
void worker_post_errand(struct worker *worker, const char *name, fiber_fn *run, void *argument);
/* Makes the worker take another turn of its loop. Any thread may call it. */
void worker_nudge(struct worker *worker);
