/*
 * One read or write as a device takes it: how long it may be, and its entry on a ring. Nothing here
 * needs a worker, so the daemon's block layer and the fast lane's library both build on it.
 */
#pragma once

#include "base/util.h"

#include <liburing.h>

struct transfer_limits {
    uint32_t max_bytes;
    uint32_t max_segments; /* memory pages touched */
    uint32_t chunk_bytes;  /* no transfer crosses a multiple of it on the drive; 0 for none */
};

enum {
    SEGMENT_BYTES = 4096
};

/* In these two, `position` is on the whole drive. A piece lies in one segment and one chunk. */
size_t transfer_first_piece(const struct transfer_limits *limits, uint64_t position,
                            const void *memory, size_t bytes);
bool transfer_fits(const struct transfer_limits *limits, uint64_t position, uint64_t bytes,
                   uint32_t segments);

struct transfer {
    bool is_write;
    bool is_fua;
    uint64_t position; /* within what was opened */
    uint32_t bytes;
    const struct iovec *vectors; /* which must stay until it completes */
    unsigned vector_count;
    int fixed_buffer; /* the registered buffer that holds all of it, or -1 */
};

/* For a block device or an image. It completes with the number of bytes. */
void transfer_describe(const struct transfer *transfer, int fd, struct io_uring_sqe *sqe);

/* These two fill in a zeroed 128-byte entry for an NVMe namespace. It completes with 0. */
struct nvme_uring_cmd *transfer_begin_nvme(int fd, uint32_t nsid, struct io_uring_sqe *sqe);
void transfer_describe_nvme(const struct transfer *transfer, uint32_t lba_bytes,
                            struct io_uring_sqe *sqe);
