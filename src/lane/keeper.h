/*
 * A thread that does nothing but live. However it ends, with the mount or by a kill, the kernel
 * tells the clients: it clears the thread's id from a robust futex, and signals its pidfds.
 */
#pragma once

#include "base/util.h"

#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>

struct keeper {
    pthread_t thread;
    sem_t has_started;
    sem_t may_end;
    _Atomic uint32_t *futex;
    struct robust_list_head list;
    struct robust_list entry;
};

/* `*futex` then holds the thread's id, unless the kernel refuses robust futexes. */
int keeper_start(struct keeper *keeper, _Atomic uint32_t *futex);
void keeper_stop(struct keeper *keeper);
