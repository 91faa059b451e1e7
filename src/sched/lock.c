#include "sched/lock.h"

enum {
    STRIPES = 61
};

static void enqueue(struct waitq *queue, struct fiber *waiter)
{
    if (queue->last)
        queue->last->next_waiter = waiter;
    else
        queue->first = waiter;
    queue->last = waiter;
}

static void dequeue(struct waitq *queue, struct fiber *waiter)
{
    struct fiber *previous = NULL;
    struct fiber **link = &queue->first;
    while (*link != waiter) {
        previous = *link;
        link = &previous->next_waiter;
    }
    *link = waiter->next_waiter;
    if (queue->last == waiter)
        queue->last = previous;
}

static void wake_first(struct waitq *queue)
{
    struct fiber *waiter = queue->first;
    dequeue(queue, waiter);
    waiter->is_woken = true;
    fiber_wake(waiter);
}

static void wait_in_line(struct waitq *queue, pthread_mutex_t *mutex, bool wants_exclusive,
                         const char *reason, uint64_t deadline_ns)
{
    struct fiber *waiter = fiber_self();
    waiter->next_waiter = NULL;
    waiter->wants_exclusive = wants_exclusive;
    waiter->is_woken = false;
    enqueue(queue, waiter);
    while (!waiter->is_woken) {
        if (deadline_ns != NO_DEADLINE && monotonic_ns() >= deadline_ns) {
            dequeue(queue, waiter);
            break;
        }
        pthread_mutex_unlock(mutex);
        fiber_park_until(reason, deadline_ns);
        pthread_mutex_lock(mutex);
    }
}

void waitq_wait(struct waitq *queue, pthread_mutex_t *mutex, const char *reason)
{
    wait_in_line(queue, mutex, false, reason, NO_DEADLINE);
}

void waitq_wait_until(struct waitq *queue, pthread_mutex_t *mutex, const char *reason,
                      uint64_t deadline_ns)
{
    wait_in_line(queue, mutex, false, reason, deadline_ns);
}

void waitq_wake_all(struct waitq *queue)
{
    while (queue->first)
        wake_first(queue);
}

/* Locks borrow a mutex from a shared table, which keeps the three in each inode small. */
static pthread_mutex_t *guard_of(const struct fiber_lock *lock)
{
    static struct {
        _Alignas(64) pthread_mutex_t mutex;
    } stripes[STRIPES];
    return &stripes[(uintptr_t)lock / sizeof(void *) % STRIPES].mutex;
}

void lock_rank_enter(enum lock_rank rank)
{
    uint8_t *held = fiber_self()->locks_held;
    /* Only inode locks nest; fs/rename.c has their order. */
    for (unsigned inner = rank == RANK_INODE ? rank + 1 : rank; inner < RANK_COUNT; inner++)
        ASSERT(held[inner] == 0);
    held[rank]++;
    fiber_maybe_yield();
}

void lock_rank_leave(enum lock_rank rank)
{
    ASSERT(lock_rank_is_held(rank));
    fiber_self()->locks_held[rank]--;
}

bool lock_rank_is_held(enum lock_rank rank)
{
    return fiber_self()->locks_held[rank] > 0;
}

static bool try_grant(struct fiber_lock *lock, bool exclusive)
{
    if (exclusive ? lock->holders != 0 : lock->holders < 0)
        return false;
    lock->holders += exclusive ? -1 : 1;
    return true;
}

static void acquire(struct fiber_lock *lock, enum lock_rank rank, bool exclusive)
{
    static const char *const names[RANK_COUNT] = {
        [RANK_RENAME] = "the rename lock",     [RANK_INODE] = "an inode lock",
        [RANK_WRITEBACK] = "a writeback lock", [RANK_XATTR_BLOCK] = "the xattr block lock",
        [RANK_BLOCK_MAP] = "a block map lock", [RANK_ORPHANS] = "the orphan lock",
    };
    lock_rank_enter(rank);
    pthread_mutex_t *guard = guard_of(lock);
    pthread_mutex_lock(guard);
    if (lock->waiters.first || !try_grant(lock, exclusive))
        wait_in_line(&lock->waiters, guard, exclusive, names[rank], NO_DEADLINE);
    pthread_mutex_unlock(guard);
}

void lock_shared(struct fiber_lock *lock, enum lock_rank rank)
{
    acquire(lock, rank, false);
}

void lock_exclusive(struct fiber_lock *lock, enum lock_rank rank)
{
    acquire(lock, rank, true);
}

void unlock(struct fiber_lock *lock, enum lock_rank rank)
{
    pthread_mutex_t *guard = guard_of(lock);
    pthread_mutex_lock(guard);
    ASSERT(lock->holders != 0);
    lock->holders += lock->holders < 0 ? 1 : -1;
    while (lock->waiters.first && try_grant(lock, lock->waiters.first->wants_exclusive))
        wake_first(&lock->waiters);
    pthread_mutex_unlock(guard);
    lock_rank_leave(rank);
}
