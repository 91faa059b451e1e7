/* The commit on a volume without a journal: first what is pointed to, and then what points to it.
 */
#include "journal/internal.h"

/* Returns whether there were any such blocks, or an error. */
static int write_home(struct commit *commit, bool new_ones)
{
    struct journal *journal = commit->journal;
    uint32_t block_bytes = journal->super.block_bytes;
    struct io_batch batch;
    io_batch_begin(&batch, journal->device, IO_WRITE);
    bool has_any = false;
    for (size_t i = 0; i < commit->frozen_count; i++) {
        const struct frozen *frozen = commit->frozen[i];
        if (frozen->is_new == new_ones) {
            io_batch_add(&batch, frozen->pblk * block_bytes, frozen->copy->data, block_bytes);
            has_any = true;
        }
    }
    int err = io_batch_wait(&batch);
    return err ? err : has_any;
}

static int compare_places(const void *a, const void *b)
{
    return compare_frozen(*(struct frozen *const *)a, *(struct frozen *const *)b);
}

int unlogged_write_in_order(struct commit *commit)
{
    struct journal *journal = commit->journal;
    struct device *device = journal->device;
    struct transaction *transaction = commit->transaction;
    qsort(commit->frozen, commit->frozen_count, sizeof(*commit->frozen), compare_places);
    int result = write_home(commit, true);
    transaction_wait_for_data(journal, transaction);
    if (result > 0)
        result = device_flush(device);
    else if (result == 0 && transaction->exposes_data)
        result = device_flush_through(device, transaction->flush_ticket);
    if (result == 0 && !journal->is_aborted)
        result = write_home(commit, false);
    return result < 0 || journal->is_aborted ? -EIO : 0;
}

int unlogged_write(struct commit *commit)
{
    int err = unlogged_write_in_order(commit);
    return err ? err : device_flush(commit->journal->device);
}
