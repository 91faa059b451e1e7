/* Fibers on two workers race for one variable. If TSan misses that, its silence means nothing. */
#include "support/task.h"

static volatile unsigned contested;
static atomic_uint arrivals;

static int race(void *argument UNUSED)
{
    /* Relaxed, so that meeting here orders nothing. */
    atomic_fetch_add_explicit(&arrivals, 1, memory_order_relaxed);
    while (atomic_load_explicit(&arrivals, memory_order_relaxed) < 2)
        fiber_yield();
    for (unsigned i = 0; i < 1000; i++) {
        contested++;
        fiber_yield();
    }
    return 0;
}

static int run_both(void *argument)
{
    struct sched *sched = argument;
    struct task other;
    task_start(&other, &sched->workers[1], race, NULL);
    return race(NULL) + task_join(&other);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 2}, run_both);
}
