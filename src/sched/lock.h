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

/*
 * For waiting on a condition made of atomics. Whoever changes one calls notify_waiters(), which
 * takes no lock while nobody waits.
 */
struct notifier {
    pthread_mutex_t mutex;
    struct waitq waiters;
    atomic_uint waiter_count;
};

void notify_waiters(struct notifier *notifier);

#define WAIT_UNTIL(notifier, condition, reason)                                                    \
    do {                                                                                           \
        if (condition)                                                                             \
            break;                                                                                 \
        pthread_mutex_lock(&(notifier)->mutex);                                                    \
        (notifier)->waiter_count++;                                                                \
        while (!(condition))                                                                       \
            waitq_wait(&(notifier)->waiters, &(notifier)->mutex, (reason));                        \
        (notifier)->waiter_count--;                                                                \
        pthread_mutex_unlock(&(notifier)->mutex);                                                  \
    } while (false)

/*
 * Shared or exclusive, granted in order of arrival. Not recursive, even when shared. While nobody
 * has to wait, taking it is one atomic operation.
 */
struct fiber_lock {
    struct waitq waiters;
    _Atomic uint32_t state;
};

void lock_shared(struct fiber_lock *lock, enum lock_rank rank);
void lock_exclusive(struct fiber_lock *lock, enum lock_rank rank);
/* It never suspends, so a mutex may be held. */
bool lock_try_exclusive(struct fiber_lock *lock, enum lock_rank rank);
void unlock(struct fiber_lock *lock, enum lock_rank rank);

/* By this fiber. For asserts. */
bool lock_is_held(const struct fiber_lock *lock);
bool lock_is_held_exclusively(const struct fiber_lock *lock);

/* Order checking, for what acts as a lock without being one. */
void lock_rank_enter(enum lock_rank rank);
void lock_rank_leave(enum lock_rank rank);
bool lock_rank_is_held(enum lock_rank rank);
