/* A long-lived fiber that works when kicked. */
#pragma once

#include "sched/lock.h"

struct service {
    pthread_mutex_t mutex;
    struct waitq changed;
    fiber_fn *run;
    void *argument;
    bool is_running;
    bool is_kicked;
    bool should_stop;
};

/* `run` loops on service_wait(). */
void service_start(struct service *service, struct worker *worker, const char *name, fiber_fn *run,
                   void *argument);
void service_kick(struct service *service);
/* Waits for a kick or the deadline. False once the service should return. */
bool service_wait(struct service *service, uint64_t deadline_ns);
/* Waits for it to return. Harmless if it never started. */
void service_stop(struct service *service);
