/* What the parts of NVMe passthrough share. Once attached, nothing here suspends or takes a lock.
 */
#pragma once

#include "lbio_uring/lbio.h"

enum {
    /* The controller's smallest page is never below this. */
    NVME_PAGE_BYTES = 4096,
    NVME_RETRY_DELAYS = 3,
};

enum queue_setting {
    QUEUE_MAX_SECTORS_KB,
    QUEUE_MAX_SEGMENTS,
    QUEUE_CHUNK_SECTORS,
    QUEUE_DISCARD_MAX_BYTES,
    QUEUE_FUA,
    QUEUE_WRITE_CACHE,
    QUEUE_SETTINGS,
};

struct nvme_drive {
    uint32_t nsid;
    uint64_t retry_delays_ns[NVME_RETRY_DELAYS]; /* a status names one of them (CRD) */
    atomic_bool has_fua;
    _Atomic uint64_t limits_expire_ns;
    int setting_fds[QUEUE_SETTINGS];
    bool needs_admin; /* the kernel may refuse our commands without CAP_SYS_ADMIN */

    /* The block device, with O_DIRECT. The writer is -1 until a write needs it. */
    int block_reader_fd;
    atomic_int block_writer_fd;

    atomic_bool is_failing; /* since the last command that succeeded */
    atomic_bool takes_fixed_buffers;
    atomic_uint fixed_refusals;
};

/* backend_nvme.c: makes commands of requests. */
extern const struct backend nvme_backend;
/* Every request of this back end ends here. */
void nvme_finish(struct lbio *request, int error);
/* The request's own aligned page, zeroed. */
void *nvme_zeroed_page(struct lbio *request);

/* nvme_recovery.c: takes over a request whose command gave `result`, an errno or a status. */
void nvme_recover(struct lbio *request, int result);

/* nvme_limits.c: copies the block queue's settings to the device. */
void nvme_open_limits(struct device *device);
void nvme_close_limits(struct device *device);
/* Copies them again, if a second has passed. They change with the paths, and by the administrator.
 */
void nvme_follow_limits(struct device *device);

/*
 * source/nvme_attach.c: whether that release of Linux is known to report a command that it did not
 * send.
 */
bool kernel_reports_unsent_commands(const char *release);
