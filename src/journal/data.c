/* File data in a transaction: ordered before its commit, or logged in it. */
#include "base/counters.h"
#include "journal/internal.h"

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
    if (--transaction->data_writes == 0 && transaction != journal->running)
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

RB_DEFINE(live_tree, frozen, live_node, compare_frozen)

static struct frozen *first_live_from(struct journal *journal, uint64_t pblk)
{
    struct frozen key = {.pblk = pblk};
    return RB_NFIND(live_tree, &journal->live_data, &key);
}

static struct frozen *find_live(struct journal *journal, uint64_t pblk)
{
    struct frozen *frozen = first_live_from(journal, pblk);
    return frozen && frozen->pblk == pblk ? frozen : NULL;
}

static void leave_live_data(struct journal *journal, struct frozen *frozen)
{
    RB_REMOVE(live_tree, &journal->live_data, frozen);
    frozen->is_newest = false;
    journal->live_count--;
}

void frozen_destroy(struct journal *journal, struct frozen *frozen)
{
    if (frozen->is_newest)
        leave_live_data(journal, frozen);
    if (frozen->buffer)
        frozen->buffer->log_copies--;
    pages_put(journal->cache, (struct page *[]){frozen->buffer, frozen->copy}, 2);
    free(frozen);
}

/* An earlier transaction's copy still goes home: it is the good one until this one commits. */
static void retire(struct handle *handle, struct frozen *frozen)
{
    leave_live_data(handle->journal, frozen);
    if (frozen->tid == handle->tid) {
        TAILQ_REMOVE(&handle->transaction->data, frozen, running_link);
        handle->transaction->data_count--;
        frozen_destroy(handle->journal, frozen);
    }
}

void journal_log_data(struct handle *handle, uint64_t pblk, const uint8_t *data)
{
    struct journal *journal = handle->journal;
    struct frozen *frozen = must_alloc(sizeof(*frozen));
    *frozen = (struct frozen){.pblk = pblk,
                              .copy = page_alloc(journal->cache),
                              .tid = handle->tid,
                              .is_newest = true,
                              .is_new = true};
    memcpy(frozen->copy->data, data, journal->super.block_bytes);
    handle->has_changes = true;

    pthread_mutex_lock(&journal->mutex);
    /* First, so that those who look without the mutex never see it pass through zero. */
    journal->live_count++;
    struct frozen *older = find_live(journal, pblk);
    if (older)
        retire(handle, older);
    RB_INSERT(live_tree, &journal->live_data, frozen);
    TAILQ_INSERT_TAIL(&handle->transaction->data, frozen, running_link);
    handle->transaction->data_count++;
    handle_spend_credit(handle);
    pthread_mutex_unlock(&journal->mutex);
    COUNT(log_data_blocks, 1);
}

void journal_forget_data(struct handle *handle, uint64_t pblk, uint32_t count)
{
    struct journal *journal = handle->journal;
    pthread_mutex_lock(&journal->mutex);
    struct frozen *frozen;
    while ((frozen = first_live_from(journal, pblk)) && frozen->pblk - pblk < count) {
        transaction_revoke(handle->transaction, frozen->pblk);
        retire(handle, frozen);
        handle->has_changes = true;
    }
    pthread_mutex_unlock(&journal->mutex);
}

bool journal_data_is_live(struct journal *journal, uint64_t pblk, uint32_t *count)
{
    pthread_mutex_lock(&journal->mutex);
    struct frozen *next = first_live_from(journal, pblk);
    uint32_t live = 0;
    for (; next && next->pblk == pblk + live && live < *count; live++)
        next = RB_NEXT(live_tree, NULL, next);
    if (live > 0)
        *count = live;
    else if (next)
        *count = min_u64(*count, next->pblk - pblk);
    pthread_mutex_unlock(&journal->mutex);
    return live > 0;
}

bool journal_read_data(struct journal *journal, uint64_t pblk, uint8_t *data)
{
    if (!journal || journal->live_count == 0)
        return false;
    pthread_mutex_lock(&journal->mutex);
    const struct frozen *frozen = find_live(journal, pblk);
    if (frozen) {
        memcpy(data, frozen->copy->data, journal->super.block_bytes);
        if (frozen->is_escaped)
            jbd2_unescape(data);
    }
    pthread_mutex_unlock(&journal->mutex);
    return frozen != NULL;
}
