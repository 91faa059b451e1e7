/* The report behind `aiosctl stats`. */
#include "base/counters.h"
#include "base/report.h"
#include "fuse/server.h"

#include <unistd.h>

static void put_latency(struct report *report, const char *key, enum latency latency)
{
    static const struct {
        const char *key;
        double fraction;
    } percentiles[] = {{"p50_us", 0.5}, {"p90_us", 0.9}, {"p99_us", 0.99}, {"p999_us", 0.999}};
    report_begin_group(report, key);
    report_value(report, "count", "%" PRIu64, latency_count(latency));
    for (size_t i = 0; i < ARRAY_LEN(percentiles); i++)
        report_value(report, percentiles[i].key, "%.1f",
                     (double)latency_percentile_ns(latency, percentiles[i].fraction) / NS_PER_US);
    report_end_group(report);
}

static void put_setup(struct report *report, const struct server *server)
{
    const struct options *options = server->options;
    report_string(report, "source", options->source);
    report_value(report, "pid", "%d", getpid());
    report_string(report, "backend", server->device->backend->name);
    report_string(report, "transport",
                  TRANSPORT_NAMES[server->uses_ring ? TRANSPORT_URING : TRANSPORT_DEV]);
    report_string(report, "poll", POLL_NAMES[options->sched.poll]);
    report_string(report, "commit_mode", COMMIT_MODE_NAMES[options->fs.commit_mode]);
    report_string(report, "data", DATA_MODE_NAMES[options->fs.data_mode]);
    report_string(report, "lane", LANE_NAMES[options->lane]);
    report_value(report, "workers", "%u", options->sched.workers);
    report_value(report, "cache_bytes", "%" PRIu64, options->fs.cache.bytes);
    report_value(report, "inodes", "%zu", fs_inodes_in_memory(server->fs));
    report_flag(report, "io_uring", server->sched->ring_error == 0);
    report_flag(report, "fixed_buffers", server->device->use_fixed_buffers);
    report_flag(report, "reproducible", options->fs.is_reproducible);
    report_flag(report, "read_only", fs_is_read_only(server->fs));
}

void stats_format(const struct server *server, bool as_json, char *text, size_t capacity)
{
    text[0] = text[capacity - 1] = '\0';
    FILE *out = fmemopen(text, capacity - 1, "w");
    if (!out)
        return;
    struct report report = report_begin(out, as_json);
    put_setup(&report, server);
    confinement_report(&server->confinement, &report);
    publisher_collect_counts(server->publisher);
    report_begin_group(&report, "counters");
    for (enum counter counter = 0; counter < COUNTER_KINDS; counter++)
        report_value(&report, counter_name(counter), "%" PRIu64, counter_total(counter));
    report_end_group(&report);
    report_begin_group(&report, "latency");
    put_latency(&report, "read", LATENCY_READ);
    put_latency(&report, "fsync", LATENCY_FSYNC);
    put_latency(&report, "read_submit", LATENCY_READ_SUBMIT);
    put_latency(&report, "fsync_submit", LATENCY_FSYNC_SUBMIT);
    report_end_group(&report);
    report_end(&report);
    fclose(out);
}
