/* The report behind `aiosctl stats`, as text or as JSON with the same names. */
#include "base/counters.h"
#include "fuse/server.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum {
    VALUE_COLUMN = 26
};

struct report {
    FILE *out;
    bool as_json;
    bool needs_comma;
    int depth;
};

static void put_key(struct report *report, const char *key, bool has_value)
{
    int indent = 2 * report->depth;
    if (report->as_json)
        fprintf(report->out, "%s\"%s\": ", report->needs_comma ? ", " : "", key);
    else
        fprintf(report->out, "%*s%-*s", indent, "", has_value ? VALUE_COLUMN - indent : 0, key);
    report->needs_comma = true;
}

static PRINTF_LIKE(3) void put_value(struct report *report, const char *key, const char *format,
                                     ...)
{
    put_key(report, key, true);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(report->out, format, arguments);
    va_end(arguments);
    fputs(report->as_json ? "" : "\n", report->out);
}

/* The length of the valid UTF-8 sequence at `text`, or 0. */
static size_t utf8_length(const unsigned char *text)
{
    size_t length = *text < 0x80 ? 1 : *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    for (size_t i = 1; i < length; i++)
        if ((text[i] & 0xc0) != 0x80)
            return 0;
    bool is_out_of_range = *text > 0xf4 || (*text == 0xe0 && text[1] < 0xa0) ||
                           (*text == 0xed && text[1] > 0x9f) || (*text == 0xf0 && text[1] < 0x90) ||
                           (*text == 0xf4 && text[1] > 0x8f);
    return is_out_of_range ? 0 : length;
}

static void put_string(struct report *report, const char *key, const char *value)
{
    put_key(report, key, true);
    fputs(report->as_json ? "\"" : "", report->out);
    for (const unsigned char *at = (const unsigned char *)value; *at;) {
        size_t length = utf8_length(at);
        if (length == 0 || *at < ' ' || *at == 0x7f || (report->as_json && strchr("\"\\", *at)))
            fprintf(report->out, "\\u%04x", *at++);
        else
            at += max_u64(fwrite(at, 1, length, report->out), length);
    }
    fputs(report->as_json ? "\"" : "\n", report->out);
}

static void begin_group(struct report *report, const char *key)
{
    put_key(report, key, false);
    fputs(report->as_json ? "{" : "\n", report->out);
    report->needs_comma = false;
    report->depth++;
}

static void end_group(struct report *report)
{
    fputs(report->as_json ? "}" : "", report->out);
    report->depth--;
}

static void put_latency(struct report *report, const char *key, enum latency latency)
{
    static const struct {
        const char *key;
        double fraction;
    } percentiles[] = {{"p50_us", 0.5}, {"p90_us", 0.9}, {"p99_us", 0.99}, {"p999_us", 0.999}};
    begin_group(report, key);
    put_value(report, "count", "%" PRIu64, latency_count(latency));
    for (size_t i = 0; i < ARRAY_LEN(percentiles); i++)
        put_value(report, percentiles[i].key, "%.1f",
                  (double)latency_percentile_ns(latency, percentiles[i].fraction) / NS_PER_US);
    end_group(report);
}

static void put_setup(struct report *report, const struct server *server)
{
    const struct options *options = server->options;
    put_string(report, "source", options->source);
    put_value(report, "pid", "%d", getpid());
    put_string(report, "backend", server->device->backend->name);
    put_string(report, "transport",
               TRANSPORT_WORDS[server->uses_ring ? TRANSPORT_URING : TRANSPORT_DEV]);
    put_string(report, "poll", POLL_WORDS[options->sched.poll]);
    put_string(report, "commit_mode", COMMIT_MODE_WORDS[options->fs.commit_mode]);
    put_string(report, "data", DATA_MODE_WORDS[options->fs.data_mode]);
    put_value(report, "workers", "%u", options->sched.workers);
    put_value(report, "fixed_buffers", "%s", server->device->use_fixed_buffers ? "true" : "false");
    put_value(report, "read_only", "%s", fs_is_read_only(server->fs) ? "true" : "false");
}

void stats_format(const struct server *server, bool as_json, char *text, size_t capacity)
{
    text[0] = text[capacity - 1] = '\0';
    struct report report = {.out = fmemopen(text, capacity - 1, "w"), .as_json = as_json};
    if (!report.out)
        return;
    fputs(as_json ? "{" : "", report.out);
    put_setup(&report, server);
    begin_group(&report, "counters");
    for (enum counter counter = 0; counter < COUNTER_KINDS; counter++)
        put_value(&report, counter_name(counter), "%" PRIu64, counter_total(counter));
    end_group(&report);
    begin_group(&report, "latency");
    put_latency(&report, "read", LATENCY_READ);
    put_latency(&report, "fsync", LATENCY_FSYNC);
    put_latency(&report, "read_submit", LATENCY_READ_SUBMIT);
    put_latency(&report, "fsync_submit", LATENCY_FSYNC_SUBMIT);
    end_group(&report);
    fputs(as_json ? "}\n" : "", report.out);
    fclose(report.out);
}
