/*
 * Replay of a dirty log, ours or the kernel's. One scan lists what the complete transactions hold;
 * then only the last record for each block counts, be it a copy or a revoke.
 */
#include "base/counters.h"
#include "base/log.h"
#include "journal/internal.h"

struct record {
    struct jbd2_tag tag;
    uint32_t transaction; /* counted from the log's start */
    uint32_t distance;    /* of the copy from the log's start; REVOKED for a revoke */
};

#define REVOKED UINT32_MAX

struct replay {
    struct journal *journal;
    const struct jbd2_super *super;
    struct record *records;
    size_t count;
    size_t capacity;
    size_t committed_count; /* the records of complete transactions */
    uint32_t transactions;
    uint32_t distance; /* of the next block to scan */
    uint64_t last_commit_seconds;
    uint32_t whole_sum;
    bool is_suspect;   /* the transaction being scanned has a bad checksum */
    bool is_past_torn; /* the previous one had a bad checksum, as only the log's last may */
    struct log_end end;
    struct log_window window;
};

static int refuse(const struct replay *replay, const char *problem)
{
    return log_failure(problem_errno(problem), "%s: the journal's log is damaged (%s); run e2fsck",
                       replay->journal->device->path, problem);
}

static void add_record(struct replay *replay, struct jbd2_tag tag, uint32_t distance)
{
    replay->records =
        grow_array(replay->records, &replay->capacity, replay->count + 1, sizeof(struct record));
    replay->records[replay->count++] = (struct record){tag, replay->transactions, distance};
}

static int scan_descriptor(struct replay *replay, uint8_t *block)
{
    /* Without checksums, nothing else would keep a copy from going to block 0. */
    replay->is_suspect |= jbd2_descriptor_hides_uuid(replay->super, block);
    uint32_t first_copy = replay->distance;
    size_t cursor = 0;
    struct jbd2_tag tag;
    while (jbd2_descriptor_next(replay->super, block, &cursor, &tag))
        add_record(replay, tag, replay->distance++);
    if (!(replay->super->compat & JBD2_COMPAT_CHECKSUM))
        return 0;

    for (uint32_t distance = first_copy - 1; distance < replay->distance; distance++) {
        int err = log_window_read(&replay->window, distance, &block);
        if (err)
            return err;
        replay->whole_sum = jbd2_whole_sum_add(replay->super, replay->whole_sum, block);
    }
    return 0;
}

static void scan_revokes(struct replay *replay, const uint8_t *block)
{
    int count = jbd2_revoke_count(replay->super, block);
    replay->is_suspect |= count < 0;
    for (int i = 0; i < count; i++)
        add_record(replay, (struct jbd2_tag){.pblk = jbd2_revoke_get(replay->super, block, i)},
                   REVOKED);
}

/* 1 if the scan goes on, 0 if the log ends before this transaction. */
static int scan_commit(struct replay *replay, const uint8_t *block)
{
    uint64_t seconds = jbd2_commit_seconds(block);
    bool is_stale = seconds < replay->last_commit_seconds;
    if (replay->is_past_torn)
        return is_stale ? 0 : refuse(replay, BAD_CHECKSUM);
    if (replay->is_suspect || !jbd2_commit_checksum_ok(replay->super, block, replay->whole_sum)) {
        if (is_stale)
            return 0;
        replay->is_past_torn = replay->super->incompat & JBD2_INCOMPAT_ASYNC_COMMIT;
        return replay->is_past_torn ? 1 : refuse(replay, BAD_CHECKSUM);
    }
    replay->last_commit_seconds = seconds;
    replay->committed_count = replay->count;
    replay->transactions++;
    replay->whole_sum = JBD2_EMPTY_SUM;
    /* Without block checksums, a descriptor with a damaged type gets this far. */
    if (jbd2_commit_is_well_formed(block))
        replay->end =
            (struct log_end){replay->distance, replay->super->sequence + replay->transactions,
                             jbd2_commit_time_ns(block)};
    return 1;
}

static int scan(struct replay *replay)
{
    while (replay->distance < log_capacity(replay->journal)) {
        uint8_t *block;
        int err = log_window_read(&replay->window, replay->distance++, &block);
        if (err)
            return err;
        uint32_t sequence = replay->super->sequence + replay->transactions + replay->is_past_torn;
        enum jbd2_block_type type = jbd2_block_type(block, sequence);
        if (type == JBD2_NOT_OURS)
            return 0;
        if (type == JBD2_COMMIT) {
            int goes_on = scan_commit(replay, block);
            if (goes_on <= 0)
                return goes_on;
            continue;
        }
        replay->is_suspect |= !jbd2_tail_checksum_ok(replay->super, block);
        if (type == JBD2_REVOKE)
            scan_revokes(replay, block);
        else if ((err = scan_descriptor(replay, block)))
            return err;
    }
    return 0;
}

static int compare_by_distance(const void *left, const void *right)
{
    return compare_u64(((const struct record *)left)->distance,
                       ((const struct record *)right)->distance);
}

/* Within a transaction a revoke sorts last, since it cancels that transaction's copies too. */
static int compare_by_block(const void *left, const void *right)
{
    const struct record *a = left;
    const struct record *b = right;
    if (a->tag.pblk != b->tag.pblk)
        return compare_u64(a->tag.pblk, b->tag.pblk);
    if (a->transaction != b->transaction)
        return compare_u64(a->transaction, b->transaction);
    return compare_by_distance(left, right);
}

static void keep_final_copies(struct replay *replay)
{
    struct record *records = replay->records;
    size_t count = replay->committed_count;
    replay->count = 0;
    if (count == 0)
        return;
    qsort(records, count, sizeof(*records), compare_by_block);
    for (size_t i = 0; i < count; i++) {
        bool is_last = i + 1 == count || records[i + 1].tag.pblk != records[i].tag.pblk;
        if (is_last && records[i].distance != REVOKED)
            records[replay->count++] = records[i];
    }
    qsort(records, replay->count, sizeof(*records), compare_by_distance);
}

static int verify_copies(struct replay *replay)
{
    for (size_t i = 0; i < replay->count; i++) {
        const struct record *record = &replay->records[i];
        if (record->tag.pblk >= replay->journal->volume_blocks)
            return refuse(replay, "it names a block outside the volume");
        uint8_t *copy;
        int err = log_window_read(&replay->window, record->distance, &copy);
        if (err)
            return err;
        uint32_t sequence = replay->super->sequence + record->transaction;
        if (record->tag.checksum != jbd2_tag_checksum(replay->super, sequence, copy))
            return refuse(replay, BAD_CHECKSUM);
    }
    return 0;
}

/* Writes home the copies from `*next` on that one window holds. */
static int apply_window(struct replay *replay, size_t *next)
{
    size_t block_bytes = replay->super->block_bytes;
    uint8_t *copy;
    int err = log_window_read(&replay->window, replay->records[*next].distance, &copy);
    if (err)
        return err;
    struct io_batch batch;
    io_batch_begin(&batch, replay->journal->device, IO_WRITE);
    for (; *next < replay->count; ++*next) {
        const struct record *record = &replay->records[*next];
        uint32_t slot = record->distance - replay->window.distance;
        if (slot >= replay->window.count)
            break;
        copy = replay->window.blocks + slot * block_bytes;
        if (record->tag.is_escaped)
            jbd2_unescape(copy);
        io_batch_add(&batch, record->tag.pblk * block_bytes, copy, block_bytes);
    }
    return io_batch_wait(&batch);
}

/* Call end_replay() whatever the result. */
static int begin_replay(struct journal *journal, struct replay *replay, struct fast_commits *fast)
{
    *replay = (struct replay){
        .journal = journal,
        .super = &journal->super,
        .whole_sum = JBD2_EMPTY_SUM,
        .end = {.sequence = journal->super.sequence, .time_ns = journal->mounted_ns},
        .window = log_window_open(journal),
    };
    int err = scan(replay);
    if (!err && log_goes_on_past(&replay->window, &replay->end))
        err = refuse(replay, "it breaks off, and whole commits follow");
    return err ? err
               : fast_commits_read(journal, journal->super.sequence + replay->transactions, fast);
}

static void end_replay(struct replay *replay)
{
    log_window_close(&replay->window);
    free(replay->records);
}

int journal_has_fast_commits(struct journal *journal, bool *found)
{
    *found = false;
    if (!journal_needs_replay(journal))
        return 0;
    struct replay replay;
    struct fast_commits fast = {0};
    int err = begin_replay(journal, &replay, &fast);
    *found = fast.block_count > 0;
    free(fast.blocks);
    end_replay(&replay);
    return err;
}

static int apply_all(struct replay *replay)
{
    struct device *device = replay->journal->device;
    keep_final_copies(replay);
    int err = verify_copies(replay);
    /* After a kill, the log that we have read may still be only in the drive's cache. */
    if (!err)
        err = device_flush(replay->journal->log_device);
    if (!err && replay->journal->log_device != device)
        err = device_flush(device);
    for (size_t next = 0; !err && next < replay->count;)
        err = apply_window(replay, &next);
    return err ? err : device_flush(device);
}

int journal_replay(struct journal *journal, struct fast_commits *fast)
{
    struct replay replay;
    int err = begin_replay(journal, &replay, fast);
    if (!err)
        err = apply_all(&replay);
    end_replay(&replay);
    if (err)
        return err;

    COUNT(replayed_transactions, replay.transactions);
    struct jbd2_super *super = &journal->super;
    bool stays_open = fast->block_count > 0;
    /* Without fast commits, skip one number: an unfinished transaction may have used it. */
    super->sequence += replay.transactions + !stays_open;
    super->start = stays_open ? super->first : 0;
    return log_write_tail(journal, super->start, super->sequence);
}
