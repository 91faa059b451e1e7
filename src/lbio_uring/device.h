/*
 * A volume's storage, whatever drives it. Offsets and lengths are in bytes, in multiples of
 * `lba_bytes`, and buffers are aligned to match. Calls come from fibers, and may suspend.
 */
#pragma once

#include "lbio_uring/transfer.h"
#include "sched/lock.h"
#include "sched/worker.h"

struct device;
struct lbio;
struct nvme_drive;

struct backend {
    const char *name;
    /* May change the device's limits. Must not suspend. Optional. */
    void (*before_batch)(struct device *device);
    /* Queues a request, to end in lbio_complete() on the same worker. Must not suspend. */
    void (*start)(struct lbio *request);
    /* Sends this worker's queued requests on their way. Optional. */
    void (*unplug)(struct device *device);
    /* Releases what the back end keeps beside `fd`. Optional. */
    void (*close)(struct device *device);
    bool uses_ring;
};

/* Opening the source anew, long after the start. Each returns a descriptor or a negative errno. */
struct opener {
    int (*reopen)(int fd, int flags);
    /* Counts the loop devices on that image from 0, and gives -ENOENT past the last. May suspend.
     */
    int (*open_loop)(int image_fd, unsigned index, int flags);
};

/* Past any volume's end. Descriptors that write hold a lock from here on; see source/claim.h. */
#define FIRST_LOCKED_BYTE (INT64_C(1) << 62)

/* Short, since some back ends hold up their worker meanwhile. */
#define MAX_DISCARD_BYTES (64 * MIB)

enum {
    MAX_CLAIMS = 4
};

/* See host_syncs.h. */
struct host_syncs {
    pthread_mutex_t mutex;
    struct waitq one_ended;
    LIST_HEAD(, lbio) in_flight;
    uint64_t clock; /* ticks when one begins or ends */
    uint64_t last_failure_at;
};

struct device {
    const struct backend *backend;
    const struct opener *opener;
    struct sched *sched;
    char *path;
    char *block_path; /* of the block device that is claimed; NULL for an image */
    uint64_t size_bytes;
    uint32_t lba_bytes;
    uint32_t physical_sector_bytes; /* to write less, the drive or the host must first read */
    /* Under passthrough these five follow the kernel's settings. */
    _Atomic uint32_t max_request_bytes;
    _Atomic uint32_t max_segments;
    _Atomic uint32_t max_discard_bytes;
    _Atomic uint32_t
        chunk_bytes; /* no transfer crosses a multiple of it on the drive; 0 for none */
    atomic_bool has_volatile_cache;
    bool read_only;
    atomic_bool has_other_writer; /* so only reads are sent any more */
    /* If not 0: from then on, by boot_clock_ns(), writes wait until it is raised. */
    _Atomic uint64_t may_write_until_ns;
    atomic_bool can_discard;
    bool is_image;
    bool is_direct;         /* an image that goes past the host's cache */
    uint64_t start_bytes;   /* of the volume, within what was opened */
    unsigned partition;     /* that the volume is in, or 0 */
    uint64_t superblock_at; /* within the volume, as sb= gives it; or 0 */

    struct device *log_device; /* that holds the volume's journal, if that is another; or NULL */
    /* Itself, or the one whose journal it holds. That has the tags, and the right to write. */
    struct device *volume_device;

    /* For a device that is only probed. */
    bool only_looks;
    bool is_in_use;
    const char *why_no_passthrough; /* on an NVMe drive */
    bool lacks_passthrough_rights;

    int fd;
    int claim_fds[MAX_CLAIMS]; /* see source/claim.h */
    unsigned claim_count;
    uint64_t claimed_bytes;  /* of an image, from `start_bytes` on */
    struct nvme_drive *nvme; /* NULL without passthrough */
    uint64_t nvme_first_lba;

    struct lbio_queue *queues;       /* one for each worker */
    struct overlay *_Atomic overlay; /* see overlay.h */
    uint8_t *fixed_base;
    size_t fixed_bytes;
    size_t fixed_slab_bytes;
    atomic_bool use_fixed_buffers;
    atomic_uint overlaid_reads; /* in flight, and still in need of the overlay */

    pthread_mutex_t flush_mutex;
    struct waitq flush_ended;
    _Atomic uint64_t flushes_started;
    _Atomic uint64_t flushes_done; /* grows after `flush_error` is set */
    bool is_flushing;              /* one at a time, of any range */
    atomic_int flush_error;
    struct host_syncs host_syncs;
};

/* A device without a back end, for source_open() and for tests to fill in. */
struct device *device_create(struct sched *sched, const char *path);
void device_close(struct device *device);
/* Once the source holds what the overlay does. Waits for the reads that still need it. */
void device_drop_overlay(struct device *device);

/* Lets every ring pin that memory, as it comes into use. Where that is refused, I/O works without
 * it. */
void device_register_memory(struct device *device, void *base, size_t bytes);
void device_unregister_memory(struct device *device);

int device_read(struct device *device, uint64_t offset, void *buffer, size_t bytes);
/* Past any overlay. */
int device_read_stored(struct device *device, uint64_t offset, void *buffer, size_t bytes);
/* Durable on return, but says nothing about any other write. */
int device_write_fua(struct device *device, uint64_t offset, const void *buffer, size_t bytes);

/* The range's contents are undefined afterwards. */
int device_discard(struct device *device, uint64_t offset, uint64_t bytes);

/* Like a write of zeros. An image gets a hole, where its host can make one. */
int device_zero(struct device *device, uint64_t offset, uint64_t bytes);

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

struct byte_range {
    uint64_t offset;
    uint32_t bytes;
};

/* For an image: makes durable at least the completed writes in those ranges. No ticket counts it.
 */
int device_flush_ranges(struct device *device, const struct byte_range *ranges, size_t count);

/* Where an offset in the volume lies on the whole NVMe namespace. */
static inline uint64_t device_drive_position(const struct device *device, uint64_t offset)
{
    return device->nvme_first_lba * device->lba_bytes + device->start_bytes + offset;
}

static inline struct transfer_limits device_limits(const struct device *device)
{
    return (struct transfer_limits){device->max_request_bytes, device->max_segments,
                                    device->chunk_bytes};
}

static inline bool device_can_use_buffer(const struct device *device, const void *buffer)
{
    return (uintptr_t)buffer % device->lba_bytes == 0;
}

static inline bool device_claim_has_lapsed(const struct device *device)
{
    uint64_t until_ns = device->may_write_until_ns;
    return until_ns && (boot_clock_ns() >= until_ns || device->has_other_writer);
}

static inline bool device_is_cached_image(const struct device *device)
{
    return device->is_image && !device->is_direct;
}
