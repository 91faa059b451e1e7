/* What the files of the journal share. journal.h has the terms and the invariants. */
#pragma once

#include "format/jbd2.h"
#include "journal/journal.h"
#include "lbio_uring/lbio.h"
#include "sched/chore.h"

/* A block as a transaction has it. It pins both pages. */
struct frozen {
    RB_ENTRY(frozen) node;
    uint64_t pblk;
    struct page *buffer; /* NULL for file data */
    struct page *copy;
    bool is_new;     /* nothing on the disk leads to its block yet */
    bool is_escaped; /* from the transaction's close to the end of its commit */

    /* For file data. */
    tid_t tid;
    bool is_newest; /* and so among the live data */
    RB_ENTRY(frozen) live_node;
    TAILQ_ENTRY(frozen) running_link;
};

static inline int compare_frozen(const struct frozen *a, const struct frozen *b)
{
    return compare_u64(a->pblk, b->pblk);
}

struct frozen_set {
    RB_HEAD(frozen_tree, frozen) tree;
    size_t count;
};

struct transaction {
    tid_t tid;
    bool is_closing;
    unsigned handles;
    unsigned credits;      /* still held by open handles */
    unsigned data_writes;  /* ordered, and in flight */
    uint64_t flush_ticket; /* covers the ordered writes that have ended */
    TAILQ_HEAD(, frozen) data;
    size_t data_count;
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
    struct jbd2_super opened_super;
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

    RB_HEAD(live_tree, frozen) live_data; /* the newest copy of each live data block */
    _Atomic size_t live_count;

    struct frozen_set committed; /* the newest copies that no checkpoint has taken yet */
    struct frozen_set going_home;
    bool is_checkpointing; /* also the right to write the journal's superblock */
    struct waitq checkpoint_ended;
};

/* A closed transaction on its way to the log. */
struct commit {
    struct journal *journal;
    struct transaction *transaction;
    struct frozen **frozen;
    size_t frozen_count;
    uint32_t position; /* where its next block goes */
};

static inline bool has_log(const struct journal *journal)
{
    return journal->extent_count > 0;
}

/* log.c */
uint32_t log_capacity(const struct journal *journal);
/* True if so many blocks would wrap a log that must not. With the mutex held. */
bool log_must_rewind(const struct journal *journal, size_t blocks);
uint32_t log_advance(const struct journal *journal, uint32_t position, uint32_t blocks);
uint64_t log_offset(const struct journal *journal, uint32_t position);
tid_t log_fresh_tid(const struct journal *journal);
/* `start` is 0 for an empty log. */
int log_write_tail(struct journal *journal, uint32_t start, tid_t tid);

/* handle.c */
struct transaction *transaction_create(tid_t tid);
void transaction_destroy(struct journal *journal, struct transaction *transaction);
/* These two need the mutex. */
void handle_spend_credit(struct handle *handle);
void transaction_revoke(struct transaction *transaction, uint64_t pblk);

/* data.c */
void transaction_wait_for_data(struct journal *journal, struct transaction *transaction);
/* With the mutex held. */
void frozen_destroy(struct journal *journal, struct frozen *frozen);

/* record.c */
size_t record_blocks(const struct commit *commit);
/* Returns once the commit is durable, or has failed and has no write in flight. */
int record_write(struct commit *commit);

/* fast_commit.c: those that continue the transaction `sequence`. */
int fast_commits_read(struct journal *journal, uint32_t sequence, struct fast_commits *found);

/* unlogged.c: the same, without a log. */
int unlogged_write(struct commit *commit);

/* checkpoint.c. The first three need the mutex. */
void checkpoint_adopt(struct journal *journal, struct frozen *frozen);
/* Cancels the block's pending checkpoint, and waits out one in flight. */
void checkpoint_cancel(struct journal *journal, uint64_t pblk);
/* A checkpoint that also moves the head to the first block. Only for the leader of a commit. */
int checkpoint_and_rewind(struct journal *journal);
bool checkpoint_is_due(const struct journal *journal);
void checkpointer_main(void *argument);
void checkpoint_discard(struct journal *journal);
