#include "file/writeback.h"

#include "base/log.h"

/* Writers to the file wait while a step runs. */
#define STEP_BYTES (4 * MIB)
#define MIN_GROWING_ROOM_BYTES (256 * KIB)

struct writeback writeback_of(struct flusher *flusher, struct inode *inode, uint32_t first,
                              uint32_t end, bool stores_times)
{
    uint64_t dirty_end = pages_dirty_end(inode->volume->cache, &inode->pages);
    return (struct writeback){flusher, inode, first, min_u64(end, dirty_end), stores_times};
}

static void job_done(struct io_batch *batch)
{
    struct write_job *job = CONTAINER_OF(batch, struct write_job, batch);
    struct volume *volume = job->flusher->volume;
    struct inode *inode = job->inode;
    if (batch->error) {
        inode->write_errors++;
        /* Committing would show whatever the blocks held before. */
        if (job->is_exposed)
            journal_abort(volume->journal, "new file data could not be written");
        flusher_note_loss(job->flusher, inode);
    }
    /* Jobs end on several workers, and a later ticket must not be replaced by an earlier one. */
    uint64_t ticket = device_flush_ticket(volume->device);
    uint64_t seen = inode->flush_ticket;
    while (seen < ticket && !atomic_compare_exchange_weak(&inode->flush_ticket, &seen, ticket))
        continue;

    /* The inode may be gone after this. */
    pages_end_writeback(volume->cache, job->pages, job->count, !batch->error);
    if (job->ordered_with)
        journal_data_done(volume->journal, job->ordered_with);
    flusher_job_ends(job->flusher, job);
    free(job);
}

/* What became of a run of dirty pages. */
struct placement {
    struct extent run;
    struct transaction *ordered_with;
    bool is_exposed;
    int error;
};

static void submit(const struct writeback *writeback, const struct placement *placement)
{
    struct inode *inode = writeback->inode;
    struct volume *volume = inode->volume;
    const struct extent *run = &placement->run;
    struct write_job *job = must_alloc(sizeof(*job) + run->length * sizeof(*job->pages));
    *job = (struct write_job){
        .flusher = writeback->flusher,
        .inode = inode,
        .ordered_with = placement->ordered_with,
        .is_exposed = placement->is_exposed,
        .count = run->length,
    };
    flusher_job_begins(job->flusher, job);
    pages_begin_writeback(volume->cache, &inode->pages, run->lblk, run->length, job->pages);

    uint32_t block_bytes = volume->geometry.block_bytes;
    struct reservation reserved = {0};
    io_batch_begin(&job->batch, volume->device, IO_WRITE);
    job->batch.error = placement->error;
    for (size_t i = 0; i < job->count; i++) {
        reservation_add_page(&reserved, job->pages[i]);
        if (!placement->error)
            io_batch_add(&job->batch, (run->pblk + i) * block_bytes, job->pages[i]->data,
                         block_bytes);
    }
    io_batch_detach(&job->batch, job_done);
    if (reserved.tree_blocks > 0)
        flusher_release(writeback->flusher, inode, reserved);
}

/* Room for the rest of what is dirty; and for an open file that has grown before, for more. */
static uint32_t growing_room(const struct inode *inode, uint32_t count)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint64_t room = inode->delayed_blocks - min_u64(inode->delayed_blocks, count);
    if (inode->writers > 0 && inode->record.disk_size > 0)
        room += max_u64(2 * inode->size, MIN_GROWING_ROOM_BYTES) >> geometry->block_shift;
    return min_u64(room, geometry->blocks_per_group / 2);
}

static uint64_t size_after(const struct inode *inode, const struct extent *run)
{
    uint64_t end = (uint64_t)extent_end(run) << inode->volume->geometry.block_shift;
    return max_u64(inode->record.disk_size, min_u64(inode->size, end));
}

/* The map, the size and the wait for the data all go into one transaction. */
static int place_under_handle(struct inode *inode, struct placement *placement)
{
    struct extent *run = &placement->run;
    struct handle handle;
    int err = journal_start(inode->volume->journal, MAP_STEP_CREDITS, &handle);
    if (err)
        return err;
    if (run->state != EXTENT_WRITTEN) {
        struct fill fill = {FILL_WRITTEN, run->lblk, run->length, growing_room(inode, run->length),
                            SPACE_PROMISED};
        struct extent done;
        err = map_fill(&handle, &inode->map, &fill, &done);
        if (!err)
            *run = done;
    }
    if (!err) {
        inode->record.disk_size = size_after(inode, run);
        placement->ordered_with = journal_order_data(&handle);
    }
    return inode_store_and_stop(&handle, inode, err);
}

/* Returns how many of the pages it dealt with. */
static uint32_t write_run(const struct writeback *writeback, uint32_t lblk, uint32_t count)
{
    struct inode *inode = writeback->inode;
    struct placement placement = {0};
    struct extent *run = &placement.run;
    int err =
        journal_is_aborted(inode->volume->journal) ? -EROFS : map_lookup(&inode->map, lblk, run);
    run->lblk = lblk;
    run->length = err ? count : min_u64(run->length, count);
    if (!err) {
        bool exposes =
            run->state != EXTENT_WRITTEN || size_after(inode, run) != inode->record.disk_size;
        if (exposes || (writeback->stores_times && inode->has_stale_times))
            err = place_under_handle(inode, &placement);
        placement.is_exposed = exposes && placement.ordered_with;
    }
    if (err && log_allowed())
        log_line("%s: lost %" PRIu32 " blocks written to inode %" PRIu32 ": %s",
                 inode->volume->device->path, run->length, inode->ino, strerror(-err));
    placement.error = err;
    submit(writeback, &placement);
    return run->length;
}

static void store_times(struct inode *inode)
{
    struct handle handle;
    if (journal_start(inode->volume->journal, INODE_STORE_CREDITS, &handle) == 0)
        inode_store_and_stop(&handle, inode, 0);
    inode->has_stale_times = false; /* a failure has aborted the journal */
}

static bool step_locked(struct writeback *writeback)
{
    struct inode *inode = writeback->inode;
    size_t budget = STEP_BYTES >> inode->volume->geometry.block_shift;
    lock_exclusive(&inode->writeback_lock, RANK_WRITEBACK);
    size_t count;
    while (budget > 0 && (count = pages_find_dirty(inode->volume->cache, &inode->pages,
                                                   &writeback->next, writeback->end, budget))) {
        count = write_run(writeback, writeback->next, count);
        writeback->next += count;
        budget -= count;
    }
    bool has_more = budget == 0;
    if (!has_more && writeback->stores_times && inode->has_stale_times)
        store_times(inode);
    unlock(&inode->writeback_lock, RANK_WRITEBACK);
    return has_more;
}

bool writeback_step(struct writeback *writeback)
{
    inode_lock_shared(writeback->inode);
    bool has_more = step_locked(writeback);
    inode_unlock(writeback->inode);
    return has_more;
}

void writeback_range(struct flusher *flusher, struct inode *inode, uint32_t first, uint32_t end,
                     bool stores_times)
{
    struct writeback writeback = writeback_of(flusher, inode, first, end, stores_times);
    while (writeback_step(&writeback))
        continue;
}

int writeback_range_locked(struct flusher *flusher, struct inode *inode, uint32_t first,
                           uint32_t end)
{
    unsigned errors_before = inode->write_errors;
    struct writeback writeback = writeback_of(flusher, inode, first, end, false);
    while (step_locked(&writeback))
        continue;
    return inode->write_errors == errors_before ? 0 : -EIO;
}

bool writeback_is_needed(struct inode *inode)
{
    lock_shared(&inode->writeback_lock, RANK_WRITEBACK);
    bool is_needed =
        inode->has_stale_times || pages_dirty_end(inode->volume->cache, &inode->pages) > 0;
    unlock(&inode->writeback_lock, RANK_WRITEBACK);
    return is_needed;
}

int writeback_flush(struct volume *volume, uint64_t ticket)
{
    int err = device_flush_through(volume->device, ticket);
    if (err)
        journal_abort(volume->journal, "a flush failed");
    return err;
}
