/*
 * The write path: into the cache, with space reserved, and no further.
 *
 * A page without a block reserves its own, and what the map at worst needs to hold it: a split
 * leaf, or up to three indirect tables. That is far more than writeback ever needs, so a writer who
 * finds no space makes writeback return the surplus and tries again.
 */
#include "file/file.h"

#include "base/log.h"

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

static int fill_from_disk(struct inode *inode, uint32_t lblk, const struct extent *run,
                          struct page *page)
{
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    if (run->state != EXTENT_WRITTEN || (uint64_t)lblk * block_bytes >= inode->size) {
        memset(page->data, 0, block_bytes);
        return 0;
    }
    uint64_t pblk = run->pblk + lblk - run->lblk;
    if (journal_read_data(inode->volume->journal, pblk, page->data))
        return 0;
    return device_read(inode->volume->device, pblk * block_bytes, page->data, block_bytes);
}

/* Put `target->page` whatever the result. `run` is looked up unless the page is dirty. */
static int prepare(struct inode *inode, uint32_t lblk, bool needs_contents, struct extent *run,
                   struct target *target)
{
    struct cache *cache = inode->volume->cache;
    struct page *page = page_find(cache, &inode->pages, lblk);
    enum page_state state = page ? page_wait_stable(cache, page) : PAGE_FAILED;
    *target = (struct target){page, state == PAGE_DIRTY, state == PAGE_FAILED};
    if (target->is_dirty)
        return 0;
    int err = look_up(inode, lblk, run);
    if (err || !target->is_new)
        return err;
    page_put(cache, page);
    target->page = page_alloc(cache);
    return needs_contents ? fill_from_disk(inode, lblk, run, target->page) : 0;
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

static int make_dirty(struct inode *inode, uint32_t lblk, enum extent_state state,
                      enum space_class reach, const struct target *target)
{
    if (target->is_dirty)
        return 0;
    struct cache *cache = inode->volume->cache;
    struct page *page = target->page;
    page->reserves_data = state == EXTENT_HOLE;
    page->reserves_tree = state != EXTENT_WRITTEN ? map_growth_blocks(&inode->map, lblk) : 0;
    if (page->reserves_tree) {
        struct reservation wanted = {page->reserves_data, page->reserves_tree};
        int err = check_can_grow(inode);
        if (!err)
            err = space_reserve(inode->volume, wanted, reach);
        if (err)
            return err;
        inode->delayed_blocks += page->reserves_data;
    }
    if (target->is_new)
        ASSERT(!page_insert(cache, &inode->pages, lblk, page, PAGE_CLEAN));
    page_set_dirty(cache, page);
    return 0;
}

int file_zero_within_block(struct flusher *flusher, struct inode *inode, uint64_t from, uint64_t to,
                           bool *disk_is_stale)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t lblk = from >> geometry->block_shift;
    *disk_is_stale = false;
    if (from >= to)
        return 0;
    struct extent run = {0};
    struct target target;
    int err = prepare(inode, lblk, true, &run, &target);
    uint8_t *bytes = err ? NULL : target.page->data + from % geometry->block_bytes;
    /* Zeros in a dirty page say nothing about the disk. */
    if (bytes && (target.is_dirty || !all_zero(bytes, to - from)) &&
        !(err = make_dirty(inode, lblk, run.state, SPACE_POOL, &target))) {
        memset(bytes, 0, to - from);
        flusher_queue(flusher, inode);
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
    int err = prepare(inode, lblk, length < geometry->block_bytes, run, &target);
    if (!err)
        err = make_dirty(inode, lblk, run->state, write->reach, &target);
    if (!err) {
        memcpy(target.page->data + skip, write->data, length);
        write->offset += length;
        write->data += length;
        write->bytes -= length;
        inode->size = max_u64(inode->size, write->offset);
    }
    page_put(inode->volume->cache, target.page);
    return err;
}

int file_write(struct flusher *flusher, struct inode *inode, struct file_write *write)
{
    const struct geometry *geometry = &inode->volume->geometry;
    int err = file_end_inline(inode, true, write->reach);
    /* As zero_tail() in resize.c. Writeback orders this page with the size that exposes it. */
    if (!err && write->offset > inode->size) {
        bool disk_is_stale;
        err = file_zero_within_block(flusher, inode, inode->size,
                                     round_up(inode->size, geometry->block_bytes), &disk_is_stale);
    }
    struct extent run = {0};
    uint64_t limit = map_max_bytes(&inode->map);
    while (!err && write->bytes > 0)
        err = write->offset < limit ? write_one_block(inode, write, limit, &run) : -EFBIG;
    flusher_queue(flusher, inode);
    return err;
}
