/*
 * The flusher: which inodes have something to write, the writes in flight, and the limits on both.
 * A queued inode has a reference, so its dirty pages keep it in memory.
 */
#pragma once

#include "file/pace.h"
#include "inode/inode.h"
#include "lbio_uring/lbio.h"
#include "sched/chore.h"

/* One run of pages on its way to the device. */
struct write_job {
    struct io_batch batch;
    struct flusher *flusher;
    struct inode *inode;
    struct transaction *ordered_with;
    bool is_exposed; /* that transaction makes the blocks readable */
    uint64_t sequence;
    TAILQ_ENTRY(write_job) link;
    size_t count;
    struct page *pages[];
};

struct data_policy {
    bool logs_all_data;
    bool syncs_in_one_write;
};

struct flusher {
    struct volume *volume;
    struct data_policy policy;
    struct chore chore;
    atomic_bool is_working;
    size_t background_pages; /* dirty pages that start background writeback */
    /* Pages dirty or in flight that make writers wait: those to files with a backlog, and all. */
    size_t throttle_bulk_pages;
    size_t throttle_all_pages;
    struct pace pace;

    pthread_mutex_t mutex;
    uint64_t next_sequence;
    TAILQ_HEAD(, inode) inodes;
    TAILQ_HEAD(, write_job) jobs;
    uint64_t flush_ticket;    /* covers every job that has ended */
    uint64_t unflushed_bytes; /* of those that need that very ticket */
    struct waitq progress;

    atomic_bool has_lost_data;
    uint32_t *unreadable;
    size_t unreadable_count;
    size_t unreadable_capacity;
};

void flusher_start(struct flusher *flusher, struct volume *volume, struct data_policy policy);
/* Discards whatever could not be written. */
void flusher_stop(struct flusher *flusher);

/* With the inode locked exclusively, after dirtying its pages or times. */
void flusher_queue(struct flusher *flusher, struct inode *inode);
/* Before a write to the inode: waits while too much is dirty. Hold no lock. */
void flusher_throttle(struct flusher *flusher, struct inode *inode);
/*
 * After a bulk write. Beside small fsyncs the writer sends its own backlog before the flusher would
 * wake, so that the two take one CPU between them, not two. Hold no lock.
 */
void flusher_write_behind(struct flusher *flusher, struct inode *inode);
/* Makes durable everything that was written or changed before the call. Hold no lock. */
int flusher_sync_all(struct flusher *flusher);

/* With the inode locked exclusively: forgets pages, dirty or not, once their writes have ended. */
void flusher_drop_pages(struct flusher *flusher, struct inode *inode, uint32_t first, uint32_t end);
/* The same for all of an inode that nobody can reach any more. The caller has a reference. */
void flusher_discard(struct flusher *flusher, struct inode *inode);

/* True if the file's map may name blocks that were never written, and hold another's bytes. */
bool flusher_is_unreadable(struct flusher *flusher, const struct inode *inode);

/* For writeback.c. */
/* Between steps: keeps the device's queue short, so that no fsync stands behind a long backlog. */
void flusher_wait_for_turn(struct flusher *flusher);
void flusher_note_loss(struct flusher *flusher, struct inode *inode);
/* After dirty pages became clean without a job. */
void flusher_note_progress(struct flusher *flusher);
void flusher_job_begins(struct flusher *flusher, struct write_job *job);
void flusher_job_ends(struct flusher *flusher, struct write_job *job);
void flusher_release(struct flusher *flusher, struct inode *inode, struct reservation reserved);
