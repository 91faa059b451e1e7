/* The commit. It runs on the fiber that asked for it, which saves a hand-off between threads. */
#include "base/counters.h"
#include "journal/internal.h"

struct commit {
    struct journal *journal;
    struct transaction *transaction;
    struct frozen **frozen;
    size_t frozen_count;
    struct page **control_blocks; /* revoke, descriptor and commit blocks */
    size_t control_count;
    uint32_t log_blocks;
    uint32_t position;
    struct io_batch batch;
};

static void freeze_buffers(struct commit *commit)
{
    struct cache *cache = commit->journal->cache;
    struct transaction *transaction = commit->transaction;
    commit->frozen_count = transaction->buffer_count;
    commit->frozen = must_alloc(commit->frozen_count * sizeof(*commit->frozen));
    for (size_t i = 0; i < commit->frozen_count; i++) {
        struct page *buffer = transaction->buffers[i];
        struct frozen *frozen = commit->frozen[i] = must_alloc(sizeof(*frozen));
        *frozen =
            (struct frozen){.pblk = buffer->index, .buffer = buffer, .copy = page_alloc(cache)};
        memcpy(frozen->copy->data, buffer->data, cache->page_bytes);
        buffer->transaction_slot = 0;
        buffer->log_copies++;
    }
    transaction->buffer_count = 0; /* the frozen copies have its references now */
}

/* With the mutex held. False if there is nothing to commit; the transaction then stays open. */
static bool close_running(struct commit *commit)
{
    struct journal *journal = commit->journal;
    struct transaction *running = journal->running;
    running->is_closing = true;
    while (running->handles > 0)
        waitq_wait(&journal->running_changed, &journal->mutex, "handles to stop");
    running->is_closing = false;

    bool has_work = running->buffer_count + running->revoke_count > 0 && !journal->is_aborted;
    if (has_work) {
        commit->transaction = running;
        freeze_buffers(commit);
        journal->running = transaction_create(running->tid + 1);
    }
    waitq_wake_all(&journal->running_changed);
    return has_work;
}

static int make_log_space(struct commit *commit)
{
    struct journal *journal = commit->journal;
    size_t control_blocks =
        div_round_up(commit->transaction->revoke_count, jbd2_revokes_per_block(&journal->super)) +
        div_round_up(commit->frozen_count, jbd2_tags_per_descriptor(&journal->super)) + 1;
    /* One more page, for blank_commit_place(). */
    commit->control_blocks = must_alloc((control_blocks + 1) * sizeof(struct page *));
    commit->log_blocks = control_blocks + commit->frozen_count;
    if (commit->log_blocks >= log_capacity(journal))
        return -EFBIG;

    pthread_mutex_lock(&journal->mutex);
    /* The second test holds commits back when the checkpointer lags, to bound pinned memory. */
    bool must_checkpoint = journal->used_blocks + commit->log_blocks >= log_capacity(journal) ||
                           journal->committed.count > 2 * journal->max_transaction_blocks;
    commit->position = journal->head;
    pthread_mutex_unlock(&journal->mutex);
    return must_checkpoint ? journal_checkpoint(journal) : 0;
}

static uint8_t *new_control_block(struct commit *commit)
{
    struct page *page = page_alloc(commit->journal->cache);
    commit->control_blocks[commit->control_count++] = page;
    return page->data;
}

static void append_to_log(struct commit *commit, const uint8_t *block)
{
    struct journal *journal = commit->journal;
    io_batch_add(&commit->batch, log_offset(journal, commit->position), block,
                 journal->super.block_bytes);
    commit->position = log_advance(journal, commit->position, 1);
}

static void log_revokes(struct commit *commit)
{
    const struct jbd2_super *super = &commit->journal->super;
    const struct transaction *transaction = commit->transaction;
    unsigned per_block = jbd2_revokes_per_block(super);
    for (size_t done = 0; done < transaction->revoke_count; done += per_block) {
        uint8_t *block = new_control_block(commit);
        jbd2_revoke_encode(super, transaction->tid, transaction->revokes + done,
                           min_u64(per_block, transaction->revoke_count - done), block);
        append_to_log(commit, block);
    }
}

static void log_copies(struct commit *commit)
{
    const struct jbd2_super *super = &commit->journal->super;
    tid_t tid = commit->transaction->tid;
    unsigned per_descriptor = jbd2_tags_per_descriptor(super);
    struct jbd2_tag *tags =
        must_alloc(min_u64(per_descriptor, commit->frozen_count) * sizeof(*tags));
    for (size_t done = 0; done < commit->frozen_count; done += per_descriptor) {
        struct frozen **frozen = commit->frozen + done;
        unsigned count = min_u64(per_descriptor, commit->frozen_count - done);
        for (unsigned i = 0; i < count; i++) {
            uint8_t *copy = frozen[i]->copy->data;
            frozen[i]->is_escaped = jbd2_escape(copy);
            tags[i] = (struct jbd2_tag){frozen[i]->pblk, jbd2_tag_checksum(super, tid, copy),
                                        frozen[i]->is_escaped};
        }
        uint8_t *descriptor = new_control_block(commit);
        jbd2_descriptor_encode(super, tid, tags, count, descriptor);
        append_to_log(commit, descriptor);
        for (unsigned i = 0; i < count; i++)
            append_to_log(commit, frozen[i]->copy->data);
    }
    free(tags);
}

/*
 * The commit block is zeros after its first sector, but its checksum covers them all. With those
 * zeros already on the disk, a power cut leaves it old or new, and never looking damaged.
 */
static void blank_commit_place(struct commit *commit)
{
    struct journal *journal = commit->journal;
    uint32_t block_bytes = journal->super.block_bytes;
    if (journal->config.has_checksums && block_bytes > journal->device->lba_bytes)
        io_batch_add(&commit->batch, log_offset(journal, commit->position),
                     memset(new_control_block(commit), 0, block_bytes), block_bytes);
}

static uint8_t *build_commit_block(struct commit *commit)
{
    struct journal *journal = commit->journal;
    /* Replay takes a time that goes backwards as the sign of a stale block. */
    struct timespec now = wall_clock();
    now.tv_sec = journal->last_commit_seconds = max_u64(now.tv_sec, journal->last_commit_seconds);
    uint8_t *block = new_control_block(commit);
    jbd2_commit_encode(&journal->super, commit->transaction->tid, now, block);
    return block;
}

static void wait_for_data(struct commit *commit)
{
    struct journal *journal = commit->journal;
    pthread_mutex_lock(&journal->mutex);
    while (commit->transaction->data_writes > 0)
        waitq_wait(&journal->data_written, &journal->mutex, "ordered data");
    pthread_mutex_unlock(&journal->mutex);
}

static int write_to_log(struct commit *commit)
{
    struct journal *journal = commit->journal;
    if (journal->config.mode == COMMIT_SERIAL)
        wait_for_data(commit);

    io_batch_begin(&commit->batch, journal->device, IO_WRITE);
    log_revokes(commit);
    log_copies(commit);
    blank_commit_place(commit);
    io_batch_submit(&commit->batch);
    const uint8_t *commit_block = build_commit_block(commit);
    page_pool_refill(journal->cache);

    /* Invariant 3. A failed data write has aborted the journal by the time it counts as done. */
    int err = io_batch_wait(&commit->batch);
    wait_for_data(commit);
    if (!err && !journal->is_aborted)
        err = device_flush(journal->device);
    if (err || journal->is_aborted)
        return -EIO;

    io_batch_begin(&commit->batch, journal->device, IO_WRITE_FUA);
    append_to_log(commit, commit_block);
    return io_batch_wait(&commit->batch);
}

/* With the mutex held, which the wait for a checkpoint lets go of for a while. */
static void publish(struct commit *commit)
{
    struct journal *journal = commit->journal;
    const struct transaction *transaction = commit->transaction;
    for (size_t i = 0; i < transaction->revoke_count; i++)
        checkpoint_cancel(journal, transaction->revokes[i]);

    /* No suspension from here on: a checkpoint takes the copies and the head as one snapshot. */
    for (size_t i = 0; i < commit->frozen_count; i++) {
        if (commit->frozen[i]->is_escaped)
            jbd2_unescape(commit->frozen[i]->copy->data);
        checkpoint_adopt(journal, commit->frozen[i]);
    }
    journal->head = commit->position;
    journal->used_blocks += commit->log_blocks;
    journal->committed_tid = transaction->tid;
    journal->config.on_commit(journal->config.context, transaction->tid);
    if (checkpoint_is_due(journal))
        chore_kick(&journal->checkpointer);

    COUNT(commits, 1);
    COUNT(commits_overlapped, journal->config.mode != COMMIT_SERIAL);
    COUNT(log_blocks, commit->log_blocks);
}

/* With the mutex held on entry and on return. */
static void lead_commit(struct journal *journal)
{
    struct commit commit = {.journal = journal};
    if (!close_running(&commit))
        return;
    pthread_mutex_unlock(&journal->mutex);

    int err = make_log_space(&commit);
    if (!err)
        err = write_to_log(&commit);
    if (err) {
        journal_abort(journal, "a commit failed");
        wait_for_data(&commit);
    }
    pages_put(journal->cache, commit.control_blocks, commit.control_count);

    pthread_mutex_lock(&journal->mutex);
    if (!err)
        publish(&commit);
    /* Never written now, but they keep the buffers pinned for the reads that go on. */
    for (size_t i = 0; err && i < commit.frozen_count; i++)
        checkpoint_adopt(journal, commit.frozen[i]);
    transaction_destroy(journal, commit.transaction);
    free(commit.control_blocks);
    free(commit.frozen);
}

int journal_commit(struct journal *journal, tid_t tid)
{
    ASSERT(!lock_rank_is_held(RANK_HANDLE));
    pthread_mutex_lock(&journal->mutex);
    tid = min_u64(tid, journal->running->tid);
    bool has_waited = false;
    while (journal->is_committing && journal->committed_tid < tid) {
        has_waited = true;
        waitq_wait(&journal->commit_ended, &journal->mutex, "a commit");
    }
    if (journal->committed_tid >= tid) {
        COUNT(commit_joins, has_waited);
    } else if (!journal->is_aborted) {
        journal->is_committing = true;
        lead_commit(journal);
        journal->is_committing = false;
        waitq_wake_all(&journal->commit_ended);
    }
    int err = journal->committed_tid < tid && journal->is_aborted ? -EIO : 0;
    pthread_mutex_unlock(&journal->mutex);
    return err;
}

int journal_commit_all(struct journal *journal)
{
    return journal_commit(journal, UINT64_MAX);
}
