#include "sched/lock.h"

/* A fiber lock's state: these flags, and the number of those who share it. */
#define EXCLUSIVE (UINT32_C(1) << 31)
#define CONTENDED (UINT32_C(1) << 30) /* it has waiters, and changes only under its guard */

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

void notify_waiters(struct notifier *notifier)
{
    if (notifier->waiter_count == 0)
        return;
    pthread_mutex_lock(&notifier->mutex);
    waitq_wake_all(&notifier->waiters);
    pthread_mutex_unlock(&notifier->mutex);
}

/* A contended lock borrows a mutex from a shared table, which keeps those in each inode small. */
static pthread_mutex_t *guard_of(const struct fiber_lock *lock)
{
    static struct {
        CACHE_ALIGNED pthread_mutex_t mutex;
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

static bool is_grantable(uint32_t state, bool exclusive)
{
    return exclusive ? (state & ~CONTENDED) == 0 : !(state & EXCLUSIVE);
}

static uint32_t share_of(bool exclusive)
{
    return exclusive ? EXCLUSIVE : 1;
}

/* If it cannot be had, this sets the flags in `otherwise`. */
static bool try_acquire(struct fiber_lock *lock, bool exclusive, uint32_t otherwise)
{
    uint32_t state = lock->state;
    for (;;) {
        bool is_free = !(state & CONTENDED) && is_grantable(state, exclusive);
        uint32_t next = is_free ? state + share_of(exclusive) : state | otherwise;
        if (next == state || atomic_compare_exchange_weak(&lock->state, &state, next))
            return is_free;
    }
}

static void note_held(const struct fiber_lock *lock)
{
    struct fiber *fiber = fiber_self();
    ASSERT(fiber->lock_count < ARRAY_LEN(fiber->locks));
    fiber->locks[fiber->lock_count++] = lock;
}

/* Its place among this fiber's locks, or their count. */
static unsigned place_of(const struct fiber_lock *lock)
{
    const struct fiber *fiber = fiber_self();
    unsigned place = 0;
    while (place < fiber->lock_count && fiber->locks[place] != lock)
        place++;
    return place;
}

bool lock_is_held(const struct fiber_lock *lock)
{
    return place_of(lock) < fiber_self()->lock_count;
}

bool lock_is_held_exclusively(const struct fiber_lock *lock)
{
    return lock_is_held(lock) && (lock->state & EXCLUSIVE);
}

static void acquire(struct fiber_lock *lock, enum lock_rank rank, bool exclusive)
{
    static const char *const names[RANK_COUNT] = {
        [RANK_QUARANTINE] = "the quarantine",
        [RANK_CONTENTS] = "a contents lock",
        [RANK_RENAME] = "the rename lock",
        [RANK_INODE] = "an inode lock",
        [RANK_WRITEBACK] = "a writeback lock",
        [RANK_XATTR_VALUES] = "the xattr values' lock",
        [RANK_XATTR_BLOCK] = "the xattr block lock",
        [RANK_INODE_NUMBERS] = "the inode numbers' lock",
        [RANK_QUOTA] = "the quota lock",
        [RANK_BLOCK_MAP] = "a block map lock",
        [RANK_ORPHANS] = "the orphan lock",
    };
    DEBUG_ASSERT(!lock_is_held(lock));
    lock_rank_enter(rank);
    if (!try_acquire(lock, exclusive, 0)) {
        pthread_mutex_t *guard = guard_of(lock);
        pthread_mutex_lock(guard);
        if (!try_acquire(lock, exclusive, CONTENDED))
            wait_in_line(&lock->waiters, guard, exclusive, names[rank], NO_DEADLINE);
        pthread_mutex_unlock(guard);
    }
    note_held(lock);
}

void lock_shared(struct fiber_lock *lock, enum lock_rank rank)
{
    acquire(lock, rank, false);
}

void lock_exclusive(struct fiber_lock *lock, enum lock_rank rank)
{
    acquire(lock, rank, true);
}

bool lock_try_exclusive(struct fiber_lock *lock, enum lock_rank rank)
{
    if (!try_acquire(lock, true, 0))
        return false;
    fiber_self()->locks_held[rank]++;
    note_held(lock);
    return true;
}

static void release_to_waiters(struct fiber_lock *lock, uint32_t share)
{
    pthread_mutex_t *guard = guard_of(lock);
    pthread_mutex_lock(guard);
    lock->state -= share;
    struct fiber *next;
    while ((next = lock->waiters.first) && is_grantable(lock->state, next->wants_exclusive)) {
        lock->state += share_of(next->wants_exclusive);
        wake_first(&lock->waiters);
    }
    if (!next)
        lock->state &= ~CONTENDED;
    pthread_mutex_unlock(guard);
}

void unlock(struct fiber_lock *lock, enum lock_rank rank)
{
    struct fiber *fiber = fiber_self();
    unsigned place = place_of(lock);
    ASSERT(place < fiber->lock_count);
    fiber->locks[place] = fiber->locks[--fiber->lock_count];
    lock_rank_leave(rank);

    uint32_t state = lock->state;
    uint32_t share = share_of(state & EXCLUSIVE);
    while (!(state & CONTENDED))
        if (atomic_compare_exchange_weak(&lock->state, &state, state - share))
            return;
    release_to_waiters(lock, share);
}
