#include "sched/spin.h"

#define STALL_NS NS_PER_MS
#define SHORTEST_PAUSE_NS (2 * NS_PER_MS)
#define LONGEST_PAUSE_NS NS_PER_S
/* A stall this soon after a pause means that the machine is still busy. */
#define RELAPSE_NS (20 * NS_PER_MS)

enum {
    PAUSE_GROWTH = 4
};

void spin_note_yield(struct spin_governor *governor, uint64_t began_ns, uint64_t ended_ns)
{
    if (ended_ns - began_ns < STALL_NS)
        return;
    bool is_relapse = governor->pause_ns && began_ns < governor->paused_until_ns + RELAPSE_NS;
    governor->pause_ns = is_relapse ? min_u64(PAUSE_GROWTH * governor->pause_ns, LONGEST_PAUSE_NS)
                                    : SHORTEST_PAUSE_NS;
    governor->paused_until_ns = ended_ns + governor->pause_ns;
}
