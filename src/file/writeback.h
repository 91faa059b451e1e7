/*
 * Writeback: gives dirty pages their blocks and submits or logs them, without waiting for the
 * device. A failure is recorded in the inode, for fsync to report.
 */
#pragma once

#include "file/route.h"

/* A pass over the pages that were dirty at its start. */
struct writeback {
    struct flusher *flusher;
    struct inode *inode;
    uint64_t next;
    uint64_t end;
    enum writeback_reason reason;
};

struct writeback writeback_of(struct flusher *flusher, struct inode *inode, uint32_t first,
                              uint32_t end, enum writeback_reason reason);
/* Does a bounded part under the inode's lock, which it takes. True if there is more. */
bool writeback_step(struct writeback *writeback);

void writeback_range(struct flusher *flusher, struct inode *inode, uint32_t first, uint32_t end,
                     enum writeback_reason reason);
/* The same for a caller who holds the inode's lock. -EIO if pages have already been lost. */
int writeback_range_locked(struct flusher *flusher, struct inode *inode, uint32_t first,
                           uint32_t end);
/* With the inode's lock held. */
bool writeback_is_needed(struct inode *inode);

/* device_flush_through(); a failure aborts the journal. */
int writeback_flush(struct volume *volume, uint64_t ticket);
