/* Keeps bulk writing out of the way of small fsyncs. A zeroed pace is ready for use. */
#pragma once

#include "sched/lock.h"

/* Above this, an fsync that logged its data would spend more on writing it twice than it saves. */
#define SMALL_SYNC_BYTES (64 * KIB)

struct pace {
    _Atomic uint64_t gentle_until_ns;
    _Atomic uint64_t syncs_begun;
    pthread_mutex_t mutex;
    _Atomic uint64_t syncs_ended; /* changes under the mutex */
    struct waitq sync_ended;
};

static inline bool write_is_bulk(size_t bytes)
{
    return bytes > SMALL_SYNC_BYTES;
}

void pace_small_sync_begins(struct pace *pace);
void pace_small_sync_ends(struct pace *pace);
/* Waits, though not for long, for the small fsyncs that are under way. Hold no lock. */
void pace_give_way(struct pace *pace);

/* True during each small fsync, and for a while after, since more are likely to follow. */
bool pace_is_gentle(const struct pace *pace);
/* What one step of writeback may submit, and what may be in flight when the next begins. */
uint64_t pace_step_bytes(const struct pace *pace);
uint64_t pace_in_flight_bytes(const struct pace *pace);
