#include "sched/chore.h"

static void set_and_wake(struct chore *chore, bool *flag, bool value)
{
    pthread_mutex_lock(&chore->mutex);
    *flag = value;
    waitq_wake_all(&chore->changed);
    pthread_mutex_unlock(&chore->mutex);
}

static void chore_main(void *argument)
{
    struct chore *chore = argument;
    chore->run(chore->argument);
    set_and_wake(chore, &chore->is_running, false);
}

void chore_start(struct chore *chore, struct worker *worker, const char *name, fiber_fn *run,
                 void *argument)
{
    chore->run = run;
    chore->argument = argument;
    chore->is_running = true;
    fiber_spawn(worker, name, chore_main, chore);
}

void chore_kick(struct chore *chore)
{
    set_and_wake(chore, &chore->is_kicked, true);
}

bool chore_wait(struct chore *chore, uint64_t deadline_ns)
{
    pthread_mutex_lock(&chore->mutex);
    if (!chore->is_kicked && !chore->should_stop)
        waitq_wait_until(&chore->changed, &chore->mutex, "something to do", deadline_ns);
    chore->is_kicked = false;
    bool carry_on = !chore->should_stop;
    pthread_mutex_unlock(&chore->mutex);
    return carry_on;
}

void chore_stop(struct chore *chore)
{
    set_and_wake(chore, &chore->should_stop, true);
    pthread_mutex_lock(&chore->mutex);
    while (chore->is_running)
        waitq_wait(&chore->changed, &chore->mutex, "a chore to end");
    pthread_mutex_unlock(&chore->mutex);
}
