/* The checkpoint: every committed copy goes home at once, so a block logged often is written once.
 */
#include "base/counters.h"
#include "journal/internal.h"

RB_GENERATE(frozen_tree, frozen, node, compare_frozen)

static struct frozen *find(struct frozen_set *set, uint64_t pblk)
{
    struct frozen key = {.pblk = pblk};
    return RB_FIND(frozen_tree, &set->tree, &key);
}

static void release(struct journal *journal, struct frozen_set *set, struct frozen *frozen)
{
    RB_REMOVE(frozen_tree, &set->tree, frozen);
    set->count--;
    frozen_destroy(journal, frozen);
}

static void release_all(struct journal *journal, struct frozen_set *set)
{
    struct frozen *frozen;
    struct frozen *next;
    RB_FOREACH_SAFE (frozen, frozen_tree, &set->tree, next)
        release(journal, set, frozen);
}

static void drop_pending(struct journal *journal, uint64_t pblk)
{
    struct frozen *frozen = find(&journal->committed, pblk);
    if (frozen)
        release(journal, &journal->committed, frozen);
}

void checkpoint_adopt(struct journal *journal, struct frozen *frozen)
{
    drop_pending(journal, frozen->pblk);
    RB_INSERT(frozen_tree, &journal->committed.tree, frozen);
    journal->committed.count++;
}

void checkpoint_cancel(struct journal *journal, uint64_t pblk)
{
    drop_pending(journal, pblk);
    while (journal->is_checkpointing && find(&journal->going_home, pblk))
        waitq_wait(&journal->checkpoint_ended, &journal->mutex, "a checkpoint");
}

bool checkpoint_is_due(const struct journal *journal)
{
    /* With standing records, each relocation is a checkpoint. */
    return !journal->is_checkpointing && !journal->config.keeps_standing &&
           (journal->used_blocks > log_capacity(journal) / 2 ||
            journal->committed.count > journal->max_transaction_blocks);
}

void checkpoint_wait_for_turn(struct journal *journal)
{
    while (journal->is_checkpointing)
        waitq_wait(&journal->checkpoint_ended, &journal->mutex, "a checkpoint");
}

void checkpoint_begin(struct journal *journal)
{
    journal->is_checkpointing = true;
    journal->going_home = journal->committed;
    journal->committed = (struct frozen_set){0};
}

/* Nobody changes `going_home` meanwhile. */
int checkpoint_write_home(struct journal *journal)
{
    uint32_t block_bytes = journal->super.block_bytes;
    struct io_batch batch;
    io_batch_begin(&batch, journal->device, IO_WRITE);
    struct frozen *frozen;
    RB_FOREACH (frozen, frozen_tree, &journal->going_home.tree)
        if (!frozen->is_home)
            io_batch_add(&batch, frozen->pblk * block_bytes, frozen->copy->data, block_bytes);
    return io_batch_wait(&batch);
}

void checkpoint_end(struct journal *journal, uint32_t released_blocks, int result)
{
    if (!result) {
        release_all(journal, &journal->going_home);
        journal->used_blocks -= released_blocks;
    }
    journal->is_checkpointing = false;
    waitq_wake_all(&journal->checkpoint_ended);
}

static int checkpoint(struct journal *journal, bool rewinds, bool has_orphans)
{
    pthread_mutex_lock(&journal->mutex);
    checkpoint_wait_for_turn(journal);
    uint32_t released_blocks = journal->used_blocks;
    if (journal->is_aborted || (released_blocks == 0 && !rewinds)) {
        pthread_mutex_unlock(&journal->mutex);
        return journal->is_aborted ? -EIO : 0;
    }
    checkpoint_begin(journal);
    uint32_t new_tail = rewinds ? journal->super.first : journal->head;
    tid_t new_tail_tid = journal->committed_tid + 1;
    if (rewinds)
        log_choose_features(journal, has_orphans);
    pthread_mutex_unlock(&journal->mutex);

    /* Invariant 6. */
    int err = checkpoint_write_home(journal);
    if (!err)
        err = device_flush(journal->device);
    if (!err)
        err = log_write_tail(journal, new_tail, new_tail_tid);
    if (err)
        journal_abort(journal, "a checkpoint failed");

    pthread_mutex_lock(&journal->mutex);
    checkpoint_end(journal, released_blocks, err);
    if (!err && rewinds)
        journal->head = new_tail;
    pthread_mutex_unlock(&journal->mutex);
    COUNT(checkpoints, !err);
    return err;
}

int journal_checkpoint(struct journal *journal)
{
    return checkpoint(journal, false, false);
}

int checkpoint_and_rewind(struct journal *journal, bool has_orphans)
{
    return checkpoint(journal, true, has_orphans);
}

void checkpointer_main(void *argument)
{
    struct journal *journal = argument;
    while (service_wait(&journal->checkpointer, NO_DEADLINE)) {
        journal_check_source(journal);
        if (journal->config.keeps_standing)
            relocate_ahead(journal);
        else
            journal_checkpoint(journal);
    }
}

void checkpoint_discard(struct journal *journal)
{
    release_all(journal, &journal->committed);
    release_all(journal, &journal->going_home);
}
