/* Running a function on another worker and waiting for its result. */
#include "sched/worker.h"

#include "base/log.h"
#include "sched/lock.h"

struct call {
    int (*function)(void *);
    void *argument;
    int result;
    bool is_done;
    pthread_mutex_t mutex;
    pthread_cond_t thread_waiting;
    struct waitq fiber_waiting;
};

static void run_call(void *argument)
{
    struct call *call = argument;
    call->result = call->function(call->argument);
    pthread_mutex_lock(&call->mutex);
    call->is_done = true;
    pthread_cond_signal(&call->thread_waiting);
    waitq_wake_all(&call->fiber_waiting);
    pthread_mutex_unlock(&call->mutex);
}

int sched_call(struct sched *sched, unsigned worker_index, int (*call)(void *), void *argument)
{
    struct call pending = {
        .function = call,
        .argument = argument,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .thread_waiting = PTHREAD_COND_INITIALIZER,
    };
    fiber_spawn(&sched->workers[worker_index], "call", run_call, &pending);
    pthread_mutex_lock(&pending.mutex);
    while (!pending.is_done) {
        if (fiber_self())
            waitq_wait(&pending.fiber_waiting, &pending.mutex, "a call");
        else
            pthread_cond_wait(&pending.thread_waiting, &pending.mutex);
    }
    pthread_mutex_unlock(&pending.mutex);
    pthread_cond_destroy(&pending.thread_waiting);
    pthread_mutex_destroy(&pending.mutex);
    return pending.result;
}

struct ring_visit {
    int (*visit)(struct ring *, void *);
    void *argument;
};

static int visit_own_rings(void *argument)
{
    const struct ring_visit *visit = argument;
    struct worker *worker = worker_self();
    int err = visit->visit(&worker->ring, visit->argument);
    return err || !worker->polled_ring ? err : visit->visit(worker->polled_ring, visit->argument);
}

int sched_each_ring(struct sched *sched, int (*visit)(struct ring *, void *), void *argument)
{
    int err = 0;
    for (unsigned index = 0; !err && index < sched->config.workers; index++)
        err = sched_call(sched, index, visit_own_rings, &(struct ring_visit){visit, argument});
    return err;
}

static int dump_own_fibers(void *argument UNUSED)
{
    struct worker *worker = worker_self();
    struct fiber *fiber;
    SLIST_FOREACH (fiber, &worker->all_fibers, all_link)
        if (fiber->run && fiber != fiber_self())
            log_line("worker %u: %s waits for %s", worker->index, fiber->name, fiber->parked_for);
    return 0;
}

void sched_dump(struct sched *sched)
{
    for (unsigned index = 0; index < sched->config.workers; index++)
        sched_call(sched, index, dump_own_fibers, NULL);
}
