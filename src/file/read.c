/*
 * The read path. A miss is sent to the device first; indexing the page and refilling the pool
 * happen while the device works. The range is locked throughout, so no write or truncation can come
 * between the miss and the insertion, and a page that loses the race holds the same bytes.
 *
 * A direct read has its misses sent to the caller's buffer, and indexes nothing.
 */
#include "base/counters.h"
#include "file/file.h"
#include "file/uncached_writes.h"
#include "file/verity.h"
#include "inode/inline.h"

enum {
    MAX_READ_PAGES = MAX_READ_BYTES / EXT2_MIN_BLOCK_SIZE + 1
};

struct read {
    struct inode *inode;
    struct cache *cache;
    uint8_t *direct_buffer;
    uint32_t first;
    size_t count;
    struct page *pages[MAX_READ_PAGES]; /* NULL for a hole, and for a direct read's miss */
    uint64_t pblks[MAX_READ_PAGES];     /* 0 unless this read fetches the page */
};

/* All lookups come first, since the map may suspend and a batch under way must not. */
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

/* A block that is live in the log is newer there than at home. */
static void fetch_block(const struct read *read, struct io_batch *batch, size_t i, uint8_t *data)
{
    uint32_t block_bytes = read->cache->page_bytes;
    if (!journal_read_data(read->inode->volume->journal, read->pblks[i], data))
        io_batch_add(batch, read->pblks[i] * block_bytes, data, block_bytes);
}

static int fetch_directly(struct read *read)
{
    struct io_batch batch;
    io_batch_begin(&batch, read->cache->device, IO_READ);
    for (size_t i = 0; i < read->count; i++)
        if (read->pblks[i])
            fetch_block(read, &batch, i, read->direct_buffer + i * read->cache->page_bytes);
    return io_batch_wait(&batch);
}

static int fetch_into_cache(struct read *read)
{
    struct cache *cache = read->cache;
    struct io_batch batch;
    io_batch_begin(&batch, cache->device, IO_READ);
    for (size_t i = 0; i < read->count; i++) {
        if (!read->pblks[i])
            continue;
        read->pages[i] = page_alloc(cache);
        if (!cache->config.lazy_insert)
            index_eagerly(read, i);
        if (read->pblks[i])
            fetch_block(read, &batch, i, read->pages[i]->data);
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

/*
 * -EAGAIN if another fiber's read of one of the pages failed, perhaps for a block that is not among
 * ours.
 */
static int try_gather_pages(struct read *read)
{
    pages_find(read->cache, &read->inode->pages, read->first, read->count, read->pages);
    size_t misses;
    int err = locate_misses(read, &misses);
    if (!err && misses > 0 && file_is_unreadable(read->inode))
        err = -EIO;
    if (!err && misses > 0)
        err = read->direct_buffer ? fetch_directly(read) : fetch_into_cache(read);
    for (size_t i = 0; !err && i < read->count; i++)
        if (read->pages[i] && !read->pblks[i] && !page_wait_loaded(read->pages[i]))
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

static uint8_t *data_of(const struct read *read, size_t i)
{
    static uint8_t zeros[EXT2_MAX_BLOCK_SIZE];
    if (read->pages[i])
        return read->pages[i]->data;
    return read->pblks[i] ? read->direct_buffer + i * read->cache->page_bytes : zeros;
}

static int verify(const struct read *read, const struct verity_tree *tree)
{
    struct verity_walk walk = {.inode = read->inode, .tree = tree};
    int err = 0;
    for (size_t i = 0; !err && i < read->count; i++)
        err = verity_check_block(&walk, read->first + i, data_of(read, i));
    verity_end_walk(&walk);
    return err;
}

static void deliver(const struct read *read, const struct file_read *request, size_t bytes)
{
    struct iovec pieces[MAX_READ_PAGES];
    struct iovec *next = pieces;
    size_t skip = request->offset % read->cache->page_bytes;
    for (size_t i = 0; i < read->count; i++, skip = 0) {
        uint8_t *from = data_of(read, i) + skip;
        size_t length = min_u64(bytes, read->cache->page_bytes - skip);
        if (next > pieces && (uint8_t *)next[-1].iov_base + next[-1].iov_len == from)
            next[-1].iov_len += length;
        else
            *next++ = (struct iovec){from, length};
        bytes -= length;
    }
    request->sink(request->context, pieces, next - pieces);
}

/* The client's last page reaches past the end of the file, where a later write may leave a hole. */
static void note_client_pages(const struct read *read, const struct file_read *request,
                              size_t bytes)
{
    struct client_cache *client = request->client;
    uint32_t shift = read->inode->volume->geometry.block_shift;
    struct span span = span_of_pages(request->offset, bytes, shift);
    uncached_writes_forget(read->inode, request->offset, request->bytes);
    span_widen(&client->pages, span);
    span_widen(&client->read_since_sums, span);
    for (uint32_t lblk = read->first; lblk < span.end; lblk++)
        if (lblk - read->first >= read->count || !read->pages[lblk - read->first])
            span_widen(&client->holes, span_of_pages((uint64_t)lblk << shift, 1, shift));
}

/* The arrays in `read` are large, and so are not cleared. */
static void begin_read(struct read *read, struct inode *inode, uint32_t first, size_t count)
{
    ASSERT_RANGE_LOCKED(inode);
    read->inode = inode;
    read->cache = inode->volume->cache;
    read->direct_buffer = NULL;
    read->first = first;
    read->count = count;
}

int file_load_page(struct inode *inode, uint32_t lblk, struct page **page)
{
    struct read read;
    begin_read(&read, inode, lblk, 1);
    int err = gather_pages(&read);
    if (err)
        page_put(read.cache, read.pages[0]);
    *page = err ? NULL : read.pages[0];
    return err;
}

static int read_range(struct inode *inode, const struct file_read *request)
{
    uint64_t offset = request->offset;
    inode_lock_shared(inode);
    size_t bytes = min_u64(request->bytes, inode->size - min_u64(inode->size, offset));
    bool is_inline = inode_is_inline(inode);
    inode_unlock(inode);

    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t first = offset >> geometry->block_shift;
    size_t count =
        bytes && !is_inline ? ((offset + bytes - 1) >> geometry->block_shift) + 1 - first : 0;
    struct read read;
    begin_read(&read, inode, first, count);
    if ((offset | request->bytes) % geometry->block_bytes == 0)
        read.direct_buffer = request->direct_buffer;
    int err = gather_pages(&read);
    if (!err && request->verity)
        err = verify(&read, request->verity);
    if (!err && request->client)
        note_client_pages(&read, request, bytes);
    if (!err && is_inline)
        err = file_read_inline(inode, offset, bytes, request->sink, request->context);
    else if (!err)
        deliver(&read, request, bytes);
    pages_put(read.cache, read.pages, read.count);
    return err;
}

int file_read(struct inode *inode, const struct file_read *request)
{
    if (request->bytes > MAX_READ_BYTES)
        return -EINVAL;
    struct range_lock lock;
    range_lock(&lock, inode, request->offset, request->bytes, RANGE_SHARED);
    int err = read_range(inode, request);
    range_unlock(&lock);
    return err;
}
