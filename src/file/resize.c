/* Truncate and fallocate. */
#include "file/file.h"

#include "inode/inline.h"
#include "inode/orphan.h"

#include <fcntl.h>

/* After this, whatever stores the inode commits only once the block is durable. */
static int write_block_now(struct flusher *flusher, struct inode *inode, uint64_t offset)
{
    uint32_t lblk = offset >> inode->volume->geometry.block_shift;
    unsigned errors_before = inode->write_errors;
    writeback_range_locked(flusher, inode, lblk, lblk + 1);
    pages_wait_writeback(inode->volume->cache, &inode->pages, lblk, lblk + 1);
    return inode->write_errors == errors_before ? 0 : -EIO;
}

static int zero_on_disk(struct flusher *flusher, struct inode *inode, uint64_t from, uint64_t to)
{
    bool disk_is_stale;
    int err = file_zero_within_block(flusher, inode, from, to, &disk_is_stale);
    return err || !disk_is_stale ? err : write_block_now(flusher, inode, from);
}

/* A crash can leave bytes past the end, which growth must not bring back. */
static int zero_tail(struct flusher *flusher, struct inode *inode)
{
    return zero_on_disk(flusher, inode, inode->size,
                        round_up(inode->size, inode->volume->geometry.block_bytes));
}

/* The orphan record lets a mount after a crash finish what may take many transactions. */
static int free_past_end(struct handle *handle, struct inode *inode, uint32_t first)
{
    struct extent run = {.lblk = LBLK_END};
    int err = first < LBLK_END ? map_lookup(&inode->map, first, &run) : 0;
    if (!err && (run.state != EXTENT_HOLE || extent_end(&run) != LBLK_END)) {
        err = orphan_add(handle, inode);
        if (!err)
            err = inode_free_blocks(handle, inode, first, LBLK_END);
        if (!err)
            err = inode_renew(handle, inode, ORPHAN_CREDITS);
    }
    handle->has_changes = true; /* the size has, in this transaction or an earlier one */
    return err || inode->record.links == 0 ? err : orphan_remove(handle, inode);
}

static int shrink(struct flusher *flusher, struct inode *inode, uint64_t size)
{
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    uint32_t first = div_round_up(size, block_bytes);
    bool tail_is_stale;
    int err =
        file_zero_within_block(flusher, inode, size, (uint64_t)first * block_bytes, &tail_is_stale);
    if (err)
        return err;
    flusher_drop_pages(flusher, inode, first, LBLK_END);

    struct handle handle;
    err = journal_start(inode->volume->journal, ORPHAN_CREDITS + 2 * MAP_STEP_CREDITS, &handle);
    if (err)
        return err;
    inode->was_emptied |= size == 0 && inode->size > 0;
    inode->size = inode->record.disk_size = size;
    err = inode_store_and_stop(&handle, inode, free_past_end(&handle, inode, first));
    if (err || !tail_is_stale)
        return err;
    /* Zeros that reached the disk before the size would be in neither the old file nor the new. */
    err = journal_commit(inode->volume->journal, inode->sync_tid);
    return err ? err : write_block_now(flusher, inode, size);
}

int file_truncate(struct flusher *flusher, struct inode *inode, uint64_t size)
{
    if (inode_is_inline(inode) && size > 0 && size <= inode->size)
        return file_shrink_inline(inode, size);
    int err = file_end_inline(inode, size > 0, SPACE_ROOT);
    if (err)
        return err;
    if (size <= inode->size)
        return shrink(flusher, inode, size);
    if (size > map_max_bytes(&inode->map))
        return -EFBIG;
    struct handle handle;
    err = zero_tail(flusher, inode);
    if (!err)
        err = journal_start(inode->volume->journal, INODE_STORE_CREDITS, &handle);
    if (err)
        return err;
    inode->size = inode->record.disk_size = size;
    return inode_store_and_stop(&handle, inode, 0);
}

struct allocation {
    struct flusher *flusher;
    struct inode *inode;
    uint64_t from;
    uint64_t to;
    bool may_grow;
    enum space_class reach;
};

/* Zeroes the partial blocks at both ends and drops the pages between, which it returns. */
static int clear_cached(const struct allocation *allocation, uint32_t *first, uint32_t *end)
{
    uint32_t block_bytes = allocation->inode->volume->geometry.block_bytes;
    uint64_t head_end = min_u64(round_up(allocation->from, block_bytes), allocation->to);
    uint64_t tail_start = max_u64(allocation->to / block_bytes * block_bytes, head_end);
    *first = div_round_up(head_end, block_bytes);
    *end = max_u64(tail_start / block_bytes, *first);
    int err = zero_on_disk(allocation->flusher, allocation->inode, allocation->from, head_end);
    if (!err)
        err = zero_on_disk(allocation->flusher, allocation->inode, tail_start, allocation->to);
    if (!err)
        flusher_drop_pages(allocation->flusher, allocation->inode, *first, *end);
    return err;
}

static int fill_blocks(struct handle *handle, const struct allocation *allocation,
                       enum fill_kind kind, uint32_t first, uint32_t end)
{
    struct inode *inode = allocation->inode;
    while (first < end) {
        struct extent done;
        int err = inode_renew(handle, inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_fill(handle, &inode->map,
                           &(struct fill){kind, first, end - first, 0, allocation->reach}, &done);
        if (err)
            return err;
        first += done.length;
        uint64_t reached =
            min_u64((uint64_t)first << inode->volume->geometry.block_shift, allocation->to);
        if (allocation->may_grow && reached > inode->size)
            inode->size = inode->record.disk_size = reached;
    }
    return 0;
}

static int punch(const struct allocation *allocation)
{
    struct inode *inode = allocation->inode;
    uint32_t first;
    uint32_t end;
    struct handle handle;
    int err = clear_cached(allocation, &first, &end);
    if (!err)
        err = journal_start(inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle);
    if (err)
        return err;
    return inode_store_and_stop(&handle, inode, inode_free_blocks(&handle, inode, first, end));
}

static int allocate(const struct allocation *allocation, bool zeroes)
{
    struct inode *inode = allocation->inode;
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    uint32_t first = allocation->from / block_bytes;
    uint32_t end = div_round_up(allocation->to, block_bytes);
    uint32_t zero_first = 0;
    uint32_t zero_end = 0;

    int err = zeroes ? clear_cached(allocation, &zero_first, &zero_end) : 0;
    if (!err && allocation->may_grow && allocation->to > inode->size)
        err = zero_tail(allocation->flusher, inode);

    struct handle handle;
    if (!err)
        err = journal_start(inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle);
    if (err)
        return err;
    err = fill_blocks(&handle, allocation, FILL_ZEROED, zero_first, zero_end);
    if (!err)
        err = fill_blocks(&handle, allocation, FILL_ALLOCATED, first, end);
    return inode_store_and_stop(&handle, inode, err);
}

int file_allocate(struct flusher *flusher, struct inode *inode, int mode, uint64_t offset,
                  uint64_t bytes, enum space_class reach)
{
    const struct geometry *geometry = &inode->volume->geometry;
    struct allocation allocation = {
        flusher, inode, offset, offset + bytes, !(mode & FALLOC_FL_KEEP_SIZE), reach};
    int err = file_end_inline(inode, true, reach);
    if (err)
        return err;
    if (mode == (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)) {
        /* As in ext4, blocks preallocated past the end stay. */
        allocation.to = min_u64(allocation.to, round_up(inode->size, geometry->block_bytes));
        if (offset >= inode->size)
            return 0;
    } else if ((mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_ZERO_RANGE)) ||
               inode->map.kind != MAP_EXTENTS) {
        return -EOPNOTSUPP;
    } else if (allocation.to > geometry->max_file_bytes) {
        return -EFBIG;
    }
    /*
     * Dirty pages in the range go first: they may carry the file's size to the disk, and their
     * reservations hold only while their blocks' states stay the same.
     */
    err = writeback_range_locked(flusher, inode, offset >> geometry->block_shift,
                                 div_round_up(allocation.to, geometry->block_bytes));
    if (err)
        return err;
    return mode & FALLOC_FL_PUNCH_HOLE ? punch(&allocation)
                                       : allocate(&allocation, mode & FALLOC_FL_ZERO_RANGE);
}
