#include "waiting.h"

enum {
    /*
     * Each round has a trial of the other way, longer than the scheduler takes to settle. The
     * verdict comes later: as a trial ends, only its quick reads are done.
     */
    ROUND_READS = 8192,
    TRIAL_START = 1024,
    TRIAL_END = TRIAL_START + 256,
    VERDICT_AT = 2048,
    AVERAGED_READS = 256,
    /* A read counts as at most so many times the average, since one stall says little. */
    LONGEST_FACTOR = 4,
    /* Spinning takes a CPU, and must save a sixteenth of the time for that. */
    WORTHWHILE_SHARE = 16,
};

bool waiting_should_spin(const struct waiting *waiting)
{
    uint64_t place = waiting->reads % ROUND_READS;
    bool is_trial = place >= TRIAL_START && place < TRIAL_END;
    return waiting->prefers_sleeping == is_trial;
}

/* A plain mean at first, and a moving one later. */
static void add_to_average(struct wait_average *average, uint64_t elapsed_ns)
{
    uint64_t weight = average->reads;
    uint64_t former_ns = average->ns;
    uint64_t counted_ns = weight ? min_u64(elapsed_ns, LONGEST_FACTOR * former_ns) : elapsed_ns;
    atomic_store_explicit(&average->ns, (former_ns * weight + counted_ns) / (weight + 1),
                          memory_order_relaxed);
    if (weight < AVERAGED_READS)
        average->reads = weight + 1;
}

void waiting_note(struct waiting *waiting, bool has_spun, uint64_t elapsed_ns)
{
    add_to_average(has_spun ? &waiting->spinning : &waiting->sleeping, elapsed_ns);
    if (waiting->reads++ % ROUND_READS == VERDICT_AT)
        waiting->prefers_sleeping =
            waiting->spinning.ns >= waiting->sleeping.ns - waiting->sleeping.ns / WORTHWHILE_SHARE;
}
