/* What a medium may hold when a trace is cut short. */
#pragma once

#include "trace.h"

/*
 * A power cut. Fills `medium` with every write that was durable by `cut_at`. A sector with later
 * writes holds any one of its versions, whatever the other sectors hold.
 */
void cut_power(const struct trace *trace, uint64_t cut_at, unsigned *random_state, uint8_t *medium);

/*
 * A kill of the daemon. Fills `medium` with what the host's page cache holds: every write that was
 * done by `kill_at`, and some pages of those in flight. Returns the trace of just those, which a
 * later power cut can still lose if they were not flushed.
 */
struct trace cut_by_kill(const struct trace *trace, uint64_t kill_at, unsigned *random_state,
                         uint8_t *medium);
