/*
 * Waiting and locking for fibers. A zeroed object is ready for use.
 *
 * A lock that spans I/O is a fiber_lock. A pthread mutex is a leaf: it never spans a suspension,
 * other than as the mutex of waitq_wait().
 */
#pragma once

#include "sched/fiber.h"

#include <pthread.h>

/* A condition variable. Its mutex must be held for every call. */
struct waitq {
    struct fiber *first;
    struct fiber *last;
};

void waitq_wait(struct waitq *queue, pthread_mutex_t *mutex, const char *reason);
void waitq_wait_until(struct waitq *queue, pthread_mutex_t *mutex, const char *reason,
                      uint64_t deadline_ns);
void waitq_wake_all(struct waitq *queue);

/* Shared or exclusive, granted in order of arrival. Not recursive, even when shared. */
struct fiber_lock {
    struct waitq waiters;
    int holders; /* negative when exclusive */
};

void lock_shared(struct fiber_lock *lock, enum lock_rank rank);
void lock_exclusive(struct fiber_lock *lock, enum lock_rank rank);
void unlock(struct fiber_lock *lock, enum lock_rank rank);

/* Order checking, for what acts as a lock without being one. */
void lock_rank_enter(enum lock_rank rank);
void lock_rank_leave(enum lock_rank rank);
bool lock_rank_is_held(enum lock_rank rank);
