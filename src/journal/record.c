/* A transaction's record in the log, and the ways of writing it. */
#include "base/counters.h"
#include "journal/internal.h"

/* A longer record takes several commands, and to some drives each FUA is a whole flush. */
#define ONE_WRITE_BYTES MIB

struct record {
    struct commit *commit;
    struct journal *journal;
    struct page **own_blocks; /* revoke, descriptor and commit blocks, and escaped copies */
    size_t own_count;
    size_t own_capacity;
    const uint8_t *first_descriptor;
    uint32_t whole_sum;
    struct io_batch batch;
    bool holds_link_back; /* the first block, which links it, is not sent with the rest */
};

/* A torn list of tags could send a replay round the log, and back into a long standing record. */
static unsigned tags_per_descriptor(const struct commit *commit)
{
    struct jbd2_super super = commit->journal->super;
    if (commit->is_segment)
        super.block_bytes = commit->journal->log_device->lba_bytes;
    return jbd2_tags_per_descriptor(&super);
}

static size_t control_blocks(const struct commit *commit)
{
    const struct jbd2_super *super = &commit->journal->super;
    size_t revokes = commit->journal->config.keeps_standing ? 0 : commit->transaction->revoke_count;
    return div_round_up(revokes, jbd2_revokes_per_block(super)) +
           div_round_up(commit->frozen_count, tags_per_descriptor(commit)) + 1;
}

size_t record_blocks(const struct commit *commit)
{
    return control_blocks(commit) + commit->frozen_count;
}

static struct record begin_record(struct commit *commit, uint32_t whole_sum)
{
    return (struct record){.commit = commit, .journal = commit->journal, .whole_sum = whole_sum};
}

static int end_record(struct record *record, int result)
{
    pages_put(record->journal->cache, record->own_blocks, record->own_count);
    free(record->own_blocks);
    return result;
}

static uint8_t *new_block(struct record *record)
{
    struct page *page = page_alloc(record->journal->cache);
    record->own_blocks =
        grow_array(record->own_blocks, &record->own_capacity, record->own_count + 1, sizeof(page));
    record->own_blocks[record->own_count++] = page;
    return page->data;
}

static void put_at_position(struct record *record, const uint8_t *block)
{
    struct journal *journal = record->journal;
    if (!record->holds_link_back)
        io_batch_add(&record->batch, log_offset(journal, record->commit->position), block,
                     journal->super.block_bytes);
    record->holds_link_back = false;
    journal->written_end = max_u64(journal->written_end, record->commit->position + 1);
}

static void append(struct record *record, const uint8_t *block)
{
    put_at_position(record, block);
    record->commit->position = log_advance(record->journal, record->commit->position, 1);
}

static void append_and_sum(struct record *record, const uint8_t *block)
{
    record->whole_sum = jbd2_whole_sum_add(&record->journal->super, record->whole_sum, block);
    append(record, block);
}

static void append_revokes(struct record *record)
{
    const struct jbd2_super *super = &record->journal->super;
    const struct transaction *transaction = record->commit->transaction;
    unsigned per_block = jbd2_revokes_per_block(super);
    for (size_t done = 0; done < transaction->revoke_count; done += per_block) {
        uint8_t *block = new_block(record);
        jbd2_revoke_encode(super, transaction->tid, transaction->revokes + done,
                           min_u64(per_block, transaction->revoke_count - done), block);
        append(record, block);
    }
}

/* Readers and checkpoints go on using the block itself, so one that needs escaping is copied. */
static const uint8_t *as_logged(struct record *record, const uint8_t *block)
{
    if (!jbd2_needs_escape(block))
        return block;
    uint8_t *escaped = memcpy(new_block(record), block, record->journal->super.block_bytes);
    jbd2_escape(escaped);
    return escaped;
}

static void append_copies(struct record *record)
{
    const struct jbd2_super *super = &record->journal->super;
    const struct commit *commit = record->commit;
    tid_t tid = commit->transaction->tid;
    unsigned per_descriptor = min_u64(tags_per_descriptor(commit), commit->frozen_count);
    struct jbd2_tag *tags = must_alloc(per_descriptor * sizeof(*tags));
    const uint8_t **blocks = must_alloc(per_descriptor * sizeof(*blocks));
    for (size_t done = 0; done < commit->frozen_count; done += per_descriptor) {
        struct frozen **frozen = commit->frozen + done;
        unsigned count = min_u64(per_descriptor, commit->frozen_count - done);
        for (unsigned i = 0; i < count; i++) {
            blocks[i] = as_logged(record, frozen[i]->copy->data);
            tags[i] = (struct jbd2_tag){frozen[i]->pblk, jbd2_tag_checksum(super, tid, blocks[i]),
                                        blocks[i] != frozen[i]->copy->data};
        }
        uint8_t *descriptor = new_block(record);
        jbd2_descriptor_encode(super, tid, tags, count, descriptor);
        if (done == 0)
            record->first_descriptor = descriptor;
        append_and_sum(record, descriptor);
        for (unsigned i = 0; i < count; i++)
            append_and_sum(record, blocks[i]);
    }
    free(blocks);
    free(tags);
}

/*
 * The commit block is zeros after its first sector, but a v3 checksum covers them all. With those
 * zeros already on the disk, a power cut leaves it old or new, and never looking damaged.
 */
static void blank_commit_place(struct record *record)
{
    const struct jbd2_super *super = &record->journal->super;
    if (jbd2_has_block_checksums(super) &&
        super->block_bytes > record->journal->log_device->lba_bytes)
        put_at_position(record, memset(new_block(record), 0, super->block_bytes));
}

static uint8_t *build_commit_block(struct record *record)
{
    struct journal *journal = record->journal;
    /* Replay takes a time that goes backwards as the sign of a stale block. */
    struct timespec now = wall_clock();
    now.tv_sec = journal->last_commit_seconds = max_u64(now.tv_sec, journal->last_commit_seconds);
    uint8_t *block = new_block(record);
    jbd2_commit_encode(&journal->super, record->commit->transaction->tid, now, record->whole_sum,
                       block);
    return block;
}

static bool ordered_data_is_durable(const struct commit *commit)
{
    struct journal *journal = commit->journal;
    pthread_mutex_lock(&journal->mutex);
    bool has_ended = commit->transaction->data_writes == 0;
    uint64_t ticket = commit->transaction->flush_ticket;
    pthread_mutex_unlock(&journal->mutex);
    return has_ended && device_is_flushed(journal->device, ticket);
}

static bool one_write_is_safe(const struct commit *commit)
{
    const struct journal *journal = commit->journal;
    /* The checksum leaves out revokes. And to Linux and e2fsck, "torn at 0" means "not torn". */
    bool replay_sees_tears =
        commit->transaction->revoke_count == 0 && (uint32_t)commit->transaction->tid != 0;
    return journal->config.mode == COMMIT_AUTO && log_has_whole_sum(journal) && replay_sees_tears &&
           ordered_data_is_durable(commit) && !journal->is_aborted;
}

int record_write_whole(struct commit *commit, enum io_op op)
{
    struct record record = begin_record(commit, JBD2_EMPTY_SUM);
    io_batch_begin(&record.batch, record.journal->log_device, op);
    append_copies(&record);
    append(&record, build_commit_block(&record));
    io_batch_submit(&record.batch);
    page_pool_refill(record.journal->cache);
    return end_record(&record, io_batch_wait(&record.batch));
}

/* A commit block and a segment's descriptor differ only in their first sector. */
int record_extend(struct commit *segment, uint32_t *whole_sum, bool replaces_commit_block)
{
    struct device *device = segment->journal->log_device;
    uint64_t link_offset = log_offset(segment->journal, segment->position);
    struct record record = begin_record(segment, *whole_sum);
    record.holds_link_back = replaces_commit_block;
    io_batch_begin(&record.batch, device, IO_WRITE);
    append_copies(&record);
    put_at_position(&record, build_commit_block(&record));
    *whole_sum = record.whole_sum;
    int err = io_batch_wait(&record.batch);
    if (!err && replaces_commit_block) {
        io_batch_add(&record.batch, link_offset, record.first_descriptor, device->lba_bytes);
        err = io_batch_wait(&record.batch);
    }
    return end_record(&record, err);
}

static int write_in_steps(struct record *record)
{
    struct journal *journal = record->journal;
    struct transaction *transaction = record->commit->transaction;
    if (journal->config.mode == COMMIT_SERIAL)
        transaction_wait_for_data(journal, transaction);

    io_batch_begin(&record->batch, journal->log_device, IO_WRITE);
    append_revokes(record);
    append_copies(record);
    blank_commit_place(record);
    io_batch_submit(&record->batch);
    const uint8_t *commit_block = build_commit_block(record);
    page_pool_refill(journal->cache);

    /* Invariant 3. A failed data write has aborted the journal by the time it counts as done. */
    int err = io_batch_wait(&record->batch);
    transaction_wait_for_data(journal, transaction);
    if (!err && !journal->is_aborted)
        err = device_flush(journal->log_device);
    if (!err && !journal->is_aborted && journal->log_device != journal->device)
        err = device_flush_through(journal->device, transaction->flush_ticket);
    if (err || journal->is_aborted)
        return -EIO;

    io_batch_begin(&record->batch, journal->log_device, IO_WRITE_FUA);
    append(record, commit_block);
    err = io_batch_wait(&record->batch);
    COUNT(commits_overlapped, !err && journal->config.mode != COMMIT_SERIAL);
    return err;
}

int record_write(struct commit *commit)
{
    commit->log_blocks = record_blocks(commit);
    bool is_short =
        (uint64_t)commit->log_blocks * commit->journal->super.block_bytes <= ONE_WRITE_BYTES;
    if (is_short && one_write_is_safe(commit)) {
        int err = record_write_whole(commit, IO_WRITE_FUA);
        COUNT(commits_one_write, !err);
        return err;
    }
    struct record record = begin_record(commit, JBD2_EMPTY_SUM);
    return end_record(&record, write_in_steps(&record));
}
