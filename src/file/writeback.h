/*
 * Writeback: gives dirty pages their blocks and submits or logs them, without waiting for the
 * device. A failure is recorded in the inode, for fsync to report.
 */
#pragma once

#include "file/in_flight.h"

/* Above this, an fsync that logged its data would spend more on writing it twice than it saves. */
#define SMALL_SYNC_BYTES (64 * KIB)

enum writeback_reason {
    WRITEBACK_DATA, /* times may stay behind */
    WRITEBACK_ALL,
    WRITEBACK_FOR_FDATASYNC,
    WRITEBACK_FOR_FSYNC,
};

/* Writes back the pages that are dirty at the call. It takes the inode's lock, a step at a time. */
void writeback_range(struct inode *inode, uint32_t first, uint32_t end,
                     enum writeback_reason reason);
/* The same for a caller who holds the inode's lock. -EIO if pages have already been lost. */
int writeback_range_locked(struct inode *inode, uint32_t first, uint32_t end);
/* These too need the inode's lock. Call the first before raising the stored size. */
int writeback_stored_tail_locked(struct inode *inode);
bool writeback_is_needed(struct inode *inode);
/* With the inode locked exclusively: forgets pages, dirty or not, once their writes have ended. */
void writeback_cancel(struct inode *inode, uint32_t first, uint32_t end);
