/* Process-wide counters and latency histograms, as `aiosctl stats` shows them. */
#pragma once

#include "base/util.h"

/* These names are JSON keys that scripts rely on: add, never rename. */
#define COUNTER_NAMES(X)                                                                           \
    X(fuse_requests)                                                                               \
    X(fuse_ring_requests)                                                                          \
    X(fuse_pruned_inodes)                                                                          \
    X(device_reads)                                                                                \
    X(device_writes)                                                                               \
    X(device_flushes)                                                                              \
    X(device_fua_writes)                                                                           \
    X(device_read_bytes)                                                                           \
    X(device_written_bytes)                                                                        \
    X(device_discarded_bytes)                                                                      \
    X(device_polled_commands)                                                                      \
    X(device_passthrough_commands)                                                                 \
    X(device_fixed_buffer_commands)                                                                \
    X(device_resent_commands)                                                                      \
    X(device_errors)                                                                               \
    X(device_retries)                                                                              \
    X(preload_files)                                                                               \
    X(preload_extents)                                                                             \
    X(map_hits)                                                                                    \
    X(map_misses)                                                                                  \
    X(pool_hits)                                                                                   \
    X(pool_misses)                                                                                 \
    X(pool_refills)                                                                                \
    X(cache_hits)                                                                                  \
    X(cache_misses)                                                                                \
    X(cache_evictions)                                                                             \
    X(readahead_bytes)                                                                             \
    X(lane_reads)                                                                                  \
    X(lane_read_bytes)                                                                             \
    X(lane_declined)                                                                               \
    X(lane_joins)                                                                                  \
    X(lazy_inserts)                                                                                \
    X(lazy_abandoned)                                                                              \
    X(commits)                                                                                     \
    X(commits_one_write)                                                                           \
    X(commits_overlapped)                                                                          \
    X(commits_relocated)                                                                           \
    X(standing_blocks)                                                                             \
    X(commit_joins)                                                                                \
    X(log_blocks)                                                                                  \
    X(log_data_blocks)                                                                             \
    X(checkpoints)                                                                                 \
    X(replayed_fast_commits)                                                                       \
    X(replayed_transactions)                                                                       \
    X(orphans_cleaned)

#define COUNTER_ENUMERATOR(name) COUNTER_##name,
enum counter {
    COUNTER_NAMES(COUNTER_ENUMERATOR) COUNTER_KINDS
};

#define COUNT(name, amount) counter_add(COUNTER_##name, (amount))

void counter_add(enum counter counter, uint64_t amount);
uint64_t counter_total(enum counter counter);
const char *counter_name(enum counter counter);

enum latency {
    LATENCY_READ,
    LATENCY_FSYNC,
    /* From the request to its first device command. */
    LATENCY_READ_SUBMIT,
    LATENCY_FSYNC_SUBMIT,
    LATENCY_KINDS
};

void latency_record(enum latency latency, uint64_t elapsed_ns);
uint64_t latency_count(enum latency latency);
/* Within 7% of the true value; 0 without samples. */
uint64_t latency_percentile_ns(enum latency latency, double fraction);
