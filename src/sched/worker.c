#include "sched/worker.h"

#include "base/log.h"

#include <sched.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Waking a sleeping thread costs about as much as a fast device's whole read. */
#define SPIN_FOR_DEVICE_NS (500 * NS_PER_US)
#define SPIN_FOR_REQUEST_NS (50 * NS_PER_US)
#define LINGER_NS (300 * NS_PER_US)

struct errand {
    const char *name;
    fiber_fn *run;
    void *argument;
    STAILQ_ENTRY(errand) link;
};

static _Thread_local struct worker *this_worker;

struct worker *worker_self(void)
{
    return this_worker;
}

void worker_nudge(struct worker *worker)
{
    /* Pairs with sleep_until(): either it sees the mail, or we see it asleep. */
    worker->has_mail = true;
    if (worker->is_asleep && atomic_exchange(&worker->is_asleep, false))
        eventfd_write(worker->doorbell_fd, 1);
}

void worker_enqueue(struct worker *worker, struct fiber *fiber)
{
    if (worker == this_worker) {
        TAILQ_INSERT_TAIL(&worker->ready, fiber, run_link);
        return;
    }
    pthread_mutex_lock(&worker->inbox_mutex);
    TAILQ_INSERT_TAIL(&worker->inbox, fiber, run_link);
    pthread_mutex_unlock(&worker->inbox_mutex);
    worker_nudge(worker);
}

void worker_post_errand(struct worker *worker, const char *name, fiber_fn *run, void *argument)
{
    struct errand *errand = must_alloc(sizeof(*errand));
    *errand = (struct errand){.name = name, .run = run, .argument = argument};
    pthread_mutex_lock(&worker->inbox_mutex);
    STAILQ_INSERT_TAIL(&worker->errands, errand, link);
    pthread_mutex_unlock(&worker->inbox_mutex);
    worker_nudge(worker);
}

static bool collect_mail(struct worker *worker)
{
    if (!worker->has_mail)
        return false;
    worker->has_mail = false;
    struct errand_queue errands = STAILQ_HEAD_INITIALIZER(errands);
    pthread_mutex_lock(&worker->inbox_mutex);
    TAILQ_CONCAT(&worker->ready, &worker->inbox, run_link);
    STAILQ_CONCAT(&errands, &worker->errands);
    pthread_mutex_unlock(&worker->inbox_mutex);
    for (struct errand *errand; (errand = STAILQ_FIRST(&errands));) {
        STAILQ_REMOVE_HEAD(&errands, link);
        fiber_spawn(worker, errand->name, errand->run, errand->argument);
        free(errand);
    }
    return true;
}

/* Runs only those ready now, so that a fiber which keeps yielding starves no I/O. */
static bool run_ready_fibers(struct worker *worker)
{
    struct fiber *last = TAILQ_LAST(&worker->ready, fiber_queue);
    for (struct fiber *fiber = NULL; fiber != last;) {
        fiber = TAILQ_FIRST(&worker->ready);
        TAILQ_REMOVE(&worker->ready, fiber, run_link);
        fiber_resume(fiber);
    }
    return last != NULL;
}

/* Returns the next deadline. Only a few services ever hold a timer, so a list will do. */
static uint64_t fire_timers(struct worker *worker, uint64_t now_ns)
{
    uint64_t next_ns = NO_DEADLINE;
    struct fiber *fiber;
    TAILQ_FOREACH (fiber, &worker->timers, timer_link) {
        if (fiber->deadline_ns <= now_ns)
            fiber_wake(fiber);
        next_ns = min_u64(next_ns, fiber->deadline_ns);
    }
    return next_ns;
}

static void doorbell_rang(struct ring_op *op, int result UNUSED)
{
    struct worker *worker = CONTAINER_OF(op, struct worker, doorbell);
    eventfd_t rings;
    eventfd_read(worker->doorbell_fd, &rings);
    worker->doorbell_armed = false;
}

static void sleep_until(struct worker *worker, uint64_t deadline_ns)
{
    if (!worker->doorbell_armed) {
        worker->doorbell_armed = true;
        ring_watch(&worker->ring, worker->doorbell_fd, &worker->doorbell);
    }
    struct poller *poller;
    TAILQ_FOREACH (poller, &worker->pollers, link)
        poller->before_sleep(poller);
    worker->is_asleep = true;
    if (!worker->has_mail && !worker->should_stop)
        ring_wait(&worker->ring, deadline_ns);
    worker->is_asleep = false;
}

bool worker_has_ready_fibers(void)
{
    return !TAILQ_EMPTY(&this_worker->ready);
}

void worker_linger(void)
{
    this_worker->lingers_until_ns = monotonic_ns() + LINGER_NS;
}

void worker_add_poller(struct poller *poller)
{
    if (!poller->is_added)
        TAILQ_INSERT_TAIL(&this_worker->pollers, poller, link);
    poller->is_added = true;
}

void worker_remove_poller(struct poller *poller)
{
    if (poller->is_added)
        TAILQ_REMOVE(&this_worker->pollers, poller, link);
    poller->is_added = false;
}

static bool should_spin(struct worker *worker, uint64_t now_ns, uint64_t idle_ns)
{
    if (worker->sched->config.poll == POLL_OFF)
        return false;
    /* Nothing on the polled ring would wake us. */
    if (worker->polled_ring && !ring_is_idle(worker->polled_ring))
        return true;
    if (!spin_is_allowed(&worker->governor, now_ns))
        return false;
    if (worker->device_requests > 0)
        return idle_ns < SPIN_FOR_DEVICE_NS;
    bool expects_request = idle_ns < SPIN_FOR_REQUEST_NS || now_ns < worker->lingers_until_ns;
    struct poller *poller;
    TAILQ_FOREACH (poller, &worker->pollers, link)
        if (expects_request && poller->is_hot(poller))
            return true;
    return false;
}

static void spin_once(struct worker *worker, uint64_t now_ns)
{
    sched_yield();
    spin_note_yield(&worker->governor, now_ns, monotonic_ns());
}

static void run_loop(struct worker *worker)
{
    uint64_t last_work_ns = 0;
    while (!worker->should_stop) {
        bool worked = collect_mail(worker);
        worked |= run_ready_fibers(worker);
        worked |= ring_reap(&worker->ring) > 0;
        if (worker->polled_ring && !ring_is_idle(worker->polled_ring))
            worked |= ring_reap(worker->polled_ring) > 0;
        struct poller *poller;
        TAILQ_FOREACH (poller, &worker->pollers, link)
            worked |= poller->poll(poller);

        uint64_t now_ns = monotonic_ns();
        uint64_t deadline_ns = fire_timers(worker, now_ns);
        if (worked || !TAILQ_EMPTY(&worker->ready))
            last_work_ns = now_ns;
        else if (should_spin(worker, now_ns, now_ns - last_work_ns))
            spin_once(worker, now_ns);
        else
            sleep_until(worker, deadline_ns);
    }
}

enum {
    NO_RING = 1 /* beside 0 and the negative errors */
};

struct launch {
    struct worker *worker;
    sem_t started;
    int error;
};

static int open_polled_ring(struct worker *worker)
{
    enum poll_mode mode = worker->sched->config.poll;
    if (mode != POLL_IOPOLL && mode != POLL_SQPOLL)
        return 0;
    struct ring *ring = must_zalloc(sizeof(*ring));
    ring->is_restricted = worker->ring.is_restricted;
    /* All share one kernel thread, since each needs a core to itself. */
    int err = mode == POLL_IOPOLL ? ring_open_iopoll(ring)
                                  : ring_open_sqpoll(ring, worker->sched->workers[0].polled_ring);
    if (err) {
        free(ring);
        return log_failure(err, "the kernel refuses a ring for poll=%s: %s; leave out poll=",
                           mode == POLL_IOPOLL ? "iopoll" : "sqpoll", strerror(-err));
    }
    worker->polled_ring = ring;
    return 0;
}

static int cannot_start(int err)
{
    return log_failure(err, "cannot start a worker: %s; try fewer with workers=", strerror(-err));
}

static int open_rings(struct worker *worker)
{
    worker->ring.is_restricted = worker->sched->config.restricts_rings;
    int err = worker->sched->ring_error ? 0 : ring_open(&worker->ring);
    if (err) {
        worker->sched->ring_error = err;
        return NO_RING;
    }
    if (worker->sched->ring_error)
        ring_open_plain(&worker->ring);
    err = open_polled_ring(worker);
    if (err)
        ring_close(&worker->ring);
    return err;
}

static void *worker_main(void *argument)
{
    struct launch *launch = argument;
    struct worker *worker = this_worker = launch->worker;
    pthread_setname_np(pthread_self(), "aiosfs-worker");
    context_adopt_thread(&worker->context);
    int err = launch->error = open_rings(worker);
    sem_post(&launch->started);
    if (err)
        return NULL;
    run_loop(worker);
    ring_close(&worker->ring);
    if (worker->polled_ring)
        ring_close(worker->polled_ring);
    free(worker->polled_ring);
    return NULL;
}

static int start_worker(struct sched *sched, unsigned index)
{
    struct worker *worker = &sched->workers[index];
    worker->sched = sched;
    worker->index = index;
    worker->yield_state = sched->config.yield_seed + index;
    worker->doorbell.done = doorbell_rang;
    TAILQ_INIT(&worker->pollers);
    TAILQ_INIT(&worker->ready);
    TAILQ_INIT(&worker->timers);
    TAILQ_INIT(&worker->inbox);
    STAILQ_INIT(&worker->errands);
    pthread_mutex_init(&worker->inbox_mutex, NULL);
    worker->doorbell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (worker->doorbell_fd < 0)
        return cannot_start(-errno);

    struct launch launch = {.worker = worker};
    sem_init(&launch.started, 0, 0);
    int err = -pthread_create(&worker->thread, NULL, worker_main, &launch);
    if (err) {
        cannot_start(err);
    } else {
        while (sem_wait(&launch.started) != 0)
            continue;
        err = launch.error;
        if (err)
            pthread_join(worker->thread, NULL);
    }
    if (err)
        close(worker->doorbell_fd);
    return err;
}

static int start_all(const struct sched_config *config, int *ring_error, struct sched **started)
{
    struct sched *sched = must_zalloc(sizeof(*sched));
    sched->config = *config;
    sched->ring_error = *ring_error;
    sched->workers = must_zalloc(config->workers * sizeof(struct worker));
    for (unsigned index = 0; index < config->workers; index++) {
        int err = start_worker(sched, index);
        if (err) {
            sched->config.workers = index;
            *ring_error = sched->ring_error;
            sched_stop(sched);
            return err;
        }
    }
    *started = sched;
    return 0;
}

int sched_start(const struct sched_config *config, struct sched **started)
{
    int ring_error = 0;
    int err = start_all(config, &ring_error, started);
    return err == NO_RING ? start_all(config, &ring_error, started) : err;
}

void sched_stop(struct sched *sched)
{
    for (unsigned index = 0; index < sched->config.workers; index++) {
        sched->workers[index].should_stop = true;
        worker_nudge(&sched->workers[index]);
    }
    for (unsigned index = 0; index < sched->config.workers; index++)
        pthread_join(sched->workers[index].thread, NULL);
    for (unsigned index = 0; index < sched->config.workers; index++) {
        struct worker *worker = &sched->workers[index];
        while (!SLIST_EMPTY(&worker->all_fibers)) {
            struct fiber *fiber = SLIST_FIRST(&worker->all_fibers);
            SLIST_REMOVE_HEAD(&worker->all_fibers, all_link);
            fiber_destroy(fiber);
        }
        close(worker->doorbell_fd);
    }
    free(sched->workers);
    free(sched);
}

struct worker *sched_background_worker(struct sched *sched)
{
    return &sched->workers[sched->config.workers - 1];
}

void *sched_alloc_per_worker(const struct sched *sched, size_t item_bytes)
{
    return must_zalloc_aligned(sched->config.workers * item_bytes);
}
