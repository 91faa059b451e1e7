/*
 * Truncate and fallocate. A long one goes in turns, each with a handle of its own. Between them it
 * lets go of the inode's lock, so that only those who need the file's contents wait for it.
 */
#include "file/file.h"

#include "inode/inline.h"
#include "inode/orphan.h"

#include <fcntl.h>

enum {
    /*
     * e2fsck 1.47.0 drops the xattr block of a file whose truncation it finishes. So such a file
     * gets so many turns under one handle, which is still too short a time to hold up others.
     */
    TURNS_WITH_XATTR_BLOCK = 16
};

/* After this, whatever stores the inode commits only once the block is durable. */
static int write_block_now(struct inode *inode, uint64_t offset)
{
    uint32_t lblk = offset >> inode->volume->geometry.block_shift;
    unsigned errors_before = as_file(inode)->write_errors;
    writeback_range_locked(inode, lblk, lblk + 1);
    pages_wait_writeback(&inode->pages, lblk, lblk + 1);
    return as_file(inode)->write_errors == errors_before ? 0 : -EIO;
}

static int zero_on_disk(struct inode *inode, uint64_t from, uint64_t to)
{
    bool disk_is_stale;
    int err = file_zero_within_block(inode, from, to, &disk_is_stale);
    return err || !disk_is_stale ? err : write_block_now(inode, from);
}

/* A crash can leave bytes past the end, which growth must not bring back. */
static int zero_tail(struct inode *inode)
{
    return zero_on_disk(inode, inode->size,
                        round_up(inode->size, inode->volume->geometry.block_bytes));
}

static void let_others_in(struct inode *inode)
{
    inode_unlock(inode);
    fiber_yield();
    inode_lock(inode);
}

/* One turn. The orphan record lets a mount after a crash finish what takes many transactions. */
static int free_past_end(struct handle *handle, struct inode *inode, uint32_t *next)
{
    struct extent run = {.lblk = LBLK_END};
    int err = *next < LBLK_END ? map_lookup(&inode->map, *next, &run) : 0;
    if (!err && run.state == EXTENT_HOLE && extent_end(&run) == LBLK_END) {
        *next = LBLK_END;
    } else if (!err) {
        err = orphan_add(handle, inode);
        unsigned turns = inode->record.xattr_pblk ? TURNS_WITH_XATTR_BLOCK : 1;
        while (!err && turns-- > 0)
            err = inode_free_blocks(handle, inode, next, LBLK_END);
        if (!err)
            err = inode_renew(handle, inode, ORPHAN_CREDITS);
    }
    handle->has_changes = true; /* the size has changed, in this transaction or an earlier one */
    return err || *next < LBLK_END || inode->record.links == 0 ? err : orphan_remove(handle, inode);
}

static int shrink_one_turn(struct inode *inode, uint64_t size, uint32_t *next)
{
    struct handle handle;
    int err = journal_start(inode->volume->journal, ORPHAN_CREDITS + 2 * MAP_STEP_CREDITS, &handle);
    if (err)
        return err;
    as_file(inode)->was_emptied |= size == 0 && inode->size > 0;
    inode->size = inode->record.disk_size = size;
    return inode_store_and_stop(&handle, inode, free_past_end(&handle, inode, next));
}

/* Zeros that reached the disk before the size would be in neither the old file nor the new. */
static int write_tail_after_size(struct inode *inode)
{
    int err = journal_commit(inode->volume->journal, inode->sync_tid);
    return err ? err : write_block_now(inode, inode->size);
}

static int shrink(struct inode *inode, uint64_t size)
{
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    uint32_t next = div_round_up(size, block_bytes);
    /* An orphan may be encrypted. Zeros in its last block would garble the bytes before them. */
    uint64_t tail_end = has_flags(inode, EXT4_ENCRYPT_FL) ? size : (uint64_t)next * block_bytes;
    bool tail_is_stale;
    int err = file_zero_within_block(inode, size, tail_end, &tail_is_stale);
    if (err)
        return err;
    writeback_cancel(inode, next, LBLK_END);

    err = shrink_one_turn(inode, size, &next);
    /* Before the inode is unlocked, when another fiber might write the tail back. */
    int tail_err = !err && tail_is_stale ? write_tail_after_size(inode) : 0;
    while (!err && next < LBLK_END) {
        let_others_in(inode);
        err = shrink_one_turn(inode, size, &next);
    }
    return err ? err : tail_err;
}

int file_truncate(struct inode *inode, uint64_t size)
{
    ASSERT_WHOLE_FILE_LOCKED(inode);
    ASSERT_INODE_EXCLUSIVE(inode);
    if (inode_is_inline(inode) && size > 0 && size <= inode->size)
        return file_shrink_inline(inode, size);
    int err = file_end_inline(inode, size > 0, SPACE_ROOT);
    if (!err && size > inode->record.disk_size)
        err = writeback_stored_tail_locked(inode);
    if (err)
        return err;
    if (size <= inode->size)
        return shrink(inode, size);
    if (size > map_max_bytes(&inode->map))
        return -EFBIG;
    struct handle handle;
    err = zero_tail(inode);
    if (!err)
        err = journal_start(inode->volume->journal, INODE_STORE_CREDITS, &handle);
    if (err)
        return err;
    inode->size = inode->record.disk_size = size;
    return inode_store_and_stop(&handle, inode, 0);
}

struct allocation {
    struct inode *inode;
    uint64_t from;
    uint64_t to;
    bool may_grow;
    enum space_class space_class;
};

/* Zeroes the partial blocks at both ends and drops the pages between, which it returns. */
static int clear_cached(const struct allocation *allocation, uint32_t *first, uint32_t *end)
{
    uint32_t block_bytes = allocation->inode->volume->geometry.block_bytes;
    uint64_t head_end = min_u64(round_up(allocation->from, block_bytes), allocation->to);
    uint64_t tail_start = max_u64(allocation->to / block_bytes * block_bytes, head_end);
    *first = div_round_up(head_end, block_bytes);
    *end = max_u64(tail_start / block_bytes, *first);
    int err = zero_on_disk(allocation->inode, allocation->from, head_end);
    if (!err)
        err = zero_on_disk(allocation->inode, tail_start, allocation->to);
    if (!err)
        writeback_cancel(allocation->inode, *first, *end);
    return err;
}

/* One turn. */
static int fill_blocks(struct handle *handle, const struct allocation *allocation,
                       enum fill_kind kind, uint32_t *next, uint32_t end)
{
    struct inode *inode = allocation->inode;
    for (unsigned step = 0; *next < end && step < STEPS_PER_TURN; step++) {
        struct extent done;
        int err = inode_renew(handle, inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_fill(handle, &inode->map,
                           &(struct fill){kind, *next, end - *next, 0, allocation->space_class},
                           &done);
        if (err)
            return err;
        *next += done.length;
        uint64_t reached =
            min_u64((uint64_t)*next << inode->volume->geometry.block_shift, allocation->to);
        if (allocation->may_grow && reached > inode->size) {
            inode->size = inode->record.disk_size = reached;
            handle->has_changes = true; /* even if the blocks were there already */
        }
    }
    return 0;
}

static int punch(const struct allocation *allocation)
{
    struct inode *inode = allocation->inode;
    uint32_t next;
    uint32_t end;
    struct handle handle;
    int err = clear_cached(allocation, &next, &end);
    while (!err && !(err = journal_start(inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle))) {
        err = inode_store_and_stop(&handle, inode, inode_free_blocks(&handle, inode, &next, end));
        if (next == end)
            break;
        let_others_in(inode);
    }
    return err;
}

static int allocate(const struct allocation *allocation, bool zeroes)
{
    struct inode *inode = allocation->inode;
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    uint32_t next = allocation->from / block_bytes;
    uint32_t end = div_round_up(allocation->to, block_bytes);
    uint32_t zero_next = 0;
    uint32_t zero_end = 0;

    /* The tail first: zeroing it caches the last block, which the range may cover. */
    int err = allocation->may_grow && allocation->to > inode->size ? zero_tail(inode) : 0;
    if (!err && zeroes)
        err = clear_cached(allocation, &zero_next, &zero_end);

    struct handle handle;
    while (!err && !(err = journal_start(inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle))) {
        err = fill_blocks(&handle, allocation, FILL_ZEROED, &zero_next, zero_end);
        if (!err && zero_next == zero_end)
            err = fill_blocks(&handle, allocation, FILL_ALLOCATED, &next, end);
        err = inode_store_and_stop(&handle, inode, err);
        if (next == end)
            break;
        let_others_in(inode);
    }
    return err;
}

/* The blocks come first, so that ENOSPC changes no byte: the kernel keeps its pages after that. */
static int zero_range(const struct allocation *allocation)
{
    struct allocation blocks_alone = *allocation;
    blocks_alone.may_grow = false;
    int err = allocate(&blocks_alone, false);
    return err ? err : allocate(allocation, true);
}

int file_allocate(struct inode *inode, int mode, uint64_t offset, uint64_t bytes,
                  enum space_class space_class)
{
    ASSERT_WHOLE_FILE_LOCKED(inode);
    ASSERT_INODE_EXCLUSIVE(inode);
    const struct geometry *geometry = &inode->volume->geometry;
    struct allocation allocation = {inode, offset, offset + bytes, !(mode & FALLOC_FL_KEEP_SIZE),
                                    space_class};
    int err = file_end_inline(inode, true, space_class);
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
     * reservations hold only while their clusters stay as they are.
     */
    uint64_t end =
        round_up(div_round_up(allocation.to, geometry->block_bytes), blocks_per_cluster(geometry));
    err = writeback_range_locked(inode, offset >> geometry->block_shift, min_u64(end, LBLK_END));
    if (err)
        return err;
    if (mode & FALLOC_FL_PUNCH_HOLE)
        return punch(&allocation);
    return mode & FALLOC_FL_ZERO_RANGE ? zero_range(&allocation) : allocate(&allocation, false);
}
