/* What the files of the journal share. journal.h has the terms and the invariants. */
#pragma once

#include "format/jbd2.h"
#include "journal/journal.h"
#include "lbio_uring/lbio.h"
#include "sched/chore.h"

/* A buffer as it was when a transaction closed. It pins both pages. */
struct frozen {
    RB_ENTRY(frozen) node;
    uint64_t pblk;
    struct page *buffer;
    struct page *copy;
    bool is_escaped;
};

struct frozen_set {
    RB_HEAD(frozen_tree, frozen) tree;
    size_t count;
};

struct transaction {
    tid_t tid;
    bool is_closing;
    unsigned handles;
    unsigned credits;     /* still held by open handles */
    unsigned data_writes; /* ordered, and in flight */
    struct page **buffers;
    size_t buffer_count;
    size_t buffer_capacity;
    uint64_t *revokes;
    size_t revoke_count;
    size_t revoke_capacity;
};

struct journal {
    struct device *device;
    struct cache *cache;
    struct journal_config config;
    struct extent *extents;
    size_t extent_count;
    uint64_t volume_blocks;
    struct jbd2_super super; /* as it was opened or activated; the tail moves only on disk */
    uint8_t *super_block;
    size_t max_transaction_blocks;
    atomic_bool is_aborted;
    struct chore checkpointer;
    uint64_t last_commit_seconds; /* the committer's own */

    pthread_mutex_t mutex;
    struct transaction *running;
    struct waitq running_changed;
    struct waitq data_written;

    bool is_committing;
    tid_t committed_tid;
    uint32_t head;        /* where the next commit goes */
    uint32_t used_blocks; /* from the durable tail to `head` */
    struct waitq commit_ended;

    struct frozen_set committed; /* the newest copies that no checkpoint has taken yet */
    struct frozen_set going_home;
    bool is_checkpointing; /* also the right to write the journal's superblock */
    struct waitq checkpoint_ended;
};

/* log.c */
uint32_t log_capacity(const struct journal *journal);
uint32_t log_advance(const struct journal *journal, uint32_t position, uint32_t blocks);
uint64_t log_offset(const struct journal *journal, uint32_t position);
/* `start` is 0 for an empty log. */
int log_write_tail(struct journal *journal, uint32_t start, tid_t tid);

/* handle.c */
struct transaction *transaction_create(tid_t tid);
void transaction_destroy(struct journal *journal, struct transaction *transaction);

/* checkpoint.c. The first three need the mutex. */
void checkpoint_adopt(struct journal *journal, struct frozen *frozen);
/* Cancels the block's pending checkpoint, and waits out one in flight. */
void checkpoint_cancel(struct journal *journal, uint64_t pblk);
bool checkpoint_is_due(const struct journal *journal);
void checkpointer_main(void *argument);
void checkpoint_discard(struct journal *journal);
