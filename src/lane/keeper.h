/*
 * A thread that does nothing but live. However it ends, with the mount or by a kill, the kernel
 * tells the clients: it clears the thread's id from its robust futexes, and wakes a waiter on each.
 */
#pragma once

#include "lane/protocol.h"

#include <pthread.h>
#include <semaphore.h>

struct keeper {
    pthread_t thread;
    sem_t has_started;
    sem_t may_end;
    struct lane_futex *futexes;
    struct robust_list_head list;
    struct robust_list entries[LANE_FUTEXES];
};

/* The futexes then hold the thread's id, unless the kernel refuses robust ones. */
int keeper_start(struct keeper *keeper, struct lane_futex futexes[LANE_FUTEXES]);
void keeper_stop(struct keeper *keeper);
/* After that: gives the clients a moment to close the device, so that it is not busy. */
void keeper_wait_for_clients(const struct keeper *keeper);
