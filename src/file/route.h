/* Which way dirty pages go to the device. A block that is live in the log always goes there. */
#pragma once

#include "file/flusher.h"

enum route {
    ROUTE_HOME,
    ROUTE_HOME_FUA, /* durable without a FLUSH */
    ROUTE_LOG,
};

enum writeback_reason {
    WRITEBACK_DATA, /* times may stay behind */
    WRITEBACK_ALL,
    WRITEBACK_FOR_FDATASYNC,
    WRITEBACK_FOR_FSYNC,
};

/* True if more of it is dirty than a small fsync would write. */
bool file_has_backlog(struct inode *inode);
/*
 * For a sync that must commit `tid`. One with nothing to do does not count: the kernel sends such a
 * one after every synchronous write, however large.
 */
bool sync_is_small(struct inode *inode, tid_t tid);
/* With the inode's lock and its writeback lock held. */
enum route route_choose(const struct flusher *flusher, struct inode *inode,
                        enum writeback_reason reason);
