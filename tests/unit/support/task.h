/* Running test code on fibers. */
#pragma once

#include "sched/worker.h"

/* Starts a scheduler, runs `body` with it on worker 0, and returns what that returns. */
int run_on_scheduler(const struct sched_config *config, int (*body)(void *sched));

struct task {
    int (*run)(void *argument);
    void *argument;
    int result;
    atomic_bool is_done;
};

void task_start(struct task *task, struct worker *worker, int (*run)(void *), void *argument);
int task_join(struct task *task);
/* Lets this worker's other fibers run until they are all stuck or done. */
void let_others_run(void);
