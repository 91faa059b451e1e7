#include "file/writeback.h"

#include "base/log.h"

#define MIN_GROWING_ROOM_BYTES (256 * KIB)

enum {
    /* Under one handle, so well below the smallest transaction. */
    MAX_LOGGED_RUN = 64
};

struct writeback writeback_of(struct flusher *flusher, struct inode *inode, uint32_t first,
                              uint32_t end, enum writeback_reason reason)
{
    uint64_t dirty_end = pages_dirty_end(inode->volume->cache, &inode->pages);
    return (struct writeback){flusher, inode, first, min_u64(end, dirty_end), reason};
}

static bool has_times_to_store(const struct writeback *writeback)
{
    bool wants_times =
        writeback->reason == WRITEBACK_ALL || writeback->reason == WRITEBACK_FOR_FSYNC;
    return wants_times && writeback->inode->has_stale_times;
}

static void note_unflushed_write(struct inode *inode)
{
    /* Jobs end on several workers, and a later ticket must not be replaced by an earlier one. */
    uint64_t ticket = device_flush_ticket(inode->volume->device);
    uint64_t seen = inode->flush_ticket;
    while (seen < ticket && !atomic_compare_exchange_weak(&inode->flush_ticket, &seen, ticket))
        continue;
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
    if (batch->op != IO_WRITE_FUA)
        note_unflushed_write(inode);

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
    enum route route;
    bool changes_inode;
    bool is_logged;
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
    io_batch_begin(&job->batch, volume->device,
                   placement->route == ROUTE_HOME_FUA ? IO_WRITE_FUA : IO_WRITE);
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

/* The pages are clean at once: the journal answers for their blocks from here on. */
static void log_run(const struct writeback *writeback, struct handle *handle,
                    const struct extent *run)
{
    struct inode *inode = writeback->inode;
    struct cache *cache = inode->volume->cache;
    struct page *pages[MAX_LOGGED_RUN];
    struct reservation reserved = {0};
    pages_begin_writeback(cache, &inode->pages, run->lblk, run->length, pages);
    for (size_t i = 0; i < run->length; i++) {
        reservation_add_page(&reserved, pages[i]);
        journal_log_data(handle, run->pblk + i, pages[i]->data);
    }
    inode->sync_tid = inode->datasync_tid = handle->tid;
    pages_end_writeback(cache, pages, run->length, true);
    if (reserved.tree_blocks > 0)
        flusher_release(writeback->flusher, inode, reserved);
    flusher_note_progress(writeback->flusher);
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

/* The map, the size and the data, or the wait for it, all go into one transaction. */
static int place_under_handle(const struct writeback *writeback, struct placement *placement)
{
    struct inode *inode = writeback->inode;
    struct extent *run = &placement->run;
    bool logs = placement->route == ROUTE_LOG;
    struct handle handle;
    int err =
        journal_start(inode->volume->journal, MAP_STEP_CREDITS + (logs ? run->length : 0), &handle);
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
        placement->is_logged = logs;
        if (logs)
            log_run(writeback, &handle, run);
        else
            placement->ordered_with = journal_order_data(&handle);
    }
    return placement->changes_inode ? inode_store_and_stop(&handle, inode, err)
                                    : journal_stop(&handle, err);
}

/* Replay would undo a write in place to a live block. A free block is never live. */
static void settle_route(struct journal *journal, struct placement *placement)
{
    struct extent *run = &placement->run;
    if (placement->route != ROUTE_LOG && run->state != EXTENT_HOLE &&
        journal_data_is_live(journal, run->pblk, &run->length))
        placement->route = ROUTE_LOG;
    if (placement->route == ROUTE_LOG)
        run->length = min_u64(run->length, MAX_LOGGED_RUN);
}

/* Returns how many of the pages it dealt with. */
static uint32_t write_run(const struct writeback *writeback, enum route route, uint32_t lblk,
                          uint32_t count)
{
    struct inode *inode = writeback->inode;
    struct journal *journal = inode->volume->journal;
    struct placement placement = {.route = route};
    struct extent *run = &placement.run;
    int err = journal_is_aborted(journal) ? -EROFS : map_lookup(&inode->map, lblk, run);
    run->lblk = lblk;
    run->length = err ? count : min_u64(run->length, count);
    if (!err) {
        settle_route(journal, &placement);
        bool exposes =
            run->state != EXTENT_WRITTEN || size_after(inode, run) != inode->record.disk_size;
        placement.changes_inode = exposes || has_times_to_store(writeback);
        if (placement.changes_inode || placement.route == ROUTE_LOG)
            err = place_under_handle(writeback, &placement);
        placement.is_exposed = exposes && placement.ordered_with;
    }
    if (err && log_allowed())
        log_line("%s: lost %" PRIu32 " blocks written to inode %" PRIu32 ": %s",
                 inode->volume->device->path, run->length, inode->ino, strerror(-err));
    placement.error = err;
    /* A failure after logging has aborted the journal, which fsync reports. */
    if (!placement.is_logged)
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
    size_t budget =
        pace_step_bytes(&writeback->flusher->pace) >> inode->volume->geometry.block_shift;
    lock_exclusive(&inode->writeback_lock, RANK_WRITEBACK);
    enum route route = route_choose(writeback->flusher, inode, writeback->reason);
    size_t count;
    while (budget > 0 && (count = pages_find_dirty(inode->volume->cache, &inode->pages,
                                                   &writeback->next, writeback->end, budget))) {
        count = write_run(writeback, route, writeback->next, count);
        writeback->next += count;
        budget -= count;
    }
    bool has_more = budget == 0;
    if (!has_more && has_times_to_store(writeback))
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
                     enum writeback_reason reason)
{
    struct writeback writeback = writeback_of(flusher, inode, first, end, reason);
    while (writeback_step(&writeback))
        flusher_wait_for_turn(flusher);
}

int writeback_range_locked(struct flusher *flusher, struct inode *inode, uint32_t first,
                           uint32_t end)
{
    unsigned errors_before = inode->write_errors;
    struct writeback writeback = writeback_of(flusher, inode, first, end, WRITEBACK_DATA);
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
