#include "file/pace.h"

/* Writers to the file wait while a step runs. */
#define STEP_BYTES (4 * MIB)
#define IN_FLIGHT_BYTES (8 * MIB)
/* In place of both, during each small fsync and for a while after. */
#define GENTLE_BYTES (512 * KIB)
#define GENTLE_FOR_NS (20 * NS_PER_MS)
#define LONGEST_GIVING_WAY_NS (2 * NS_PER_MS)

void pace_small_sync_begins(struct pace *pace)
{
    pace->syncs_begun++;
}

void pace_small_sync_ends(struct pace *pace)
{
    pace->gentle_until_ns = monotonic_ns() + GENTLE_FOR_NS;
    pthread_mutex_lock(&pace->mutex);
    pace->syncs_ended++;
    waitq_wake_all(&pace->sync_ended);
    pthread_mutex_unlock(&pace->mutex);
}

void pace_give_way(struct pace *pace)
{
    uint64_t deadline_ns = monotonic_ns() + LONGEST_GIVING_WAY_NS;
    pthread_mutex_lock(&pace->mutex);
    uint64_t begun = pace->syncs_begun;
    while (pace->syncs_ended < begun && monotonic_ns() < deadline_ns)
        waitq_wait_until(&pace->sync_ended, &pace->mutex, "a small fsync", deadline_ns);
    pthread_mutex_unlock(&pace->mutex);
}

bool pace_is_gentle(const struct pace *pace)
{
    return pace->syncs_ended < pace->syncs_begun || monotonic_ns() < pace->gentle_until_ns;
}

uint64_t pace_step_bytes(const struct pace *pace)
{
    return pace_is_gentle(pace) ? GENTLE_BYTES : STEP_BYTES;
}

uint64_t pace_in_flight_bytes(const struct pace *pace)
{
    return pace_is_gentle(pace) ? GENTLE_BYTES : IN_FLIGHT_BYTES;
}
