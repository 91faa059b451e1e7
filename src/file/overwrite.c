/*
 * The direct overwrite, as databases make it: from the request's buffer to blocks that the file
 * already has. It needs no page, no handle and no exclusive lock but that of its range.
 */
#include "file/file.h"

enum {
    MAX_PAGES = MAX_READ_BYTES / EXT2_MIN_BLOCK_SIZE
};

/* Drops the clean pages, which are about to be stale. False if any is not yet written. */
static bool clear_cache(struct inode *inode, uint32_t first, uint32_t count)
{
    struct cache *cache = inode->volume->cache;
    struct page *pages[MAX_PAGES];
    pages_find(cache, &inode->pages, first, count, pages);
    bool has_any = false;
    bool are_clean = true;
    for (uint32_t i = 0; i < count; i++) {
        has_any |= pages[i] != NULL;
        are_clean &= !pages[i] || pages[i]->state == PAGE_CLEAN;
    }
    pages_put(cache, pages, count);
    if (has_any && are_clean)
        pages_drop(cache, &inode->pages, first, first + count);
    return are_clean;
}

bool file_plan_overwrite(struct inode *inode, const struct file_write *write, uint64_t size,
                         struct overwrite *plan)
{
    ASSERT_RANGE_LOCKED(inode);
    struct volume *volume = inode->volume;
    if (!write->is_direct || files_of(inode)->policy.logs_all_data ||
        write->bytes > MAX_READ_BYTES || write->offset > size ||
        write->bytes > size - write->offset ||
        (write->offset | write->bytes) % volume->geometry.block_bytes != 0 ||
        !device_can_use_buffer(volume->device, write->data))
        return false;
    uint32_t lblk = write->offset >> volume->geometry.block_shift;
    uint32_t end = lblk + (write->bytes >> volume->geometry.block_shift);
    /* First: only writeback of a dirty page could change what is looked up below. */
    if (!clear_cache(inode, lblk, end - lblk))
        return false;

    for (plan->count = 0; lblk < end; plan->count++) {
        struct extent *run = &plan->runs[plan->count];
        if (plan->count == MAX_OVERWRITTEN_RUNS || map_lookup(&inode->map, lblk, run) != 0 ||
            run->state != EXTENT_WRITTEN)
            return false;
        run->length = min_u64(run->length, end - lblk);
        /* Replay would undo a write in place to a block that is live in the log. */
        if (journal_data_is_live(volume->journal, run->pblk, &run->length))
            return false;
        lblk += run->length;
    }
    return true;
}

void file_overwrite(struct inode *inode, struct file_write *write, const struct overwrite *plan,
                    enum writeback_reason reason)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    bool needs_no_flush = reason == WRITEBACK_FOR_FDATASYNC &&
                          files_of(inode)->policy.syncs_in_one_write && plan->count == 1 &&
                          write->bytes <= SMALL_SYNC_BYTES;
    enum io_op op = needs_no_flush ? IO_WRITE_FUA : IO_WRITE;
    struct io_batch batch;
    io_batch_begin(&batch, inode->volume->device, op);
    for (const struct extent *run = plan->runs; run < plan->runs + plan->count; run++) {
        size_t bytes = (size_t)run->length << shift;
        io_batch_add(&batch, run->pblk << shift, write->data, bytes);
        file_write_advance(write, bytes);
    }
    in_flight_note_result(inode, op, io_batch_wait(&batch));
}
