/*
 * Readahead for one open file. The kernel keeps only 128 KiB ahead of a FUSE reader, which leaves
 * a drive idle between requests, so a long sequential read is fetched further ahead into our cache.
 */
#pragma once

#include "inode/inode.h"

/* Zeroed, it is ready. */
struct readahead {
    /* Only hints, so concurrent readers update them without a lock. */
    _Atomic uint64_t run_start; /* of the sequential reads so far */
    _Atomic uint64_t run_end;
    _Atomic uint64_t fetched_end;

    pthread_mutex_t mutex;
    unsigned fetches; /* in progress */
    struct waitq fetch_ended;
};

/* Notes a read that is about to happen, and may start fetches on other fibers. Never suspends. */
void readahead_advance(struct readahead *readahead, struct inode *inode, uint64_t offset,
                       size_t bytes);
/* Waits for the fetches. Hold no lock. */
void readahead_stop(struct readahead *readahead);
