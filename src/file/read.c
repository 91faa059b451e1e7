/*
 * The read path. A miss is sent to the device first; indexing the page and refilling the pool
 * happen while the device works. The inode's lock is shared throughout, so no write can come
 * between the miss and the insertion, and a page that loses the race holds the same bytes.
 */
#include "base/counters.h"
#include "file/file.h"
#include "inode/inline.h"

#include <stdio.h>

enum {
    MAX_READ_PAGES = MAX_READ_BYTES / EXT2_MIN_BLOCK_SIZE + 1
};

struct read {
    struct flusher *flusher;
    struct inode *inode;
    struct cache *cache;
    uint32_t first;
    size_t count;
    struct page *pages[MAX_READ_PAGES]; /* NULL for a hole */
    uint64_t pblks[MAX_READ_PAGES];     /* 0 unless this read fetches the page */
};

/* All of it comes first, since the map may suspend and a batch under way must not. */
static int locate_misses(struct read *read, size_t *misses)
{
    struct extent run = {0};
    size_t hits = 0;
    *misses = 0;
    for (size_t i = 0; i < read->count; i++) {
        uint32_t lblk = read->first + i;
        read->pblks[i] = 0;
        if (read->pages[i]) {
            hits++;
            continue;
        }
        if (lblk >= extent_end(&run)) {
            int err = map_lookup(&read->inode->map, lblk, &run);
            if (err)
                return err;
        }
        if (run.state == EXTENT_WRITTEN) {
            read->pblks[i] = run.pblk + (lblk - run.lblk);
            ++*misses;
        }
    }
    COUNT(cache_hits, hits);
    COUNT(cache_misses, *misses);
    return 0;
}

static struct page *index_page(struct read *read, size_t i)
{
    return page_insert(read->cache, &read->inode->pages, read->first + i, read->pages[i],
                       PAGE_LOADING);
}

/* The conventional order, kept for comparison: the loser of a race reads nothing. */
static void index_eagerly(struct read *read, size_t i)
{
    struct page *winner = index_page(read, i);
    if (winner) {
        page_put(read->cache, read->pages[i]);
        read->pages[i] = winner;
        read->pblks[i] = 0;
    }
}

/* An abandoned page is still the target of a transfer. Our reference keeps it until the end. */
static void index_lazily(struct read *read)
{
    size_t indexed = 0;
    size_t abandoned = 0;
    for (size_t i = 0; i < read->count; i++) {
        if (read->pblks[i]) {
            struct page *winner = index_page(read, i);
            page_put(read->cache, winner);
            abandoned += winner != NULL;
            indexed += winner == NULL;
        }
    }
    COUNT(lazy_inserts, indexed);
    COUNT(lazy_abandoned, abandoned);
}

static int fetch_misses(struct read *read)
{
    struct cache *cache = read->cache;
    struct journal *journal = read->inode->volume->journal;
    struct io_batch batch;
    io_batch_begin(&batch, cache->device, IO_READ);
    for (size_t i = 0; i < read->count; i++) {
        if (!read->pblks[i])
            continue;
        read->pages[i] = page_alloc(cache);
        if (!cache->config.lazy_insert)
            index_eagerly(read, i);
        if (read->pblks[i] && !journal_read_data(journal, read->pblks[i], read->pages[i]->data))
            io_batch_add(&batch, read->pblks[i] * cache->page_bytes, read->pages[i]->data,
                         cache->page_bytes);
    }
    io_batch_submit(&batch);

    if (cache->config.lazy_insert)
        index_lazily(read);
    page_pool_refill(cache);

    int err = io_batch_wait(&batch);
    for (size_t i = 0; i < read->count; i++)
        if (read->pblks[i])
            page_end_loading(cache, read->pages[i], !err);
    return err;
}

/* -EAGAIN if another's read of one of them failed, perhaps for a block that is not among ours. */
static int try_gather_pages(struct read *read)
{
    pages_find(read->cache, &read->inode->pages, read->first, read->count, read->pages);
    size_t misses;
    int err = locate_misses(read, &misses);
    if (!err && misses > 0)
        err = flusher_is_unreadable(read->flusher, read->inode) ? -EIO : fetch_misses(read);
    for (size_t i = 0; !err && i < read->count; i++)
        if (read->pages[i] && !read->pblks[i] && !page_wait_loaded(read->cache, read->pages[i]))
            err = -EAGAIN;
    return err;
}

static int gather_pages(struct read *read)
{
    int err;
    while ((err = try_gather_pages(read)) == -EAGAIN)
        pages_put(read->cache, read->pages, read->count);
    return err;
}

static void deliver(const struct read *read, uint64_t offset, size_t bytes, read_sink *sink,
                    void *context)
{
    static uint8_t zeros[EXT2_MAX_BLOCK_SIZE];
    struct iovec pieces[MAX_READ_PAGES];
    struct iovec *next = pieces;
    size_t skip = offset % read->cache->page_bytes;
    for (size_t i = 0; i < read->count; i++, skip = 0) {
        uint8_t *from = (read->pages[i] ? read->pages[i]->data : zeros) + skip;
        size_t length = min_u64(bytes, read->cache->page_bytes - skip);
        if (next > pieces && (uint8_t *)next[-1].iov_base + next[-1].iov_len == from)
            next[-1].iov_len += length;
        else
            *next++ = (struct iovec){from, length};
        bytes -= length;
    }
    sink(context, pieces, next - pieces);
}

int file_read(struct flusher *flusher, struct inode *inode, uint64_t offset, size_t bytes,
              read_sink *sink, void *context)
{
    if (bytes > MAX_READ_BYTES)
        return -EINVAL;
    uint32_t shift = inode->volume->geometry.block_shift;
    struct read read;
    read.flusher = flusher;
    read.inode = inode;
    read.cache = inode->volume->cache;

    inode_lock_shared(inode);
    bytes = min_u64(bytes, inode->size - min_u64(inode->size, offset));
    if (inode_is_inline(inode)) {
        int err = file_read_inline(inode, offset, bytes, sink, context);
        inode_unlock(inode);
        return err;
    }
    read.first = offset >> shift;
    read.count = bytes ? ((offset + bytes - 1) >> shift) + 1 - read.first : 0;
    int err = gather_pages(&read);
    if (!err)
        deliver(&read, offset, bytes, sink, context);
    pages_put(read.cache, read.pages, read.count);
    inode_unlock(inode);
    return err;
}

static int seek_locked(struct inode *inode, bool wants_data, uint64_t *offset)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    if (*offset >= inode->size)
        return -ENXIO;
    if (inode_is_inline(inode) && wants_data)
        return 0;
    while (*offset < inode->size && !inode_is_inline(inode)) {
        struct extent run;
        int err = map_lookup(&inode->map, *offset >> shift, &run);
        if (err || (run.state == EXTENT_WRITTEN) == wants_data)
            return err;
        *offset = (uint64_t)extent_end(&run) << shift;
    }
    *offset = inode->size;
    return wants_data ? -ENXIO : 0;
}

int file_seek(struct flusher *flusher, struct inode *inode, int whence, uint64_t *offset)
{
    inode_lock_shared(inode);
    /* After this the map alone tells data from holes. */
    writeback_range_locked(flusher, inode, 0, LBLK_END);
    int err = seek_locked(inode, whence == SEEK_DATA, offset);
    inode_unlock(inode);
    return err;
}
