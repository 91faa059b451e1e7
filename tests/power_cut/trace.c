#include "trace.h"

void trace_add(struct trace *trace, struct request request)
{
    trace->requests =
        grow_array(trace->requests, &trace->capacity, trace->count + 1, sizeof(request));
    trace->requests[trace->count++] = request;
    trace->clock = max_u64(trace->clock, request.done_at);
}

static enum request_kind kind_of(const struct command *command)
{
    if (!is_write(command))
        return REQUEST_FLUSH;
    bool skips_cache = command->op == IO_WRITE_FUA || !command->drive->device->has_volatile_cache;
    return skips_cache ? REQUEST_DURABLE_WRITE : REQUEST_WRITE;
}

/* Each of two devices flushes only its own cache, so this lists the writes that are in it. */
static void add_own_flush(struct trace *trace, struct request flush, uint64_t flushed_at)
{
    for (size_t i = 0, count = trace->count; i < count; i++) {
        struct request write = trace->requests[i];
        struct request part = flush;
        part.offset = max_u64(write.offset, flush.offset);
        uint64_t end = min_u64(write.offset + write.bytes, flush.offset + flush.bytes);
        part.bytes = end - part.offset;
        if (write.kind != REQUEST_FLUSH && write.is_for_log_device == flush.is_for_log_device &&
            write.done_at > flushed_at && write.done_at < flush.sent_at && part.offset < end)
            trace_add(trace, part);
    }
}

void trace_add_drive(struct trace *trace, const struct test_device *drive)
{
    uint64_t start = trace->clock;
    uint64_t flushed_at[2] = {0};
    for (size_t i = 0; i < drive->count; i++) {
        const struct command *command = drive->trace[i];
        if (is_read(command))
            continue;
        ASSERT(command->op != IO_DISCARD);
        struct request request = {
            .kind = kind_of(command),
            .offset = is_flush(command) ? 0 : command->offset,
            .bytes = is_flush(command) ? IMAGE_BYTES : command->bytes,
            .data = command->data,
            .sent_at = start + command->sent_at,
            .done_at = start + command->done_at,
            .is_for_log_device = command->is_for_log_device,
        };
        if (request.kind == REQUEST_FLUSH && drive->device->log_device)
            add_own_flush(trace, request, flushed_at[request.is_for_log_device]);
        else
            trace_add(trace, request);
        if (is_flush(command))
            flushed_at[request.is_for_log_device] = request.sent_at;
    }
    trace->clock = start + drive->clock;
}

void trace_free(struct trace *trace)
{
    free(trace->requests);
}

/* The moment before a random flush or durable write ends, or 0 if there is none. */
static uint64_t pick_barrier(const struct trace *trace, size_t first, unsigned *random_state)
{
    uint64_t moment = 0;
    for (size_t i = first, seen = 0; i < trace->count; i++)
        if (trace->requests[i].kind != REQUEST_WRITE && rand_r(random_state) % ++seen == 0)
            moment = trace->requests[i].done_at - 1;
    return moment;
}

uint64_t trace_pick_moment(const struct trace *trace, uint64_t after, unsigned *random_state)
{
    size_t first = 0;
    while (first < trace->count &&
           (trace->requests[first].sent_at <= after || !trace->requests[first].data))
        first++;
    if (first == trace->count)
        return trace->clock;
    /* Most is at stake just before a barrier, and a short step between two gets its share. */
    uint64_t moment = rand_r(random_state) % 3 == 0 ? pick_barrier(trace, first, random_state) : 0;
    uint64_t from = trace->requests[first].sent_at;
    return moment ? moment : from + rand_r(random_state) % (trace->clock + 1 - from);
}
