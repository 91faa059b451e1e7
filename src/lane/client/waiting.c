#include "waiting.h"

enum {
    /* Each round ends with a trial of the other way. The first few are short. */
    TRIAL_READS = 32,
    SHORT_ROUND_READS = 128,
    ROUND_READS = 2048,
    EARLY_READS = 2 * SHORT_ROUND_READS,
    AVERAGED_READS = 16,
    /* A read counts as at most so many times the average, since one stall says little. */
    LONGEST_FACTOR = 4,
    /* Spinning takes a CPU, and must save an eighth of the time for that. */
    WORTHWHILE_SHARE = 8,
};

static uint64_t reads_left_in_round(uint64_t reads)
{
    uint64_t round = reads < EARLY_READS ? SHORT_ROUND_READS : ROUND_READS;
    return round - reads % round;
}

bool waiting_should_spin(const struct waiting *waiting)
{
    return waiting->prefers_spinning != (reads_left_in_round(waiting->reads) <= TRIAL_READS);
}

void waiting_note(struct waiting *waiting, uint64_t elapsed_ns)
{
    uint64_t *average =
        waiting_should_spin(waiting) ? &waiting->spinning_ns : &waiting->sleeping_ns;
    uint64_t counted_ns = min_u64(elapsed_ns, LONGEST_FACTOR * *average);
    *average =
        *average ? *average - *average / AVERAGED_READS + counted_ns / AVERAGED_READS : elapsed_ns;
    if (reads_left_in_round(waiting->reads++) == 1)
        waiting->prefers_spinning =
            waiting->spinning_ns < waiting->sleeping_ns - waiting->sleeping_ns / WORTHWHILE_SHARE;
}
