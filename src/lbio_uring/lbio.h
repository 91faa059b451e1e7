/*
 * The lightweight block layer. A request is one preallocated object in its worker's array, and its
 * index is its tag. There is no scheduler, no allocation and no lock.
 *
 * A batch gathers transfers into as few requests as the device's limits allow, and completes once.
 * It belongs to one worker. Between io_batch_add() and the submit its fiber must not suspend for
 * anything else, since it holds a tag that others may be waiting for.
 */
#pragma once

#include "lbio_uring/device.h"

#include <sys/uio.h>

enum {
    LBIO_TAGS = RING_DEVICE_SLOTS,
    LBIO_MAX_VECTORS = 128,
};

enum io_op {
    IO_READ,
    IO_WRITE,
    IO_WRITE_FUA,
    IO_FLUSH,
    IO_DISCARD,
    IO_FLUSH_RANGE, /* only on an image */
};

struct io_batch {
    struct device *device;
    enum io_op op;
    bool skips_overlay;
    bool is_heartbeat;    /* which passes `may_write_until_ns`, and a replay's `read_only` */
    struct lbio *growing; /* not yet started */
    unsigned pending;
    int error;
    struct fiber *waiter;
    void (*on_done)(struct io_batch *batch);
};

/* What passthrough keeps for a request. */
struct nvme_request {
    enum io_op sent_op; /* differs from the request's where a FLUSH stands in for FUA */
    bool is_fixed;      /* sent from a registered buffer */
    bool avoids_fixed;
    int failure; /* of the last command that failed: a negative errno, or an NVMe status */
    unsigned path_retries;
    void *page;
    struct __kernel_timespec delay;
};

struct lbio {
    struct ring_op ring_op;
    struct ring *ring; /* of its latest entry */
    struct device *device;
    struct io_batch *batch;
    struct overlay *overlay; /* that was in force when this read began */
    enum io_op op;
    uint64_t offset;
    uint32_t bytes;
    uint32_t segments; /* memory pages touched, which is what a drive limits */
    unsigned retries;
    bool is_host_sync;
    struct {
        LIST_ENTRY(lbio) link;
        uint64_t began_at;
        uint64_t ended_at;
    } sync; /* see host_syncs.h */
    struct nvme_request nvme;
    unsigned vector_count;
    struct iovec vectors[LBIO_MAX_VECTORS];
};

void io_batch_begin(struct io_batch *batch, struct device *device, enum io_op op);
/* Suspends while the worker has no free tag. The buffer stays in use until the batch is done. */
void io_batch_add(struct io_batch *batch, uint64_t offset, const void *buffer, size_t bytes);
/* Sends everything added so far, in one system call: a small one after the fibers that are ready.
 */
void io_batch_submit(struct io_batch *batch);
/* Submits, waits for every request, and returns the first error. */
int io_batch_wait(struct io_batch *batch);
/* Submits. `on_done` runs on this worker, perhaps at once, and must not suspend. */
void io_batch_detach(struct io_batch *batch, void (*on_done)(struct io_batch *batch));

/* For device.c and the back ends. */
struct lbio_queue *lbio_queues_create(unsigned workers);
int lbio_flush(struct device *device);
int lbio_flush_ranges(struct device *device, const struct byte_range *ranges, size_t count);
int lbio_discard(struct device *device, uint64_t offset, uint32_t bytes);
void lbio_complete(struct lbio *request, int error);
/* Starts the request again, unless it has had its share of tries. */
bool lbio_retry(struct lbio *request);
/* After lbio_prepare_entry(): the registered buffer that holds all of the request, or -1. */
int lbio_fixed_buffer(const struct lbio *request);
/* After lbio_prepare_entry(): the read or write, as `op`, at that position of its descriptor. */
struct transfer lbio_transfer(const struct lbio *request, enum io_op op, uint64_t position);
/* A submission entry on the ring that the poll mode asks for. */
struct io_uring_sqe *lbio_prepare_entry(struct lbio *request, void (*done)(struct ring_op *, int));
void lbio_unplug_ring(struct device *device);
