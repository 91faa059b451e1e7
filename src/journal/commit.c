/* The commit. It runs on the fiber that asked for it, which saves a hand-off between threads. */
#include "base/counters.h"
#include "journal/internal.h"

bool buffer_is_sound(struct journal *journal, const struct page *buffer)
{
    bool is_sound =
        !journal->config.verify || journal->config.verify(journal->config.context, buffer);
    if (!is_sound)
        journal_abort(journal, "damaged metadata was about to be written");
    return is_sound;
}

/* With handles shut out, which is all that keeps the buffers still. */
static void copy_buffers(struct commit *commit)
{
    struct journal *journal = commit->journal;
    const struct transaction *transaction = commit->transaction;
    commit->frozen_count = transaction->data_count + transaction->buffer_count;
    commit->frozen = must_alloc(commit->frozen_count * sizeof(*commit->frozen));
    for (size_t i = 0; i < transaction->buffer_count; i++) {
        struct page *buffer = transaction->buffers[i];
        struct frozen *frozen = must_alloc(sizeof(*frozen));
        *frozen = (struct frozen){.pblk = buffer->index,
                                  .buffer = buffer,
                                  .copy = page_alloc(journal->cache),
                                  .is_new = buffer->is_new};
        memcpy(frozen->copy->data, buffer->data, journal->cache->page_bytes);
        commit->frozen[transaction->data_count + i] = frozen;
        /* Buffers in the standing record were verified on their way there. */
        if (i >= transaction->standing_buffers)
            buffer_is_sound(journal, buffer);
    }
}

/*
 * The commit takes over the transaction's data, and its references to the buffers. It lets go of
 * the mutex while it copies them.
 */
static void freeze(struct commit *commit)
{
    struct transaction *transaction = commit->transaction;
    pthread_mutex_unlock(&commit->journal->mutex);
    copy_buffers(commit);
    pthread_mutex_lock(&commit->journal->mutex);

    struct frozen **next = commit->frozen;
    struct frozen *data;
    TAILQ_FOREACH (data, &transaction->data, running_link)
        *next++ = data;
    for (size_t i = 0; i < transaction->buffer_count; i++) {
        struct page *buffer = transaction->buffers[i];
        buffer->transaction_slot = 0;
        buffer->log_copies++;
        buffer->is_new = false;
    }
    TAILQ_INIT(&transaction->data);
    transaction->data_count = transaction->buffer_count = 0;
}

/* These need the mutex. */

static void take_turn(struct journal *journal)
{
    while (journal->is_committing)
        waitq_wait(&journal->commit_ended, &journal->mutex, "a commit");
    journal->is_committing = true;
}

static void end_turn(struct journal *journal)
{
    journal->is_committing = false;
    waitq_wake_all(&journal->commit_ended);
}

static void shut_out_handles(struct journal *journal)
{
    journal->running->is_closing = true;
    while (journal->running->handles > 0)
        waitq_wait(&journal->running_changed, &journal->mutex, "handles to stop");
}

static void let_in_handles(struct journal *journal)
{
    journal->running->is_closing = false;
    waitq_wake_all(&journal->running_changed);
}

/* False if there is nothing to commit; the transaction then stays open. */
static bool close_running(struct commit *commit)
{
    struct journal *journal = commit->journal;
    struct transaction *running = journal->running;
    shut_out_handles(journal);
    /* An empty log has nothing to revoke. */
    if (journal->is_resting)
        running->revoke_count = 0;
    bool has_work = running->buffer_count + running->data_count + running->revoke_count > 0;
    commit->is_adopted = has_work && has_log(journal) && journal->config.keeps_standing &&
                         standing_can_be_adopted(journal);
    bool closes = has_work && !journal->is_aborted;
    if (closes) {
        commit->transaction = running;
        commit->has_orphans = has_orphans(journal);
        freeze(commit);
        journal->running = transaction_create(running->tid + 1);
    } else if (!journal->is_aborted) {
        journal->config.on_commit(journal->config.context, running->tid);
    }
    let_in_handles(journal);
    return closes;
}

static int make_log_space(struct commit *commit)
{
    struct journal *journal = commit->journal;
    /* A crash before the commit leaves the previous commit's orphans. */
    bool has_orphans = commit->has_orphans || journal->has_committed_orphans;
    if (log_needs_other_features(journal, has_orphans)) {
        int err = checkpoint_and_rewind(journal, has_orphans);
        if (err)
            return err;
    }
    size_t blocks = record_blocks(commit);
    if (blocks >= log_capacity(journal))
        return -EFBIG;

    pthread_mutex_lock(&journal->mutex);
    /* The second test holds commits back when the checkpointer lags, to bound pinned memory. */
    bool must_checkpoint = journal->used_blocks + blocks >= log_capacity(journal) ||
                           journal->committed.count > 2 * journal->max_transaction_blocks;
    bool must_rewind = log_must_rewind(journal, blocks);
    commit->position = must_rewind ? journal->super.first : journal->head;
    pthread_mutex_unlock(&journal->mutex);
    if (must_rewind)
        return checkpoint_and_rewind(journal, has_orphans);
    return must_checkpoint ? journal_checkpoint(journal) : 0;
}

/* With the mutex held, which the wait for a checkpoint lets go of for a while. */
static void hand_to_checkpoint(struct commit *commit)
{
    struct journal *journal = commit->journal;
    const struct transaction *transaction = commit->transaction;
    for (size_t i = 0; i < transaction->revoke_count; i++)
        checkpoint_cancel(journal, transaction->revokes[i]);

    /* No suspension from here on: a checkpoint takes the copies and the head as one snapshot. */
    for (size_t i = 0; i < commit->frozen_count; i++)
        checkpoint_adopt(journal, commit->frozen[i]);
    journal->head = commit->position;
    journal->used_blocks += commit->log_blocks;
    if (checkpoint_is_due(journal))
        service_kick(&journal->checkpointer);
    COUNT(log_blocks, commit->log_blocks);
}

static void publish(struct commit *commit)
{
    struct journal *journal = commit->journal;
    if (has_log(journal))
        hand_to_checkpoint(commit);
    else
        for (size_t i = 0; i < commit->frozen_count; i++)
            frozen_destroy(journal, commit->frozen[i]);
    journal->committed_tid = commit->transaction->tid;
    journal->has_committed_orphans = commit->has_orphans;
    journal->config.on_commit(journal->config.context, commit->transaction->tid);
    COUNT(commits, 1);
}

static int write_to_log(struct commit *commit)
{
    if (commit->journal->config.keeps_standing)
        return commit->is_adopted ? standing_adopt(commit) : relocate(commit);
    int err = make_log_space(commit);
    return err ? err : record_write(commit);
}

/* With the mutex held on entry and on return. */
static void lead_commit(struct journal *journal)
{
    struct commit commit = {.journal = journal};
    if (!close_running(&commit))
        return;
    pthread_mutex_unlock(&journal->mutex);

    int err = -EIO;
    if (!journal->is_aborted)
        err = has_log(journal) ? write_to_log(&commit) : unlogged_write(&commit);
    if (err) {
        journal_abort(journal, "a commit failed");
        transaction_wait_for_data(journal, commit.transaction);
    }

    pthread_mutex_lock(&journal->mutex);
    if (!err)
        publish(&commit);
    /* Never written now, but they keep their blocks in memory for the reads that go on. */
    for (size_t i = 0; err && i < commit.frozen_count; i++)
        checkpoint_adopt(journal, commit.frozen[i]);
    transaction_destroy(journal, commit.transaction);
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
        take_turn(journal);
        lead_commit(journal);
        end_turn(journal);
    }
    int err = journal->committed_tid < tid && journal->is_aborted ? -EIO : 0;
    pthread_mutex_unlock(&journal->mutex);
    return err;
}

int journal_stand(struct journal *journal)
{
    ASSERT(!lock_rank_is_held(RANK_HANDLE));
    if (!journal->config.keeps_standing)
        return 0;
    uint64_t changes = journal->changes_stopped;
    if (journal->changes_standing >= changes)
        return journal->is_aborted ? -EIO : 0;
    pthread_mutex_lock(&journal->mutex);
    take_turn(journal);
    if (standing_is_behind(journal->running)) {
        shut_out_handles(journal);
        bool stands = standing_update(journal);
        let_in_handles(journal);
        if (!stands)
            lead_commit(journal);
    }
    atomic_raise(&journal->changes_standing, changes);
    end_turn(journal);
    pthread_mutex_unlock(&journal->mutex);
    return journal->is_aborted ? -EIO : 0;
}

int journal_rest(struct journal *journal)
{
    pthread_mutex_lock(&journal->mutex);
    take_turn(journal);
    lead_commit(journal);
    pthread_mutex_unlock(&journal->mutex);

    int err = journal_checkpoint(journal);
    if (!err && has_log(journal) && (err = log_mark_empty(journal)))
        journal_abort(journal, "the log could not be marked as empty");

    pthread_mutex_lock(&journal->mutex);
    journal->is_resting = true;
    end_turn(journal);
    pthread_mutex_unlock(&journal->mutex);
    return err;
}

int journal_commit_all(struct journal *journal)
{
    return journal_commit(journal, UINT64_MAX);
}
