/* A long-lived fiber that works when kicked. */
#pragma once

#include "sched/lock.h"

struct chore {
    pthread_mutex_t mutex;
    struct waitq changed;
    fiber_fn *run;
    void *argument;
    bool is_running;
    bool is_kicked;
    bool should_stop;
};

/* `run` loops on chore_wait(). */
void chore_start(struct chore *chore, struct worker *worker, const char *name, fiber_fn *run,
                 void *argument);
void chore_kick(struct chore *chore);
/* Waits for a kick or the deadline. False once the chore should return. */
bool chore_wait(struct chore *chore, uint64_t deadline_ns);
/* Waits for it to return. Harmless if it never started. */
void chore_stop(struct chore *chore);
