#include "file/writeback.h"

#include "base/log.h"

/* Writers to the file wait while a step runs. */
#define STEP_BYTES MIB
#define MIN_GROWING_ROOM_BYTES (256 * KIB)

enum {
    /* Under one handle, so well below the smallest transaction. */
    MAX_LOGGED_RUN = 64
};

/* Which way dirty pages go to the device. */
enum route {
    ROUTE_HOME,
    ROUTE_HOME_FUA, /* durable without a FLUSH */
    ROUTE_LOG,
};

struct writeback {
    struct inode *inode;
    struct dirty_sweep sweep;
    enum writeback_reason reason;
};

/* What became of a run of dirty pages. */
struct placement {
    struct extent run;
    enum route route;
    bool changes_inode;
    bool is_logged;
    struct transaction *ordered_with;
};

static bool has_times_to_store(const struct writeback *writeback)
{
    bool wants_times =
        writeback->reason == WRITEBACK_ALL || writeback->reason == WRITEBACK_FOR_FSYNC;
    return wants_times && writeback->inode->has_stale_times;
}

/* For the file as a whole. A run may still have to be logged: see settle_route(). */
static enum route choose_route(const struct writeback *writeback)
{
    struct inode *inode = writeback->inode;
    const struct data_policy *policy = &files_of(inode)->policy;
    if (policy->logs_all_data)
        return ROUTE_LOG;
    bool is_fsync = writeback->reason == WRITEBACK_FOR_FSYNC;
    if (!(is_fsync || writeback->reason == WRITEBACK_FOR_FDATASYNC) || !policy->syncs_in_one_write)
        return ROUTE_HOME;

    size_t small_pages = SMALL_SYNC_BYTES >> inode->volume->geometry.block_shift;
    struct dirty_survey dirty = pages_survey(&inode->pages, small_pages + 1);
    /* Earlier writes need a FLUSH in any case, which then covers these too. */
    if (dirty.pages > small_pages || dirty.has_writeback ||
        !device_is_flushed(inode->volume->device, inode->flush_ticket))
        return ROUTE_HOME;

    bool needs_commit =
        is_fsync || dirty.reserved.tree_blocks > 0 || inode->size != inode->record.disk_size;
    if (needs_commit)
        return ROUTE_LOG;
    return dirty.runs == 1 ? ROUTE_HOME_FUA : ROUTE_HOME;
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
    file_release_space(inode, reserved);
    notify_waiters(in_flight_progress(files_of(inode)));
}

/* Room for the rest of what is dirty; and for an open file that has grown before, for more. */
static uint32_t growing_room(const struct inode *inode, uint32_t count)
{
    if (files_of(inode)->policy.places_each_block)
        return 0;
    const struct geometry *geometry = &inode->volume->geometry;
    uint64_t delayed_blocks = as_file(inode)->delayed_blocks;
    uint64_t room = delayed_blocks - min_u64(delayed_blocks, count);
    if (as_file(inode)->writers > 0 && inode->record.disk_size > 0)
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
        else if (!files_of(writeback->inode)->policy.logs_new_data)
            placement->ordered_with = journal_order_data(&handle);
    }
    return placement->changes_inode ? inode_store_and_stop(&handle, inode, err)
                                    : journal_stop(&handle, err);
}

/* The zeros after a file's end count as new, since a larger size would show them. */
static bool holds_new_data(const struct inode *inode, const struct extent *run)
{
    uint64_t end = (uint64_t)extent_end(run) << inode->volume->geometry.block_shift;
    return run->state != EXTENT_WRITTEN || end > inode->record.disk_size;
}

/* Replay would undo a write in place to a live block. A free cluster has none. */
static int settle_route(const struct writeback *writeback, struct placement *placement)
{
    struct journal *journal = writeback->inode->volume->journal;
    struct extent *run = &placement->run;
    bool has_blocks = run->state != EXTENT_HOLE;
    int err = !has_blocks && writeback->inode->volume->geometry.cluster_shift > 0
                  ? map_fit_hole(&writeback->inode->map, run, &has_blocks)
                  : 0;
    if (files_of(writeback->inode)->policy.logs_new_data && holds_new_data(writeback->inode, run))
        placement->route = ROUTE_LOG;
    if (placement->route != ROUTE_LOG && has_blocks &&
        journal_data_is_live(journal, run->pblk, &run->length))
        placement->route = ROUTE_LOG;
    if (placement->route == ROUTE_LOG)
        run->length = min_u64(run->length, MAX_LOGGED_RUN);
    return err;
}

/* Returns how many of the pages it dealt with. */
static uint32_t write_run(const struct writeback *writeback, enum route route, uint32_t lblk,
                          uint32_t count)
{
    struct inode *inode = writeback->inode;
    struct journal *journal = inode->volume->journal;
    struct placement placement = {.route = route};
    struct extent *run = &placement.run;
    bool exposes = false;
    int err = journal_is_aborted(journal) ? -EROFS : map_lookup(&inode->map, lblk, run);
    run->lblk = lblk;
    run->length = err ? count : min_u64(run->length, count);
    if (!err && run->state != EXTENT_WRITTEN && files_of(inode)->policy.places_each_block)
        run->length = 1;
    if (!err)
        err = settle_route(writeback, &placement);
    if (!err) {
        exposes = run->state != EXTENT_WRITTEN || size_after(inode, run) != inode->record.disk_size;
        placement.changes_inode = exposes || has_times_to_store(writeback);
        if (placement.changes_inode || placement.route == ROUTE_LOG)
            err = place_under_handle(writeback, &placement);
    }
    if (err && log_allowed())
        log_line("%s: lost %" PRIu32 " blocks written to inode %" PRIu32 ": %s",
                 inode->volume->device->path, run->length, inode->ino, strerror(-err));
    /* A failure after logging has aborted the journal, which fsync reports. */
    if (!placement.is_logged)
        in_flight_submit(&(struct data_write){
            .inode = inode,
            .run = *run,
            .op = placement.route == ROUTE_HOME_FUA ? IO_WRITE_FUA : IO_WRITE,
            .ordered_with = placement.ordered_with,
            .is_exposed = exposes && placement.ordered_with,
            .is_overwrite = !exposes,
            .error = err,
        });
    return run->length;
}

static void store_times(struct inode *inode)
{
    struct handle handle;
    if (journal_start(inode->volume->journal, INODE_STORE_CREDITS, &handle) == 0)
        inode_store_and_stop(&handle, inode, 0);
    inode->has_stale_times = false; /* a failure has aborted the journal */
}

/*
 * What was appended to the stored size's last block goes before anything raises that size. Written
 * later, it would pass for an overwrite, which no commit waits for.
 */
static void write_stored_tail(const struct writeback *writeback, enum route route)
{
    struct inode *inode = writeback->inode;
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    uint32_t tail = inode->record.disk_size / block_bytes;
    if (inode->record.disk_size % block_bytes == 0 || inode->size == inode->record.disk_size ||
        tail >= writeback->sweep.next)
        return;
    struct dirty_sweep sweep = pages_begin_sweep(&inode->pages, tail, tail + 1);
    if (pages_find_dirty(&inode->pages, &sweep, 1))
        write_run(writeback, route, tail, 1);
}

/* True if there is more. */
static bool write_step(struct writeback *writeback)
{
    struct inode *inode = writeback->inode;
    ASSERT_INODE_LOCKED(inode);
    lock_exclusive(&as_file(inode)->writeback_lock, RANK_WRITEBACK);
    enum route route = choose_route(writeback);
    write_stored_tail(writeback, route);
    size_t budget = STEP_BYTES >> inode->volume->geometry.block_shift;
    size_t count;
    while (budget > 0 && (count = pages_find_dirty(&inode->pages, &writeback->sweep, budget))) {
        count = write_run(writeback, route, writeback->sweep.next, count);
        writeback->sweep.next += count;
        budget -= count;
    }
    bool has_more = budget == 0 && writeback->sweep.next < writeback->sweep.end;
    if (!has_more && has_times_to_store(writeback))
        store_times(inode);
    unlock(&as_file(inode)->writeback_lock, RANK_WRITEBACK);
    return has_more;
}

void writeback_range(struct inode *inode, uint32_t first, uint32_t end,
                     enum writeback_reason reason)
{
    struct writeback writeback = {inode, pages_begin_sweep(&inode->pages, first, end), reason};
    for (;;) {
        inode_lock_shared(inode);
        bool has_more = write_step(&writeback);
        inode_unlock(inode);
        if (!has_more)
            return;
        fiber_yield();
        in_flight_wait_for_room(files_of(inode));
    }
}

int writeback_range_locked(struct inode *inode, uint32_t first, uint32_t end)
{
    unsigned errors_before = as_file(inode)->write_errors;
    struct writeback writeback = {inode, pages_begin_sweep(&inode->pages, first, end),
                                  WRITEBACK_DATA};
    while (write_step(&writeback))
        continue;
    return as_file(inode)->write_errors == errors_before ? 0 : -EIO;
}

int writeback_stored_tail_locked(struct inode *inode)
{
    return writeback_range_locked(inode, LBLK_END, LBLK_END);
}

bool writeback_is_needed(struct inode *inode)
{
    ASSERT_INODE_LOCKED(inode);
    lock_shared(&as_file(inode)->writeback_lock, RANK_WRITEBACK);
    bool is_needed = inode->has_stale_times || pages_survey(&inode->pages, 1).pages > 0;
    unlock(&as_file(inode)->writeback_lock, RANK_WRITEBACK);
    return is_needed;
}

void writeback_cancel(struct inode *inode, uint32_t first, uint32_t end)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    struct cache *cache = inode->volume->cache;
    pages_wait_writeback(&inode->pages, first, end);
    file_release_space(inode, pages_cancel_dirty(cache, &inode->pages, first, end));
    pages_drop(cache, &inode->pages, first, end);
    notify_waiters(in_flight_progress(files_of(inode)));
}
