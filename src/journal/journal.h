/*
 * The jbd2 journal.
 *
 * Terms. A *handle* is one operation's changes. The *running* transaction collects handles; a
 * commit *closes* it, *freezes* a copy of each buffer, and writes the copies to the log. A
 * *checkpoint* writes the newest committed copies *home* and moves the log's *tail* past them.
 * File data is either *ordered*, written home before the commit, or *logged* like metadata. A
 * logged block is *live* until the tail has passed its last copy.
 *
 * Invariants.
 * 1. A metadata buffer changes only under a handle, and a transaction closes only with none open,
 *    so a frozen copy never holds half an operation.
 * 2. Only frozen copies reach the log or home, and home only after their commit is durable. On an
 *    image file data may go sooner, as ordered data would.
 * 3. A commit block is sent with FUA, and one commit is in progress at a time. Ordered data is
 *    durable by then. So are the log blocks, unless the commit block has the checksum of them all.
 * 4. A buffer is pinned from its first change until the tail has passed its last copy, so a read
 *    never finds an older home block. A live data block is read from its newest copy, and is
 *    written only by logging it again.
 * 5. A freed block that has a copy in the log is revoked. The allocator hears of the commit, and so
 *    reuses the block, only when no checkpoint can write that copy any more.
 * 6. Log space is reused only after the home writes were flushed and the new tail is durable.
 * 7. After a failure the journal is aborted for good: no commit block is sent again.
 * 8. Where Linux would use v3 checksums, the log has them while a recovery could find an orphan:
 *    Linux commits the clean-up with them, whatever the log's superblock still says.
 *
 * On an image the running transaction also has a *standing record* in the log (standing.c). A
 * commit then *adopts* that record by flushing it, or *relocates* the log (relocate.c). The flush,
 * or the move of the tail, takes the place of invariant 3's commit block.
 *
 * A checkpoint needs no handle and no buffer, so a commit can always get log space by running one.
 * A handle's holder never waits for a commit, a checkpoint or file data.
 *
 * On a volume without a journal there is no log: a commit writes its copies straight home. It is
 * durable when it ends, but a crash in the middle of it leaves work for e2fsck.
 */
#pragma once

#include "cache/buffer.h"
#include "format/extent_node.h"

struct journal;
struct overlay;
struct transaction;

/* 64 bits, so that they compare without wrapping; the log holds the low half. 0 is long ago. */
typedef uint64_t tid_t;

struct journal_layout {
    const struct extent
        *extents;        /* the journal file's blocks, without holes; or all of a log device */
    size_t extent_count; /* 0 for a volume without a journal */
    uint32_t block_bytes;
    uint64_t volume_blocks;
    uint64_t mounted_ns;     /* by the superblock; an older commit is of a former log */
    uint32_t super_position; /* 0, except on a log device */
};

struct journal_config {
    enum commit_mode mode;
    bool has_64bit;
    bool has_checksums;
    bool keeps_standing; /* see journal_stand(); only with COMMIT_AUTO */
    bool logs_all_data;
    bool erases_log;      /* at each rest, which then leaves no trace of what was logged */
    bool has_fast_commit; /* the volume's feature; we write none */
    /* Says if a recovery from here would have orphans to clean up. No handle is open. */
    bool (*has_orphans)(void *context);
    /* Checks a metadata block on its way out, and logs what is wrong. No handle is open. Optional.
     */
    bool (*verify)(void *context, const struct page *buffer);
    /* For journal_check_source(). Optional. */
    void (*check_source)(void *context);
    /* Called, in order, when all that `tid` has so far is durable. It must not suspend. */
    void (*on_commit)(void *context, tid_t tid);
    /* Called once, from anywhere, when the journal aborts. It must not suspend. */
    void (*on_abort)(void *context);
    void *context;
};

struct handle {
    struct journal *journal;
    struct transaction *transaction;
    tid_t tid;
    unsigned credits; /* buffers that it may still add to the transaction */
    bool has_changes;
    bool exposes_data;     /* by a file's map, size or links */
    uint64_t flush_ticket; /* for finished writes that must be durable before the commit is */
};

/* The blocks of Linux's whole fast commits, to free(). */
struct fast_commits {
    uint8_t *blocks;
    size_t block_count;
};

/* Life cycle. These log their failures. */
int journal_open(struct device *device, const struct journal_layout *layout,
                 struct journal **opened);
/* Replaces a journal that is not active by what the device holds, past any overlay. */
int journal_reopen_stored(struct journal **journal);
bool journal_needs_replay(const struct journal *journal);
/* True if a former mount left an error in the journal's superblock. */
bool journal_recorded_error(const struct journal *journal);
int journal_has_fast_commits(struct journal *journal, bool *found);
/*
 * Writes to the device, past the cache. Nothing is written unless the whole log is sound. Any fast
 * commits are only read, and stay in force behind a log with no transactions. Zero `*fast` first.
 */
int journal_replay(struct journal *journal, struct fast_commits *fast);
/*
 * Logs `changes` as one transaction in place of the fast commits, for the next replay. Failures are
 * not reported in a message.
 */
int journal_supersede_fast_commits(struct journal *journal, struct cache *cache,
                                   struct overlay *changes);
/* Starts an empty log. The volume must already be marked as needing recovery. */
int journal_activate(struct journal *journal, struct cache *cache,
                     const struct journal_config *config);
/*
 * Commits, checkpoints, marks the log empty and puts its features back as they were found. No
 * handle may change a block until journal_wake(), for which the volume must be marked as above.
 */
int journal_rest(struct journal *journal);
int journal_wake(struct journal *journal);
void journal_close(struct journal *journal);

/* Handles: one for each operation, never nested. Starting one may suspend, and may lead a commit.
 */
int journal_start(struct journal *journal, unsigned credits, struct handle *handle);
/*
 * What a handle may ask for on top of an ordinary operation's credits, without holding up others or
 * outgrowing the cache.
 */
unsigned journal_fair_credits(const struct journal *journal);
/*
 * Returns `result`. There is no rollback, so if the handle has changes and `result` says that
 * metadata could not be read, the operation is half done and the journal aborts.
 */
int journal_stop(struct handle *handle, int result);
/*
 * Gives the handle at least `credits`, if need be by moving it to the next transaction: call it
 * only where the metadata is consistent. The handle is still open afterwards, even on failure.
 */
int journal_renew(struct handle *handle, unsigned credits);
void journal_dirty(struct handle *handle, struct page *buffer);
/* journal_dirty() without a credit. The log's slack covers this only once or twice in a mount. */
void journal_dirty_unplanned(struct handle *handle, struct page *buffer);
/* For a metadata block that is being freed: drops its buffer, and revokes it if need be. */
void journal_forget(struct handle *handle, uint64_t pblk);

/*
 * Makes the handle's commit wait for a data write, until journal_data_done(), which any context may
 * call. Submit the write before starting another handle.
 */
struct transaction *journal_order_data(struct handle *handle);
void journal_data_done(struct journal *journal, struct transaction *transaction);

/* Puts a copy of a data block into the transaction, for one credit. */
void journal_log_data(struct handle *handle, uint64_t pblk, const uint8_t *data);
/* For data blocks that are being freed: revokes the live ones. */
void journal_forget_data(struct handle *handle, uint64_t pblk, uint32_t count);
/* Says if the first block is live, and shortens `count` to the blocks with the same answer. */
bool journal_data_is_live(struct journal *journal, uint64_t pblk, uint32_t *count);
/* False if the block is not live, and so is to be read from home. Does not suspend. Takes NULL. */
bool journal_read_data(struct journal *journal, uint64_t pblk, uint8_t *data);

/*
 * Under `keeps_standing`: returns once a recovery would find what all stopped handles have done,
 * though nothing may have been flushed. The data that they expose must be logged, if there is a
 * log.
 */
int journal_stand(struct journal *journal);
/* Returns once that transaction is durable: leads its commit, or joins one. */
int journal_commit(struct journal *journal, tid_t tid);
int journal_commit_all(struct journal *journal);
/* Writes home all that is committed. */
int journal_checkpoint(struct journal *journal);

/*
 * Before writes that no operation has just asked for: lets the owner abort the journal if another
 * program has taken the volume. It may suspend; hold no handle.
 */
void journal_check_source(struct journal *journal);
void journal_abort(struct journal *journal, const char *why);
bool journal_is_aborted(const struct journal *journal);
/* After an abort: records the error in the journal's superblock, which survives replay. */
int journal_record_error(struct journal *journal);
