/*
 * The standing record: the running transaction as it stands, in the log but not flushed. On an
 * image it waits in the host's cache, so a recovery finds it even if we are killed.
 *
 * It only grows. Each segment holds the blocks that have changed since the last, and replay lets a
 * later copy win. A power cut may leave any mix of its sectors, and the v1 checksum then passes
 * only the whole of some earlier state. It has no revokes and needs none: nothing that it frees is
 * reused before a real commit.
 */
#include "base/counters.h"
#include "journal/internal.h"

/* Every page of the record is one more that the host must write some day. */
#define MAX_STANDING_BYTES (32 * MIB)
/* A longer record is mostly copies that later ones replace, and not worth a flush. */
#define MAX_ADOPTED_BYTES MIB
#define SMALLEST_PAGE_BYTES (4 * KIB)

bool standing_is_behind(const struct transaction *transaction)
{
    const struct frozen *last = TAILQ_LAST(&transaction->data, frozen_list);
    return transaction->standing_buffers < transaction->buffer_count ||
           (last && !last->is_standing);
}

/* The blocks as they are, and not copies: no handle can change them meanwhile. */
static void gather_changes(struct commit *segment, struct frozen **views)
{
    struct transaction *transaction = segment->transaction;
    size_t capacity = 0;
    struct frozen *data;
    TAILQ_FOREACH_REVERSE(data, &transaction->data, frozen_list, running_link)
    {
        if (data->is_standing)
            break;
        *views = grow_array(*views, &capacity, segment->frozen_count + 1, sizeof(**views));
        (*views)[segment->frozen_count++] =
            (struct frozen){.pblk = data->pblk, .copy = data->copy, .is_new = true};
    }
    for (size_t i = transaction->standing_buffers; i < transaction->buffer_count; i++) {
        struct page *buffer = transaction->buffers[i];
        *views = grow_array(*views, &capacity, segment->frozen_count + 1, sizeof(**views));
        (*views)[segment->frozen_count++] =
            (struct frozen){.pblk = buffer->index, .copy = buffer, .is_new = buffer->is_new};
    }
    segment->frozen = must_alloc(segment->frozen_count * sizeof(*segment->frozen));
    for (size_t i = 0; i < segment->frozen_count; i++)
        segment->frozen[i] = &(*views)[i];
}

static void mark_standing(struct transaction *transaction)
{
    while (transaction->standing_buffers < transaction->buffer_count)
        transaction->buffers[transaction->standing_buffers++]->is_new = false;
    transaction->exposes_data = false;
    struct frozen *data;
    TAILQ_FOREACH_REVERSE(data, &transaction->data, frozen_list, running_link)
    {
        if (data->is_standing)
            break;
        data->is_standing = true;
    }
}

/* A kill can end a write between two of the host's pages, which an odd `offset=` may put there. */
static bool can_link_at(const struct journal *journal, uint32_t position)
{
    const struct device *device = journal->log_device;
    uint64_t offset = device->start_bytes + log_offset(journal, position);
    return offset % SMALLEST_PAGE_BYTES + device->lba_bytes <= SMALLEST_PAGE_BYTES;
}

/* -ENOSPC if the segment cannot go at its position. */
static int write_segment(struct commit *segment)
{
    struct journal *journal = segment->journal;
    struct transaction *transaction = segment->transaction;
    size_t most = MAX_STANDING_BYTES / journal->super.block_bytes;
    struct log_half half = log_half_at(journal, journal->head);
    segment->position = journal->head + transaction->standing_blocks;
    if (segment->position + record_blocks(segment) >= min_u64(half.end, half.first + most) ||
        !can_link_at(journal, segment->position))
        return -ENOSPC;

    int err = record_extend(segment, &transaction->standing_sum, transaction->standing_blocks > 0);
    transaction->standing_blocks = segment->position - journal->head;
    COUNT(standing_blocks, segment->frozen_count);
    return err;
}

/* To Linux and e2fsck, "torn at 0" means "not torn". */
static bool log_can_stand(const struct journal *journal)
{
    return log_has_whole_sum(journal) && !log_needs_other_features(journal, has_orphans(journal)) &&
           (uint32_t)journal->running->tid != 0;
}

static int check_buffers(struct journal *journal, const struct transaction *transaction)
{
    for (size_t i = transaction->standing_buffers; i < transaction->buffer_count; i++)
        if (!buffer_is_sound(journal, transaction->buffers[i]))
            return -EUCLEAN;
    return 0;
}

bool standing_update(struct journal *journal)
{
    struct commit segment = {
        .journal = journal, .transaction = journal->running, .is_segment = true};
    if (journal->is_aborted || (has_log(journal) && !log_can_stand(journal)))
        return false;
    if (!standing_is_behind(segment.transaction))
        return true;
    struct frozen *views = NULL;
    gather_changes(&segment, &views);

    pthread_mutex_unlock(&journal->mutex);
    int err = check_buffers(journal, segment.transaction);
    if (!err)
        err = has_log(journal) ? write_segment(&segment) : unlogged_write_in_order(&segment);
    if (err && err != -ENOSPC)
        journal_abort(journal, "a change could not be written");
    free(segment.frozen);
    free(views);
    pthread_mutex_lock(&journal->mutex);

    if (!err)
        mark_standing(segment.transaction);
    return !err;
}

bool standing_can_be_adopted(struct journal *journal)
{
    const struct transaction *running = journal->running;
    size_t blocks = max_u64(running->standing_blocks, running->buffer_count + running->data_count);
    return running->revoke_count == 0 && blocks * journal->super.block_bytes <= MAX_ADOPTED_BYTES &&
           standing_update(journal);
}

int standing_adopt(struct commit *commit)
{
    struct journal *journal = commit->journal;
    commit->log_blocks = commit->transaction->standing_blocks + 1;
    commit->position = journal->head + commit->log_blocks;
    int err = device_flush(journal->device);
    if (!err && journal->log_device != journal->device)
        err = device_flush(journal->log_device);
    COUNT(commits_one_write, !err);
    return err;
}
