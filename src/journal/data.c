/* File data in a transaction: ordered before its commit, or logged in it. */
#include "base/counters.h"
#include "journal/internal.h"

enum {
    SENDS_PER_TRANSACTION = 16
};

struct transaction *journal_order_data(struct handle *handle)
{
    pthread_mutex_lock(&handle->journal->mutex);
    handle->transaction->data_writes++;
    pthread_mutex_unlock(&handle->journal->mutex);
    return handle->transaction;
}

void journal_data_done(struct journal *journal, struct transaction *transaction)
{
    pthread_mutex_lock(&journal->mutex);
    transaction->flush_ticket = device_flush_ticket(journal->device);
    if (--transaction->data_writes == 0 &&
        (transaction != journal->running || transaction->is_closing))
        waitq_wake_all(&journal->data_written);
    pthread_mutex_unlock(&journal->mutex);
}

void transaction_wait_for_data(struct journal *journal, struct transaction *transaction)
{
    pthread_mutex_lock(&journal->mutex);
    while (transaction->data_writes > 0)
        waitq_wait(&journal->data_written, &journal->mutex, "ordered data");
    pthread_mutex_unlock(&journal->mutex);
}

void frozen_destroy(struct journal *journal, struct frozen *frozen)
{
    if (frozen->is_newest)
        live_remove(journal, frozen);
    if (frozen->buffer)
        frozen->buffer->log_copies--;
    pages_put(journal->cache, (struct page *[]){frozen->buffer, frozen->copy}, 2);
    free(frozen);
}

/* An earlier transaction's copy still goes home: it is the good one until this one commits. */
static void retire(struct handle *handle, struct frozen *frozen)
{
    if (frozen->tid == handle->tid) {
        TAILQ_REMOVE(&handle->transaction->data, frozen, running_link);
        handle->transaction->data_count--;
        frozen_destroy(handle->journal, frozen);
    }
}

static void send_ahead_if_due(struct journal *journal, struct transaction *transaction)
{
    if (!journal->config.keeps_standing || journal->config.logs_all_data || !has_log(journal) ||
        ++transaction->data_since_kick < journal->max_transaction_blocks / SENDS_PER_TRANSACTION)
        return;
    transaction->data_since_kick = 0;
    service_kick(&journal->checkpointer);
}

void journal_log_data(struct handle *handle, uint64_t pblk, const uint8_t *data)
{
    struct journal *journal = handle->journal;
    struct frozen *frozen = must_alloc(sizeof(*frozen));
    *frozen = (struct frozen){
        .pblk = pblk, .copy = page_alloc(journal->cache), .tid = handle->tid, .is_new = true};
    memcpy(frozen->copy->data, data, journal->super.block_bytes);
    handle->has_changes = true;

    pthread_mutex_lock(&journal->mutex);
    struct frozen *older = live_replace(journal, frozen);
    frozen->has_older_copy = older && (older->tid != handle->tid || older->has_older_copy);
    if (older)
        retire(handle, older);
    TAILQ_INSERT_TAIL(&handle->transaction->data, frozen, running_link);
    handle->transaction->data_count++;
    handle_spend_credit(handle);
    send_ahead_if_due(journal, handle->transaction);
    pthread_mutex_unlock(&journal->mutex);
    COUNT(log_data_blocks, 1);
}

void journal_forget_data(struct handle *handle, uint64_t pblk, uint32_t count)
{
    struct journal *journal = handle->journal;
    pthread_mutex_lock(&journal->mutex);
    struct frozen *frozen;
    while ((frozen = live_find_any(journal, pblk, count))) {
        live_remove(journal, frozen);
        transaction_revoke(handle->transaction, frozen->pblk);
        retire(handle, frozen);
        handle->has_changes = true;
    }
    pthread_mutex_unlock(&journal->mutex);
}
