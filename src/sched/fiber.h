/*
 * Fibers: straight-line code that parks only itself. A fiber never leaves its worker.
 *
 * A park may end early, so always park in a loop on a condition. Whatever is neither locked nor
 * pinned is stale afterwards.
 */
#pragma once

#include "base/counters.h"
#include "base/lists.h"
#include "sched/context.h"

struct fiber_lock;
struct worker;

typedef void fiber_fn(void *argument);

/* Lock order, outermost first. Leaf pthread mutexes come after all of these. */
enum lock_rank {
    RANK_QUARANTINE,
    RANK_CONTENTS,
    RANK_RANGE,
    RANK_RENAME,
    RANK_INODE,
    RANK_WRITEBACK,
    RANK_HANDLE,
    RANK_XATTR_VALUES,
    RANK_XATTR_BLOCK,
    RANK_INODE_NUMBERS,
    RANK_QUOTA,
    RANK_BLOCK_MAP,
    RANK_ORPHANS,
    RANK_COUNT
};

enum {
    MAX_HELD_LOCKS = 12
};

struct fiber {
    struct context context;
    struct worker *worker;
    fiber_fn *run; /* NULL while idle */
    void *argument;
    void *request; /* what this fiber serves, for callbacks that are given no context */
    const char *name;
    const char *parked_for;
    uint64_t deadline_ns;
    /* While not 0, the next device command records the time since then as `submit_latency`. */
    uint64_t request_began_ns;
    enum latency submit_latency;
    atomic_bool is_queued;
    uint8_t locks_held[RANK_COUNT];
    const struct fiber_lock *locks[MAX_HELD_LOCKS];
    unsigned lock_count;
    /* Under the mutex of the wait queue that it is in. */
    struct fiber *next_waiter;
    bool wants_exclusive;
    bool is_woken;

    TAILQ_ENTRY(fiber) run_link;
    TAILQ_ENTRY(fiber) timer_link;
    SLIST_ENTRY(fiber) idle_link;
    SLIST_ENTRY(fiber) all_link;
};

/* NULL outside a fiber. */
struct fiber *fiber_self(void);

/* Any thread may call these two. */
void fiber_spawn(struct worker *worker, const char *name, fiber_fn *run, void *argument);
void fiber_wake(struct fiber *fiber);

void fiber_park(const char *reason);
void fiber_park_until(const char *reason, uint64_t deadline_ns);
void fiber_sleep(uint64_t duration_ns);
void fiber_yield(void);
/* Yields at random when the scheduler has a `yield_seed`, to shake out races in tests. */
void fiber_maybe_yield(void);

/* For the worker's loop. */
void fiber_resume(struct fiber *fiber);
void fiber_destroy(struct fiber *fiber);
