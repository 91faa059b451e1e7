/*
 * The write path: into the cache, with space reserved, and no further.
 *
 * A page without a block reserves its own, and what the map at worst needs to hold it: a split
 * leaf, or up to three indirect tables. That is far more than writeback ever needs, so a writer who
 * finds no space makes writeback return the surplus and tries again.
 */
#include "file/file.h"

#include "base/log.h"
#include "inode/inline.h"

/* A page that is ready to be changed. */
struct target {
    struct page *page;
    bool is_dirty;
    bool is_new; /* not yet in the index */
};

/* `run` caches the last lookup, and ends up covering `lblk`. */
static int look_up(struct inode *inode, uint32_t lblk, struct extent *run)
{
    return lblk < extent_end(run) ? 0 : map_lookup(&inode->map, lblk, run);
}

uint64_t file_lock_for_write(struct range_lock *lock, struct inode *inode,
                             const struct file_write *write)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    range_lock(lock, inode, write->offset, write->bytes, RANGE_EXCLUSIVE);
    inode_lock_shared(inode);
    uint64_t size = inode->size;
    /* Both cases change a block outside the range: the first, or the one with the old end. */
    bool needs_whole_file = inode_is_inline(inode) || write->offset >> shift > size >> shift;
    inode_unlock(inode);
    if (!needs_whole_file)
        return size;
    range_unlock(lock);
    range_lock_whole(lock, inode);
    inode_lock_shared(inode);
    size = inode->size;
    inode_unlock(inode);
    return size;
}

/* What a block past the end holds is stale. A failure is left for file_write() to meet again. */
static void load_if_cut(struct inode *inode, uint64_t edge, uint64_t size)
{
    const struct geometry *geometry = &inode->volume->geometry;
    struct page *page;
    if (edge % geometry->block_bytes != 0 && edge - edge % geometry->block_bytes < size &&
        file_load_page(inode, edge >> geometry->block_shift, &page) == 0)
        page_put(inode->volume->cache, page);
}

void file_prepare_write(struct inode *inode, const struct file_write *write, uint64_t size)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint64_t end = write->offset + write->bytes;
    load_if_cut(inode, write->offset, size);
    load_if_cut(inode, end, size);
    pages_wait_writeback(&inode->pages, write->offset >> geometry->block_shift,
                         div_round_up(end, geometry->block_bytes));
}

/*
 * `whole_block` is a write that replaces all of the block, or NULL.
 * Put `target->page` whatever the result. `run` is looked up unless the page is dirty.
 */
static int prepare(struct inode *inode, uint32_t lblk, const struct file_write *whole_block,
                   struct extent *run, struct target *target)
{
    struct cache *cache = inode->volume->cache;
    struct page *page = page_find(cache, &inode->pages, lblk);
    enum page_state state = page ? page_wait_stable(page) : PAGE_FAILED;
    *target = (struct target){page, state == PAGE_DIRTY, state == PAGE_FAILED};
    if (target->is_dirty)
        return 0;
    int err = look_up(inode, lblk, run);
    bool wraps = whole_block && whole_block->is_direct &&
                 device_can_use_buffer(cache->device, whole_block->data);
    if (err || !(target->is_new || wraps))
        return err;

    page_put(cache, page);
    if (!target->is_new)
        pages_drop(cache, &inode->pages, lblk, lblk + 1);
    bool needs_disk = !whole_block && run->state == EXTENT_WRITTEN &&
                      (uint64_t)lblk * cache->page_bytes < inode->size;
    target->is_new = !needs_disk;
    if (needs_disk)
        return file_load_page(inode, lblk, &target->page);
    target->page = wraps ? page_wrap(whole_block->data) : page_alloc(cache);
    if (!whole_block)
        memset(target->page->data, 0, cache->page_bytes);
    return 0;
}

/* No space can be promised to a map that reaches only some of the free blocks. */
static int check_can_grow(const struct inode *inode)
{
    if (inode->map.kind != MAP_INDIRECT || inode->volume->geometry.block_count <= 1ULL << 32)
        return 0;
    if (log_allowed())
        log_line("%s: inode %" PRIu32 " has indirect blocks, and cannot grow on a volume this "
                 "large; convert it with e2fsck -f -E bmap2extent",
                 inode->volume->device->path, inode->ino);
    return -EFBIG;
}

/*
 * Under bigalloc a page needs no cluster of its own if an earlier block has one, or has reserved
 * it. A later block would not do, since a truncation could take it away.
 */
static bool has_cluster(struct inode *inode, uint32_t lblk)
{
    if (offset_in_cluster(&inode->volume->geometry, lblk) == 0)
        return false;
    uint64_t pblk;
    if (map_earlier_in_cluster(&inode->map, lblk, &pblk) == 0 && pblk != 0)
        return true;
    struct page *previous = page_find(inode->volume->cache, &inode->pages, lblk - 1);
    bool is_dirty = previous && page_wait_stable(previous) == PAGE_DIRTY;
    page_put(inode->volume->cache, previous);
    return is_dirty;
}

static int reserve(struct inode *inode, const struct page *page, const struct file_write *write)
{
    struct quota_usage usage = {.blocks = (uint64_t)page->reserves_data
                                          << inode->volume->geometry.cluster_shift};
    int err = check_can_grow(inode);
    if (!err)
        err = quota_take(inode->map.payers, usage,
                         write->ignores_quota ? SPACE_ROOT : write->space_class);
    if (err)
        return err;
    err =
        space_reserve(inode->volume, (struct reservation){page->reserves_data, page->reserves_tree},
                      write->space_class);
    if (err)
        quota_give_back(inode->map.payers, usage);
    else
        as_file(inode)->delayed_blocks += usage.blocks;
    return err;
}

static int make_dirty(struct inode *inode, uint32_t lblk, enum extent_state state,
                      const struct file_write *write, const struct target *target)
{
    if (target->is_dirty)
        return 0;
    struct cache *cache = inode->volume->cache;
    struct page *page = target->page;
    page->reserves_data = state == EXTENT_HOLE && !has_cluster(inode, lblk);
    page->reserves_tree = state != EXTENT_WRITTEN ? map_growth_blocks(&inode->map, lblk) : 0;
    if (page->reserves_tree) {
        int err = reserve(inode, page, write);
        if (err)
            return err;
    }
    if (target->is_new)
        ASSERT(!page_insert(cache, &inode->pages, lblk, page, PAGE_CLEAN));
    page->first_changed = target->is_new ? 0 : UINT8_MAX;
    page->end_changed = target->is_new ? cache->page_bytes / SECTOR_BYTES : 0;
    page_set_dirty(cache, page);
    return 0;
}

static void note_changed(struct page *page, uint32_t offset, size_t bytes)
{
    page->first_changed = min_u64(page->first_changed, offset / SECTOR_BYTES);
    page->end_changed = max_u64(page->end_changed, div_round_up(offset + bytes, SECTOR_BYTES));
}

int file_zero_within_block(struct inode *inode, uint64_t from, uint64_t to, bool *disk_is_stale)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t lblk = from >> geometry->block_shift;
    *disk_is_stale = false;
    if (from >= to)
        return 0;
    struct extent run = {0};
    struct target target;
    int err = prepare(inode, lblk, NULL, &run, &target);
    uint8_t *bytes = err ? NULL : target.page->data + from % geometry->block_bytes;
    /*
     * Zeros in a dirty page say nothing about the disk, nor do zeros that a power cut could still
     * undo.
     */
    bool may_differ =
        target.is_dirty || (files_of(inode)->policy.logs_new_data && run.state == EXTENT_WRITTEN &&
                            !device_is_flushed(inode->volume->device, inode->flush_ticket));
    if (bytes && (may_differ || !all_zero(bytes, to - from)) &&
        !(err = make_dirty(inode, lblk, run.state, &(struct file_write){.space_class = SPACE_POOL},
                           &target))) {
        memset(bytes, 0, to - from);
        note_changed(target.page, 0, geometry->block_bytes);
        flusher_queue(inode);
        *disk_is_stale = !target.page->reserves_tree;
    }
    page_put(inode->volume->cache, target.page);
    return err;
}

static int write_one_block(struct inode *inode, struct file_write *write, uint64_t limit,
                           struct extent *run)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t lblk = write->offset >> geometry->block_shift;
    uint32_t skip = write->offset % geometry->block_bytes;
    size_t length =
        min_u64(min_u64(write->bytes, limit - write->offset), geometry->block_bytes - skip);
    struct target target;
    int err = prepare(inode, lblk, length == geometry->block_bytes ? write : NULL, run, &target);
    if (!err)
        err = make_dirty(inode, lblk, run->state, write, &target);
    if (!err) {
        if (target.page->data != write->data)
            memcpy(target.page->data + skip, write->data, length);
        note_changed(target.page, skip, length);
        file_write_advance(write, length);
        inode->size = max_u64(inode->size, write->offset);
    }
    page_put(inode->volume->cache, target.page);
    return err;
}

int file_write(struct inode *inode, struct file_write *write)
{
    ASSERT_RANGE_LOCKED(inode);
    ASSERT_INODE_EXCLUSIVE(inode);
    const struct geometry *geometry = &inode->volume->geometry;
    int err = file_end_inline(inode, true, write->space_class);
    /* As zero_tail() in resize.c. Writeback orders this page with the size that exposes it. */
    if (!err && write->offset > inode->size) {
        bool disk_is_stale;
        err = file_zero_within_block(inode, inode->size,
                                     round_up(inode->size, geometry->block_bytes), &disk_is_stale);
    }
    struct extent run = {0};
    uint64_t limit = map_max_bytes(&inode->map);
    while (!err && write->bytes > 0)
        err = write->offset < limit ? write_one_block(inode, write, limit, &run) : -EFBIG;
    flusher_queue(inode);
    return err;
}

void file_write_through(struct inode *inode, uint64_t from, uint64_t to,
                        enum writeback_reason reason)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t first = min_u64(from >> geometry->block_shift, LBLK_END);
    uint32_t end = min_u64(div_round_up(to, geometry->block_bytes), LBLK_END);
    writeback_range(inode, first, end, reason);
    pages_wait_writeback(&inode->pages, first, end);
}
