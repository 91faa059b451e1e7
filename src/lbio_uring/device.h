/*
 * A volume's storage, whatever drives it. Offsets and lengths are in bytes, in multiples of
 * `lba_bytes`, and buffers are aligned to match. Calls come from fibers, and may suspend.
 */
#pragma once

#include "sched/lock.h"
#include "sched/worker.h"

struct device;
struct lbio;

enum backend_kind {
    BACKEND_AUTO,
    BACKEND_NVME,
    BACKEND_URING,
    BACKEND_SYNC,
};

struct backend {
    const char *name;
    /* Queues a request, to end in lbio_complete() on the same worker. Must not suspend. */
    void (*start)(struct lbio *request);
    /* Sends this worker's queued requests on their way. Optional. */
    void (*unplug)(struct device *device);
    /* Optional. */
    void (*close)(struct device *device);
    bool uses_ring;
};

enum {
    MAX_CLAIMS = 4
};

struct device {
    const struct backend *backend;
    struct sched *sched;
    char *path;
    uint64_t size_bytes;
    uint32_t lba_bytes;
    uint32_t max_request_bytes;
    uint32_t max_segments;
    bool has_volatile_cache;
    bool read_only;
    atomic_bool can_discard;
    bool is_image;
    uint64_t start_bytes; /* of the volume, within what was opened */
    unsigned partition;   /* that those two came from, or 0 */

    /* For those who only look. */
    bool only_looks;
    bool is_in_use;
    const char *why_no_passthrough; /* on an NVMe drive */

    int fd;
    int claim_fds[MAX_CLAIMS]; /* see claim.h */
    unsigned claim_count;
    uint32_t nvme_nsid;
    uint64_t nvme_first_lba;

    struct lbio_queue *queues; /* one for each worker */
    struct overlay *overlay;   /* see overlay.h */
    uint8_t *fixed_base;
    size_t fixed_bytes;
    atomic_bool use_fixed_buffers;

    pthread_mutex_t flush_mutex;
    struct waitq flush_ended;
    _Atomic uint64_t flushes_started;
    uint64_t flushes_done;
    int flush_error;
};

struct device_options {
    enum backend_kind backend;
    bool read_only;
    bool may_fall_back_to_read_only; /* if the source cannot be written */
    bool direct_io;                  /* on an image too */
    bool only_looks;                 /* a source that is in use is then no failure */
    bool has_offset;
    uint64_t offset_bytes;
    unsigned partition; /* 0 to look for the only ext volume */
};

/* Opens and claims an image, a block device or an NVMe namespace. Logs why it cannot. */
int device_open(struct sched *sched, const char *path, const struct device_options *options,
                struct device **opened);
/* A device without a back end, for device_open() and for tests to fill in. */
struct device *device_create(struct sched *sched, const char *path);
void device_close(struct device *device);

/* Pins memory for I/O on every ring. Where that is refused, I/O works without it. */
void device_register_memory(struct device *device, void *base, size_t bytes);
void device_unregister_memory(struct device *device);

int device_read(struct device *device, uint64_t offset, void *buffer, size_t bytes);
/* Durable on return, but says nothing about any other write. */
int device_write_fua(struct device *device, uint64_t offset, const void *buffer, size_t bytes);

/* The range's contents are undefined afterwards. */
int device_discard(struct device *device, uint64_t offset, uint64_t bytes);

/*
 * A FLUSH covers only writes that completed before it was sent. A ticket taken after a write's
 * completion names the first such FLUSH, so that callers share one or find it already done.
 * After one failure every flush fails: the drive may have dropped its cache.
 */
uint64_t device_flush_ticket(struct device *device);
/* True if that FLUSH is done, or the drive needs none. Does not suspend. */
bool device_is_flushed(struct device *device, uint64_t ticket);
int device_flush_through(struct device *device, uint64_t ticket);
int device_flush(struct device *device);
