/* What the files of the journal share. journal.h has the terms and the invariants. */
#pragma once

#include "format/jbd2.h"
#include "journal/journal.h"
#include "lbio_uring/lbio.h"
#include "sched/service.h"

/* A block as a transaction has it. It pins both pages, and the copy never changes. */
struct frozen {
    RB_ENTRY(frozen) node;
    uint64_t pblk;
    struct page *buffer; /* NULL for file data */
    struct page *copy;
    bool is_new;  /* nothing on the disk leads to its block yet */
    bool is_home; /* and durable there, for whoever has the checkpoint's turn */

    /* For file data. */
    tid_t tid;
    bool is_newest; /* and so among the live data */
    bool is_standing;
    bool has_older_copy; /* in an earlier transaction, which may have yet to go home */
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

RB_PROTOTYPE(frozen_tree, frozen, node, compare_frozen)

struct transaction {
    tid_t tid;
    bool is_closing;
    unsigned handles;
    unsigned credits;      /* still held by open handles */
    unsigned data_writes;  /* ordered, and in flight */
    uint64_t flush_ticket; /* covers the ordered writes that have ended */
    bool exposes_data;     /* in what is not yet standing */
    TAILQ_HEAD(frozen_list, frozen) data;
    size_t data_count;
    struct page **buffers;
    size_t buffer_count;
    size_t buffer_capacity;
    uint64_t *revokes;
    size_t revoke_count;
    size_t revoke_capacity;

    /* Its standing record, which starts at the log's head. */
    size_t standing_buffers;  /* the first so many `buffers` are up to date in the record */
    uint32_t standing_blocks; /* before its commit block */
    uint32_t standing_sum;
    /* Data blocks logged since the checkpointer was last kicked to send data ahead. */
    size_t data_since_kick;
};

enum {
    LIVE_SHARDS = 64
};

struct live_shard {
    CACHE_ALIGNED pthread_mutex_t mutex;
    RB_HEAD(live_tree, frozen) copies;
    _Atomic size_t count;
};

struct journal {
    struct device *device;
    struct device *log_device; /* the same, unless the journal is external */
    uint32_t super_position;
    struct cache *cache;
    struct journal_config config;
    struct extent *extents;
    size_t extent_count;
    uint64_t volume_blocks;
    uint64_t mounted_ns;
    struct jbd2_super super; /* as it was opened or activated; the tail moves only on disk */
    struct jbd2_super opened_super;
    uint8_t *super_block;
    uint8_t *opened_super_block; /* under `erases_log` */
    size_t max_transaction_blocks;
    atomic_bool is_aborted;
    struct service checkpointer;
    uint64_t last_commit_seconds; /* the committer's own, as is the next */
    uint32_t written_end;         /* from here on the log holds zeros, under `erases_log` */

    pthread_mutex_t mutex;
    struct transaction *running;
    struct waitq running_changed;
    struct waitq data_written;

    bool is_committing; /* also the right to write to the log */
    bool is_resting;
    bool has_committed_orphans;
    tid_t committed_tid;
    uint32_t head;        /* where the next commit goes */
    uint32_t used_blocks; /* from the durable tail to `head` */
    struct waitq commit_ended;

    struct frozen_set committed; /* the newest copies that no checkpoint has taken yet */
    struct frozen_set going_home;
    bool is_checkpointing; /* also the right to write the journal's superblock */
    struct waitq checkpoint_ended;

    /* Handles that have stopped with changes, and how many of those a recovery would find. */
    _Atomic uint64_t changes_stopped;
    _Atomic uint64_t changes_standing;
    struct live_shard live[LIVE_SHARDS];
};

/* A closed transaction on its way to the log. */
struct commit {
    struct journal *journal;
    struct transaction *transaction;
    struct frozen **frozen;
    size_t frozen_count;
    uint32_t position; /* where its next block goes */
    uint32_t log_blocks;
    bool has_orphans;
    bool is_segment; /* of a standing record */
    bool is_adopted; /* its standing record is its record */
};

struct log_half {
    uint32_t first;
    uint32_t end;
};

static inline bool has_log(const struct journal *journal)
{
    return journal->extent_count > 0;
}

static inline bool log_has_whole_sum(const struct journal *journal)
{
    return journal->super.compat & JBD2_COMPAT_CHECKSUM;
}

/* With no handle open. */
static inline bool has_orphans(const struct journal *journal)
{
    return has_log(journal) && journal->config.has_orphans(journal->config.context);
}

/* log.c */
uint32_t log_capacity(const struct journal *journal);
/* True if so many blocks would wrap a log that must not. With the mutex held. */
bool log_must_rewind(const struct journal *journal, size_t blocks);
uint32_t log_advance(const struct journal *journal, uint32_t position, uint32_t blocks);
/* A log with standing records lies within one half. Past the second comes the first. */
struct log_half log_half_at(const struct journal *journal, uint32_t position);
uint64_t log_offset(const struct journal *journal, uint32_t position);
tid_t log_fresh_tid(const struct journal *journal);
/* With the mutex held: the features for a log that starts afresh. */
void log_choose_features(struct journal *journal, bool has_orphans);
/* True if the log's features are not those that log_choose_features() would give it. */
bool log_needs_other_features(const struct journal *journal, bool has_orphans);
/* `start` is 0 for an empty log. */
int log_write_tail(struct journal *journal, uint32_t start, tid_t tid);
int log_mark_empty(struct journal *journal);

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

/* live.c. These need the mutex. */
/* Returns the copy that was the newest until now, or NULL. */
struct frozen *live_replace(struct journal *journal, struct frozen *frozen);
void live_remove(struct journal *journal, struct frozen *frozen);
struct frozen *live_find_any(struct journal *journal, uint64_t pblk, uint32_t count);

/* commit.c: false, with the journal aborted, if the metadata block must not be written. */
bool buffer_is_sound(struct journal *journal, const struct page *buffer);

/* record.c */
size_t record_blocks(const struct commit *commit);
/* Returns once the commit is durable, or has failed and has no write in flight. */
int record_write(struct commit *commit);
/* Just writes the record, without revokes. */
int record_write_whole(struct commit *commit, enum io_op op);
/*
 * The same for a segment of a standing record. It leaves `position` at the commit block, and moves
 * `*whole_sum` on. A kill at any moment leaves the record as it was, or as it is to be.
 */
int record_extend(struct commit *segment, uint32_t *whole_sum, bool replaces_commit_block);

/* standing.c. The first three need the mutex. */
bool standing_is_behind(const struct transaction *transaction);
/* These two also need the right to commit, and no handle open. False if it takes a real commit. */
bool standing_update(struct journal *journal);
bool standing_can_be_adopted(struct journal *journal);
int standing_adopt(struct commit *commit);

/* relocate.c */
int relocate(struct commit *commit);
void relocate_ahead(struct journal *journal);

/* window.c. A distance counts blocks from the log's start. */
struct log_window {
    struct journal *journal;
    uint8_t *blocks;
    uint32_t distance; /* of the first */
    uint32_t count;
};

struct log_window log_window_open(struct journal *journal);
void log_window_close(struct log_window *window);
/* The block is good until the next call. */
int log_window_read(struct log_window *window, uint32_t distance, uint8_t **block);

/* past_end.c */
struct log_end {
    uint32_t distance; /* of the block after the last commit that replay is sure of */
    uint32_t sequence; /* of the transaction that would start there */
    uint64_t time_ns;  /* of that commit; without one, of the mount */
};

/* True if whole commits of this log lie further on. */
bool log_goes_on_past(struct log_window *window, const struct log_end *end);

/* fast_commit.c: reads the fast commits that continue the transaction `sequence`. */
int fast_commits_read(struct journal *journal, uint32_t sequence, struct fast_commits *found);

/* unlogged.c: a commit without a log; and, with no flush at its end, a standing record's segment.
 */
int unlogged_write(struct commit *commit);
int unlogged_write_in_order(struct commit *commit);

/* checkpoint.c. These need the mutex. */
void checkpoint_adopt(struct journal *journal, struct frozen *frozen);
/* Cancels the block's pending checkpoint, and waits out one in flight. */
void checkpoint_cancel(struct journal *journal, uint64_t pblk);
bool checkpoint_is_due(const struct journal *journal);
void checkpoint_wait_for_turn(struct journal *journal);
/* Takes the turn, and makes all that is committed `going_home`. */
void checkpoint_begin(struct journal *journal);
void checkpoint_end(struct journal *journal, uint32_t released_blocks, int result);

/* These do not need the mutex. */
int checkpoint_write_home(struct journal *journal);
/* A checkpoint that also starts the log afresh, at its first block. For the leader of a commit. */
int checkpoint_and_rewind(struct journal *journal, bool has_orphans);
void checkpointer_main(void *argument);
void checkpoint_discard(struct journal *journal);
