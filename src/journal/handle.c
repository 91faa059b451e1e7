/* Handles, and the running transaction that they fill. */
#include "journal/internal.h"

struct transaction *transaction_create(tid_t tid)
{
    struct transaction *transaction = must_zalloc(sizeof(*transaction));
    transaction->tid = tid;
    TAILQ_INIT(&transaction->data);
    transaction->standing_sum = JBD2_EMPTY_SUM;
    return transaction;
}

void transaction_destroy(struct journal *journal, struct transaction *transaction)
{
    ASSERT(transaction->handles == 0 && transaction->data_writes == 0);
    pages_put(journal->cache, transaction->buffers, transaction->buffer_count);
    struct frozen *frozen;
    struct frozen *next;
    TAILQ_FOREACH_SAFE(frozen, &transaction->data, running_link, next)
    frozen_destroy(journal, frozen);
    free(transaction->buffers);
    free(transaction->revokes);
    free(transaction);
}

static bool has_room(const struct journal *journal, size_t taken, unsigned credits)
{
    return taken == 0 || taken + credits <= journal->max_transaction_blocks;
}

static size_t blocks_in(const struct journal *journal, const struct transaction *transaction)
{
    size_t revoke_blocks =
        has_log(journal) ? transaction->revoke_count / jbd2_revokes_per_block(&journal->super) : 0;
    return transaction->buffer_count + transaction->data_count + revoke_blocks;
}

/* Joins even an aborted journal's transaction, where changes come to nothing. */
static void join_running(struct journal *journal, unsigned credits, struct handle *handle)
{
    pthread_mutex_lock(&journal->mutex);
    for (;;) {
        struct transaction *running = journal->running;
        size_t blocks = blocks_in(journal, running);
        if (running->is_closing) {
            waitq_wait(&journal->running_changed, &journal->mutex, "a transaction to close");
        } else if (journal->is_aborted || has_room(journal, blocks + running->credits, credits)) {
            break;
        } else if (has_room(journal, blocks, credits)) {
            waitq_wait(&journal->running_changed, &journal->mutex, "journal credits");
        } else {
            tid_t full = running->tid;
            pthread_mutex_unlock(&journal->mutex);
            journal_check_source(journal);
            journal_commit(journal, full);
            pthread_mutex_lock(&journal->mutex);
        }
    }
    struct transaction *running = journal->running;
    running->handles++;
    running->credits += credits;
    pthread_mutex_unlock(&journal->mutex);
    *handle = (struct handle){
        .journal = journal, .transaction = running, .tid = running->tid, .credits = credits};
    lock_rank_enter(RANK_HANDLE);
}

int journal_start(struct journal *journal, unsigned credits, struct handle *handle)
{
    ASSERT(!lock_rank_is_held(RANK_HANDLE));
    join_running(journal, credits, handle);
    return journal->is_aborted ? journal_stop(handle, -EROFS) : 0;
}

int journal_stop(struct handle *handle, int result)
{
    struct journal *journal = handle->journal;
    if (handle->has_changes && (result == -EIO || result == -EUCLEAN || result == -EBADMSG))
        journal_abort(journal, "an operation failed half way");

    lock_rank_leave(RANK_HANDLE);
    pthread_mutex_lock(&journal->mutex);
    struct transaction *transaction = handle->transaction;
    transaction->credits -= handle->credits;
    transaction->flush_ticket = max_u64(transaction->flush_ticket, handle->flush_ticket);
    journal->changes_stopped += handle->has_changes;
    transaction->exposes_data |= handle->exposes_data;
    if (--transaction->handles == 0 || !transaction->is_closing)
        waitq_wake_all(&journal->running_changed);
    pthread_mutex_unlock(&journal->mutex);
    return result;
}

unsigned journal_fair_credits(const struct journal *journal)
{
    return journal->max_transaction_blocks * 3 / 4;
}

/* So that a long operation spans transactions only if it must. */
static bool extend(struct handle *handle, unsigned credits)
{
    struct journal *journal = handle->journal;
    struct transaction *transaction = handle->transaction;
    pthread_mutex_lock(&journal->mutex);
    bool fits = has_room(journal, blocks_in(journal, transaction) + transaction->credits, credits);
    if (fits) {
        transaction->credits += credits;
        handle->credits += credits;
    }
    pthread_mutex_unlock(&journal->mutex);
    return fits;
}

int journal_renew(struct handle *handle, unsigned credits)
{
    struct journal *journal = handle->journal;
    if (handle->credits < credits && !extend(handle, credits)) {
        journal_stop(handle, 0);
        join_running(journal, 2 * credits, handle);
    }
    return journal->is_aborted ? -EROFS : 0;
}

void handle_spend_credit(struct handle *handle)
{
    DEBUG_ASSERT(handle->credits > 0);
    if (handle->credits > 0) {
        handle->credits--;
        handle->transaction->credits--;
    }
}

static void swap_buffers(struct transaction *transaction, struct page *buffer, size_t place)
{
    struct page *other = transaction->buffers[place];
    other->transaction_slot = buffer->transaction_slot;
    transaction->buffers[other->transaction_slot - 1] = other;
    buffer->transaction_slot = place + 1;
    transaction->buffers[place] = buffer;
}

static void leave_standing_buffers(struct transaction *transaction, struct page *buffer)
{
    if (buffer->transaction_slot <= transaction->standing_buffers)
        swap_buffers(transaction, buffer, --transaction->standing_buffers);
}

void journal_dirty(struct handle *handle, struct page *buffer)
{
    struct journal *journal = handle->journal;
    struct transaction *transaction = handle->transaction;
    DEBUG_ASSERT(lock_rank_is_held(RANK_HANDLE));
    handle->has_changes = true;
    pthread_mutex_lock(&journal->mutex);
    if (buffer->transaction_slot == 0) {
        handle_spend_credit(handle);
        transaction->buffers = grow_array(transaction->buffers, &transaction->buffer_capacity,
                                          transaction->buffer_count + 1, sizeof(buffer));
        transaction->buffers[transaction->buffer_count++] = buffer;
        buffer->transaction_slot = transaction->buffer_count;
        page_hold(buffer);
    }
    leave_standing_buffers(transaction, buffer);
    pthread_mutex_unlock(&journal->mutex);
}

void journal_dirty_unplanned(struct handle *handle, struct page *buffer)
{
    pthread_mutex_lock(&handle->journal->mutex);
    handle->credits++;
    handle->transaction->credits++;
    pthread_mutex_unlock(&handle->journal->mutex);
    journal_dirty(handle, buffer);
}

static void remove_buffer(struct journal *journal, struct transaction *transaction,
                          struct page *buffer)
{
    leave_standing_buffers(transaction, buffer);
    swap_buffers(transaction, buffer, --transaction->buffer_count);
    buffer->transaction_slot = 0;
    page_put(journal->cache, buffer);
}

/* A freed block is not reused before the free commits, so a revoke never has to be cancelled. */
void transaction_revoke(struct transaction *transaction, uint64_t pblk)
{
    transaction->revokes = grow_array(transaction->revokes, &transaction->revoke_capacity,
                                      transaction->revoke_count + 1, sizeof(pblk));
    transaction->revokes[transaction->revoke_count++] = pblk;
}

/* A block that is not cached has no copy in the log (invariant 4). */
void journal_forget(struct handle *handle, uint64_t pblk)
{
    struct journal *journal = handle->journal;
    struct transaction *transaction = handle->transaction;
    struct page *buffer = buffer_detach(journal->cache, pblk);
    if (!buffer)
        return;
    handle->has_changes = true;
    pthread_mutex_lock(&journal->mutex);
    bool may_be_standing = buffer->transaction_slot != 0 && transaction->standing_blocks > 0;
    if (buffer->transaction_slot != 0)
        remove_buffer(journal, transaction, buffer);
    if (buffer->log_copies > 0 || may_be_standing)
        transaction_revoke(transaction, pblk);
    pthread_mutex_unlock(&journal->mutex);
    page_put(journal->cache, buffer);
}
