/* The writes and flushes that a medium was sent, from whoever sent them, on one clock. */
#pragma once

#include "support/test_device.h"

#define IMAGE_BYTES (10 * MIB)
#define SECTOR_BYTES 512

enum request_kind {
    REQUEST_WRITE,
    REQUEST_DURABLE_WRITE, /* durable once it is done */
    REQUEST_FLUSH,         /* of the writes within its range that were done before it was sent */
};

struct request {
    enum request_kind kind;
    uint32_t offset;
    uint32_t bytes;
    const uint8_t *data; /* borrowed */
    uint64_t sent_at;
    uint64_t done_at;
    bool is_for_log_device;
};

struct trace {
    const uint8_t *before;    /* the medium at moment 0; borrowed */
    uint32_t atomic_bytes;    /* a cut tears writes at multiples of this */
    uint64_t clock;           /* the last moment */
    struct request *requests; /* in the order of sending */
    size_t count;
    size_t capacity;
};

void trace_add(struct trace *trace, struct request request);
/* Adds all that the drive was sent, as having come after the trace's last moment. */
void trace_add_drive(struct trace *trace, const struct test_device *drive);
void trace_free(struct trace *trace);

/* Some moment from the first write after `after` on. */
uint64_t trace_pick_moment(const struct trace *trace, uint64_t after, unsigned *random_state);
