/*
 * The commit that leaves a standing record behind. That record must stay until the commit counts,
 * so the log starts afresh in its other half: everything that the old log holds goes home, the
 * transaction's metadata goes to the new place, and then the superblock points there.
 *
 * Changes wait for all that, so most of what must go home is sent ahead.
 */
#include "base/counters.h"
#include "journal/internal.h"

/* With less than this in the old log, sparing it saves less than several flushes cost. */
#define WORTH_SPARING_BYTES (256 * KIB)
#define MAX_RANGE_BYTES (2 * GIB)

enum {
    MAX_RANGES = 8
};

struct flush_plan {
    struct byte_range ranges[MAX_RANGES];
    size_t count;
    bool is_whole; /* flush the whole image, and not just these ranges */
};

/* Give it blocks in order. A range grows over any gap, unless the log lies there. */
static void plan_block(const struct journal *journal, struct flush_plan *plan, uint64_t offset)
{
    uint64_t log_start = log_offset(journal, 0);
    uint64_t first = plan->count > 0 ? plan->ranges[plan->count - 1].offset : 0;
    if (plan->count == 0 || offset - first >= MAX_RANGE_BYTES ||
        (first < log_start && log_start < offset)) {
        plan->is_whole |= plan->count == MAX_RANGES;
        if (plan->is_whole)
            return;
        plan->ranges[plan->count++].offset = first = offset;
    }
    plan->ranges[plan->count - 1].bytes = offset + journal->super.block_bytes - first;
}

static struct flush_plan plan_for_going_home(struct journal *journal)
{
    struct flush_plan plan = {0};
    struct frozen *frozen;
    RB_FOREACH (frozen, frozen_tree, &journal->going_home.tree)
        if (!frozen->is_home)
            plan_block(journal, &plan, frozen->pblk * journal->super.block_bytes);
    return plan;
}

/* A log that is not in order on the disk is flushed with everything else. */
static void plan_record(const struct commit *commit, struct flush_plan *plan, uint32_t first)
{
    const struct journal *journal = commit->journal;
    uint64_t start = log_offset(journal, first);
    uint64_t previous = start;
    for (uint32_t position = first + 1; position < commit->position; position++) {
        uint64_t offset = log_offset(journal, position);
        plan->is_whole |= offset < previous;
        previous = offset;
    }
    plan->is_whole |= plan->count == MAX_RANGES || previous - start >= MAX_RANGE_BYTES;
    if (!plan->is_whole)
        plan->ranges[plan->count++] =
            (struct byte_range){start, previous + journal->super.block_bytes - start};
}

static int flush(struct device *device, const struct flush_plan *plan)
{
    return plan->is_whole ? device_flush(device)
                          : device_flush_ranges(device, plan->ranges, plan->count);
}

/* With the mutex held. `going_home` gets a twin, since `frozen` may be replaced meanwhile. */
static void send_ahead(struct journal *journal, struct frozen *frozen)
{
    struct frozen *twin = must_alloc(sizeof(*twin));
    *twin = (struct frozen){.pblk = frozen->pblk, .copy = frozen->copy};
    page_hold(frozen->copy);
    RB_INSERT(frozen_tree, &journal->going_home.tree, twin);
    journal->going_home.count++;
    frozen->is_home = true;
}

static void gather(struct journal *journal)
{
    struct frozen *frozen;
    RB_FOREACH (frozen, frozen_tree, &journal->committed.tree)
        if (!frozen->is_home)
            send_ahead(journal, frozen);
    TAILQ_FOREACH_REVERSE(frozen, &journal->running->data, frozen_list, running_link)
    {
        if (frozen->is_home)
            break;
        /* A checkpoint could write the older copy over it. */
        if (!frozen->has_older_copy)
            send_ahead(journal, frozen);
    }
}

void relocate_ahead(struct journal *journal)
{
    pthread_mutex_lock(&journal->mutex);
    checkpoint_wait_for_turn(journal);
    if (journal->is_aborted) {
        pthread_mutex_unlock(&journal->mutex);
        return;
    }
    journal->is_checkpointing = true;
    gather(journal);
    pthread_mutex_unlock(&journal->mutex);

    struct flush_plan plan = plan_for_going_home(journal);
    int err = checkpoint_write_home(journal);
    if (!err)
        err = flush(journal->device, &plan);
    if (err)
        journal_abort(journal, "a checkpoint failed");

    pthread_mutex_lock(&journal->mutex);
    checkpoint_end(journal, 0, err);
    pthread_mutex_unlock(&journal->mutex);
}

/* File data goes home with the rest, as ordered data would, and so is written only once. */
static void send_data_home(struct commit *commit)
{
    struct journal *journal = commit->journal;
    size_t kept = 0;
    for (size_t i = 0; i < commit->frozen_count; i++) {
        struct frozen *frozen = commit->frozen[i];
        if (frozen->buffer || journal->config.logs_all_data)
            commit->frozen[kept++] = frozen;
        else
            checkpoint_adopt(journal, frozen);
    }
    commit->frozen_count = kept;
}

static int write_durably(struct commit *commit)
{
    struct journal *journal = commit->journal;
    uint32_t first = commit->position;
    int err = checkpoint_write_home(journal);
    if (!err)
        err = record_write_whole(commit, IO_WRITE);
    if (err)
        return err;
    struct flush_plan plan = plan_for_going_home(journal);
    if (journal->log_device != journal->device) {
        err = flush(journal->device, &plan);
        plan = (struct flush_plan){.is_whole = !device_is_cached_image(journal->log_device)};
    }
    plan_record(commit, &plan, first);
    plan.is_whole |= (uint64_t)commit->transaction->standing_blocks * journal->super.block_bytes <
                     WORTH_SPARING_BYTES;
    return err ? err : flush(journal->log_device, &plan);
}

int relocate(struct commit *commit)
{
    struct journal *journal = commit->journal;
    pthread_mutex_lock(&journal->mutex);
    checkpoint_wait_for_turn(journal);
    if (journal->is_aborted) {
        pthread_mutex_unlock(&journal->mutex);
        return -EIO;
    }
    send_data_home(commit);
    checkpoint_begin(journal);
    log_choose_features(journal, commit->has_orphans);
    pthread_mutex_unlock(&journal->mutex);

    /* Nothing older will be left to revoke. */
    commit->transaction->revoke_count = 0;
    struct log_half half = log_half_at(journal, log_half_at(journal, journal->head).end);
    commit->position = half.first;
    commit->log_blocks = record_blocks(commit);
    int err = half.first + commit->log_blocks < half.end ? write_durably(commit) : -EFBIG;
    if (!err && journal->is_aborted)
        err = -EIO;
    if (!err)
        err = log_write_tail(journal, half.first, commit->transaction->tid);
    if (err)
        journal_abort(journal, "a commit failed");

    pthread_mutex_lock(&journal->mutex);
    checkpoint_end(journal, journal->used_blocks, err);
    if (!err)
        journal->head = half.first;
    pthread_mutex_unlock(&journal->mutex);
    COUNT(checkpoints, !err);
    COUNT(commits_relocated, !err);
    return err;
}
