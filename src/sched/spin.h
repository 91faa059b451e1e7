/*
 * Whether spinning pays. A spinning worker yields its CPU at every turn, for the client or a loop
 * device's thread. But a busy program keeps that CPU for a whole time slice, where a worker that
 * had slept would be woken at once. So after such a stall the worker only sleeps for a while.
 */
#pragma once

#include "base/util.h"

/* Zeroed, it allows spinning. */
struct spin_governor {
    uint64_t pause_ns;
    uint64_t paused_until_ns;
};

static inline bool spin_is_allowed(const struct spin_governor *governor, uint64_t now_ns)
{
    return now_ns >= governor->paused_until_ns;
}

void spin_note_yield(struct spin_governor *governor, uint64_t began_ns, uint64_t ended_ns);
