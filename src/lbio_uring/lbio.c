#include "lbio_uring/lbio.h"

#include "base/counters.h"
#include "base/log.h"
#include "lbio_uring/host_syncs.h"
#include "lbio_uring/overlay.h"

enum {
    SMALL_TRANSFER_BYTES = 65536,
    MAX_RETRIES = 4,
};

struct tag_waiter {
    struct fiber *fiber;
    struct lbio *granted;
    STAILQ_ENTRY(tag_waiter) link;
};

struct lbio_queue {
    struct lbio requests[LBIO_TAGS];
    uint16_t free_tags[LBIO_TAGS];
    unsigned free_count;
    STAILQ_HEAD(, tag_waiter) waiters;
};

struct lbio_queue *lbio_queues_create(unsigned workers)
{
    struct lbio_queue *queues = must_zalloc(workers * sizeof(*queues));
    for (struct lbio_queue *queue = queues; queue < queues + workers; queue++) {
        for (unsigned tag = 0; tag < LBIO_TAGS; tag++)
            queue->free_tags[queue->free_count++] = LBIO_TAGS - 1 - tag;
        STAILQ_INIT(&queue->waiters);
    }
    return queues;
}

static void unplug(struct device *device)
{
    if (device->backend->unplug)
        device->backend->unplug(device);
}

static struct lbio *take_tag(struct device *device)
{
    struct lbio_queue *queue = &device->volume_device->queues[worker_self()->index];
    if (queue->free_count > 0)
        return &queue->requests[queue->free_tags[--queue->free_count]];

    struct tag_waiter waiter = {.fiber = fiber_self()};
    STAILQ_INSERT_TAIL(&queue->waiters, &waiter, link);
    unplug(device);
    while (!waiter.granted)
        fiber_park("a free tag");
    return waiter.granted;
}

static void return_tag(struct lbio *request)
{
    struct lbio_queue *queue = &request->device->volume_device->queues[worker_self()->index];
    struct tag_waiter *waiter = STAILQ_FIRST(&queue->waiters);
    if (!waiter) {
        queue->free_tags[queue->free_count++] = request - queue->requests;
        return;
    }
    STAILQ_REMOVE_HEAD(&queue->waiters, link);
    waiter->granted = request;
    fiber_wake(waiter->fiber);
}

/* Counted before it is taken, so that device_drop_overlay() cannot miss this read. */
static void hold_overlay(struct lbio *read)
{
    struct device *device = read->device;
    device->overlaid_reads++;
    read->overlay = device->overlay;
    if (!read->overlay)
        device->overlaid_reads--;
}

static void wait_for_right_to_write(const struct device *device)
{
    while (device_claim_has_lapsed(device) && !device->has_other_writer)
        fiber_sleep(10 * NS_PER_MS);
}

static void begin_request(struct io_batch *batch, uint64_t offset)
{
    if (batch->op != IO_READ && !batch->is_heartbeat)
        wait_for_right_to_write(batch->device->volume_device);
    struct lbio *request = take_tag(batch->device);
    memset(request, 0, offsetof(struct lbio, vectors));
    request->device = batch->device;
    request->batch = batch;
    request->op = batch->op;
    request->offset = offset;
    if (request->op == IO_WRITE_FUA && !batch->device->has_volatile_cache)
        request->op = IO_WRITE;
    if (request->op == IO_READ && batch->device->overlay && !batch->skips_overlay)
        hold_overlay(request);
    batch->growing = request;
    batch->pending++;
}

static void count_request(const struct lbio *request)
{
    if (request->op == IO_READ) {
        COUNT(device_reads, 1);
        COUNT(device_read_bytes, request->bytes);
    } else if (request->op == IO_FLUSH || request->op == IO_FLUSH_RANGE) {
        COUNT(device_flushes, 1);
    } else if (request->op == IO_DISCARD) {
        COUNT(device_discarded_bytes, request->bytes);
    } else {
        COUNT(device_writes, 1);
        COUNT(device_fua_writes, request->op == IO_WRITE_FUA);
        COUNT(device_written_bytes, request->bytes);
    }
}

static void record_time_to_submit(struct fiber *fiber)
{
    if (fiber && fiber->request_began_ns) {
        latency_record(fiber->submit_latency, monotonic_ns() - fiber->request_began_ns);
        fiber->request_began_ns = 0;
    }
}

static void start_growing_request(struct io_batch *batch)
{
    struct lbio *request = batch->growing;
    struct device *device = batch->device;
    if (!request)
        return;
    batch->growing = NULL;
    worker_self()->device_requests++;

    /* Passthrough has no other guard against leaving a partition, or writing under `ro`. */
    if (request->offset > device->size_bytes ||
        request->bytes > device->size_bytes - request->offset) {
        lbio_complete(request, -ENXIO);
    } else if (request->op != IO_READ && device->volume_device->has_other_writer) {
        lbio_complete(request, -EROFS);
    } else if (request->op != IO_READ && !batch->is_heartbeat && device->read_only) {
        lbio_complete(request, device->overlay ? overlay_absorb(device->overlay, request) : -EROFS);
    } else {
        count_request(request);
        record_time_to_submit(fiber_self());
        host_sync_begin(request);
        device->backend->start(request);
    }
}

/* Appends a piece that lies within one memory page, if the request can take it. */
static bool try_append(struct lbio *request, const struct transfer_limits *limits, uint64_t offset,
                       const uint8_t *piece, size_t bytes)
{
    struct iovec *next = &request->vectors[request->vector_count];
    bool adjoins =
        request->vector_count && (uint8_t *)next[-1].iov_base + next[-1].iov_len == piece;
    bool is_new_segment = !adjoins || (uintptr_t)piece % SEGMENT_BYTES == 0;
    if (offset != request->offset + request->bytes ||
        !transfer_fits(limits, device_drive_position(request->device, request->offset),
                       request->bytes + bytes, request->segments + is_new_segment) ||
        (!adjoins && request->vector_count == LBIO_MAX_VECTORS))
        return false;

    if (adjoins) {
        next[-1].iov_len += bytes;
    } else {
        *next = (struct iovec){.iov_base = (void *)piece, .iov_len = bytes};
        request->vector_count++;
    }
    request->segments += is_new_segment;
    request->bytes += bytes;
    return true;
}

void io_batch_begin(struct io_batch *batch, struct device *device, enum io_op op)
{
    if (device->backend->before_batch)
        device->backend->before_batch(device);
    *batch = (struct io_batch){.device = device, .op = op};
}

void io_batch_add(struct io_batch *batch, uint64_t offset, const void *buffer, size_t bytes)
{
    DEBUG_ASSERT((offset | bytes | (uintptr_t)buffer) % batch->device->lba_bytes == 0);
    struct transfer_limits limits = device_limits(batch->device);
    for (const uint8_t *at = buffer; bytes > 0;) {
        size_t piece =
            transfer_first_piece(&limits, device_drive_position(batch->device, offset), at, bytes);
        while (!batch->growing || !try_append(batch->growing, &limits, offset, at, piece)) {
            start_growing_request(batch);
            begin_request(batch, offset);
        }
        at += piece;
        offset += piece;
        bytes -= piece;
    }
}

void io_batch_submit(struct io_batch *batch)
{
    if (!batch->growing)
        return;
    bool can_wait = (batch->op == IO_READ || batch->op == IO_WRITE) && batch->pending == 1 &&
                    batch->growing->bytes <= SMALL_TRANSFER_BYTES;
    start_growing_request(batch);
    /*
     * The worker's loop submits the batch with those of the ready fibers, which saves system calls
     * and wakes the drive once.
     */
    if (!can_wait || !batch->device->backend->uses_ring || !worker_has_ready_fibers())
        unplug(batch->device);
}

int io_batch_wait(struct io_batch *batch)
{
    io_batch_submit(batch);
    batch->waiter = fiber_self();
    while (batch->pending > 0)
        fiber_park("the device");
    batch->waiter = NULL;
    return batch->error;
}

void io_batch_detach(struct io_batch *batch, void (*on_done)(struct io_batch *batch))
{
    io_batch_submit(batch);
    batch->on_done = on_done;
    if (batch->pending == 0)
        on_done(batch);
}

int lbio_flush(struct device *device)
{
    struct io_batch batch;
    io_batch_begin(&batch, device, IO_FLUSH);
    begin_request(&batch, 0);
    return io_batch_wait(&batch);
}

int lbio_flush_ranges(struct device *device, const struct byte_range *ranges, size_t count)
{
    struct io_batch batch;
    io_batch_begin(&batch, device, IO_FLUSH_RANGE);
    for (size_t i = 0; i < count; i++) {
        start_growing_request(&batch);
        begin_request(&batch, ranges[i].offset);
        batch.growing->bytes = ranges[i].bytes;
    }
    return io_batch_wait(&batch);
}

int lbio_discard(struct device *device, uint64_t offset, uint32_t bytes)
{
    struct io_batch batch;
    io_batch_begin(&batch, device, IO_DISCARD);
    begin_request(&batch, offset);
    batch.growing->bytes = bytes;
    return io_batch_wait(&batch);
}

static void log_request_failure(const struct lbio *request, int error)
{
    static const char *const verbs[] = {"read", "write", "write", "flush", "discard", "flush"};
    COUNT(device_errors, 1);
    if (log_allowed())
        log_line("%s: cannot %s %" PRIu32 " bytes at offset %" PRIu64 ": %s", request->device->path,
                 verbs[request->op], request->bytes, request->offset, strerror(-error));
}

static void end_request(struct lbio *request, int error)
{
    struct io_batch *batch = request->batch;
    if (error)
        batch->error = -EIO;
    else if (request->overlay)
        overlay_patch(request->overlay, request);
    if (request->overlay)
        request->device->overlaid_reads--;
    worker_self()->device_requests--;
    return_tag(request);
    if (--batch->pending > 0)
        return;
    if (batch->on_done)
        batch->on_done(batch);
    else if (batch->waiter)
        fiber_wake(batch->waiter);
}

static void end_after_other_syncs(void *request)
{
    end_request(request, host_sync_await_others(request));
}

void lbio_complete(struct lbio *request, int error)
{
    if (error == -EOPNOTSUPP && request->op == IO_DISCARD)
        request->device->can_discard = false;
    if (error)
        log_request_failure(request, error);
    if (request->is_host_sync)
        error = host_sync_end(request, error);
    if (request->is_host_sync && error == -EINPROGRESS)
        fiber_spawn(worker_self(), "a sync of the image", end_after_other_syncs, request);
    else
        end_request(request, error);
}

bool lbio_retry(struct lbio *request)
{
    if (request->retries++ >= MAX_RETRIES)
        return false;
    COUNT(device_retries, 1);
    request->device->backend->start(request);
    return true;
}

struct transfer lbio_transfer(const struct lbio *request, enum io_op op, uint64_t position)
{
    return (struct transfer){
        .is_write = op != IO_READ,
        .is_fua = op == IO_WRITE_FUA,
        .position = position,
        .bytes = request->bytes,
        .vectors = request->vectors,
        .vector_count = request->vector_count,
        .fixed_buffer = lbio_fixed_buffer(request),
    };
}

struct io_uring_sqe *lbio_prepare_entry(struct lbio *request, void (*done)(struct ring_op *, int))
{
    struct worker *worker = worker_self();
    /* The block layer cannot poll for a FLUSH or a discard, and may turn FUA into a FLUSH. */
    bool needs_interrupt = worker->sched->config.poll == POLL_IOPOLL && request->op != IO_READ &&
                           request->op != IO_WRITE;
    bool is_polled = worker->polled_ring && !needs_interrupt;
    COUNT(device_polled_commands, is_polled);
    request->ring_op.done = done;
    request->ring = is_polled ? worker->polled_ring : &worker->ring;
    return ring_prepare(request->ring, &request->ring_op);
}

void lbio_unplug_ring(struct device *device UNUSED)
{
    struct worker *worker = worker_self();
    ring_submit(&worker->ring);
    if (worker->polled_ring)
        ring_submit(worker->polled_ring);
}
