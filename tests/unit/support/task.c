#include "task.h"

enum {
    /* Far more than the test drive's delays for any one operation add up to. */
    SETTLING_TURNS = 5000
};

int run_on_scheduler(const struct sched_config *config, int (*body)(void *sched))
{
    struct sched *sched;
    if (sched_start(config, &sched) != 0)
        return EXIT_FAILURE;
    int result = sched_call(sched, 0, body, sched);
    sched_stop(sched);
    return result;
}

static void task_main(void *argument)
{
    struct task *task = argument;
    task->result = task->run(task->argument);
    task->is_done = true;
}

void task_start(struct task *task, struct worker *worker, int (*run)(void *), void *argument)
{
    *task = (struct task){.run = run, .argument = argument};
    fiber_spawn(worker, "a task", task_main, task);
}

int task_join(struct task *task)
{
    while (!task->is_done)
        fiber_yield();
    return task->result;
}

void let_others_run(void)
{
    for (unsigned turn = 0; turn < SETTLING_TURNS; turn++)
        fiber_yield();
}
