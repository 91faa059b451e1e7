#include "base/counters.h"

/* A bucket is a power of two, cut in STEPS equal parts. */
enum {
    SHARDS = 16,
    STEP_BITS = 3,
    STEPS = 1 << STEP_BITS,
    BUCKETS = 64 * STEPS,
};

/* Threads write to shards of their own, so that counting bounces no cache line. */
struct shard {
    CACHE_ALIGNED _Atomic uint64_t counters[COUNTER_KINDS];
    _Atomic uint64_t buckets[LATENCY_KINDS][BUCKETS];
};

static struct shard shards[SHARDS];

static struct shard *own_shard(void)
{
    static atomic_uint threads;
    static _Thread_local struct shard *own;
    if (!own)
        own = &shards[threads++ % SHARDS];
    return own;
}

void counter_add(enum counter counter, uint64_t amount)
{
    if (amount)
        atomic_fetch_add_explicit(&own_shard()->counters[counter], amount, memory_order_relaxed);
}

uint64_t counter_total(enum counter counter)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < SHARDS; i++)
        total += shards[i].counters[counter];
    return total;
}

const char *counter_name(enum counter counter)
{
#define COUNTER_STRING(name) #name,
    static const char *const names[] = {COUNTER_NAMES(COUNTER_STRING)};
    return names[counter];
}

void latency_record(enum latency latency, uint64_t elapsed_ns)
{
    elapsed_ns = max_u64(elapsed_ns, STEPS);
    unsigned shift = 63 - __builtin_clzll(elapsed_ns) - STEP_BITS;
    unsigned bucket = shift * STEPS + (elapsed_ns >> shift) % STEPS;
    atomic_fetch_add_explicit(&own_shard()->buckets[latency][bucket], 1, memory_order_relaxed);
}

static uint64_t bucket_total(enum latency latency, unsigned bucket)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < SHARDS; i++)
        total += shards[i].buckets[latency][bucket];
    return total;
}

uint64_t latency_count(enum latency latency)
{
    uint64_t total = 0;
    for (unsigned bucket = 0; bucket < BUCKETS; bucket++)
        total += bucket_total(latency, bucket);
    return total;
}

uint64_t latency_percentile_ns(enum latency latency, double fraction)
{
    double wanted = fraction * (double)latency_count(latency);
    uint64_t seen = 0;
    for (unsigned bucket = 0; bucket < BUCKETS; bucket++) {
        seen += bucket_total(latency, bucket);
        if (seen > 0 && (double)seen >= wanted) {
            uint64_t step_ns = UINT64_C(1) << bucket / STEPS;
            return (STEPS + bucket % STEPS) * step_ns + step_ns / 2;
        }
    }
    return 0;
}
