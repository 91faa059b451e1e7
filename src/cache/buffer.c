#include "cache/buffer.h"

#include "lbio_uring/lbio.h"

#define AHEAD_BYTES (64 * KIB)

static int read_block(struct cache *cache, struct page *page)
{
    struct io_batch batch;
    io_batch_begin(&batch, cache->device, IO_READ);
    io_batch_add(&batch, page->index * cache->page_bytes, page->data, cache->page_bytes);
    io_batch_submit(&batch);
    page_pool_refill(cache);
    return io_batch_wait(&batch);
}

static int load(struct cache *cache, struct page *page, const struct buffer_type *type,
                const char **problem)
{
    bool is_synthetic = type->synthesise && type->synthesise(type->context, page->data);
    int err = is_synthetic ? 0 : read_block(cache, page);
    if (!err && type->verify) {
        *problem = type->verify(type->context, page->index, page->data);
        err = *problem ? -EUCLEAN : 0;
    }
    page_end_loading(cache, page, !err);
    return err;
}

/* Sets `must_load` if the page is new, and so the caller's to load. */
static struct page *find_or_insert(struct cache *cache, uint64_t pblk, uint64_t kind,
                                   bool *must_load)
{
    *must_load = false;
    struct page *found = page_find(cache, &cache->metadata, pblk);
    if (found)
        return found;
    struct page *page = page_alloc(cache);
    page->kind = kind;
    found = page_insert(cache, &cache->metadata, pblk, page, PAGE_LOADING);
    if (found) {
        page_put(cache, page);
        return found;
    }
    *must_load = true;
    return page;
}

int buffer_get(struct cache *cache, uint64_t pblk, const struct buffer_type *type,
               struct page **buffer, const char **problem)
{
    *problem = NULL;
    bool must_load;
    struct page *page = find_or_insert(cache, pblk, type->kind, &must_load);
    /* When another fiber's read fails, try for ourselves: that is how we learn why. */
    while (!must_load && !page_wait_loaded(page)) {
        page_put(cache, page);
        page = find_or_insert(cache, pblk, type->kind, &must_load);
    }
    int err = must_load ? load(cache, page, type, problem) : 0;
    if (!err && page->kind != type->kind) {
        *problem = "the block has another use as well";
        err = -EUCLEAN;
    }
    if (err)
        page_put(cache, page);
    *buffer = err ? NULL : page;
    return err;
}

bool buffer_is_cached(struct cache *cache, uint64_t pblk)
{
    struct page *page = page_find(cache, &cache->metadata, pblk);
    page_put(cache, page);
    return page != NULL;
}

size_t buffers_worth_fetching(const struct cache *cache)
{
    return min_u64(AHEAD_BYTES / cache->page_bytes, MAX_BUFFERS_AHEAD);
}

void buffers_fetch(struct cache *cache, const uint64_t *pblks, size_t count,
                   const struct buffer_type *type)
{
    ASSERT(count <= MAX_BUFFERS_AHEAD);
    struct page *pages[MAX_BUFFERS_AHEAD];
    size_t loading = 0;
    struct io_batch batch;
    io_batch_begin(&batch, cache->device, IO_READ);
    for (size_t i = 0; i < count; i++) {
        bool must_load;
        struct page *page = find_or_insert(cache, pblks[i], type->kind, &must_load);
        if (must_load) {
            pages[loading++] = page;
            io_batch_add(&batch, pblks[i] * cache->page_bytes, page->data, cache->page_bytes);
        } else {
            page_put(cache, page);
        }
    }
    io_batch_submit(&batch);
    page_pool_refill(cache);
    int err = io_batch_wait(&batch);
    for (size_t i = 0; i < loading; i++) {
        struct page *page = pages[i];
        bool is_bad = err || (type->verify && type->verify(type->context, page->index, page->data));
        page_end_loading(cache, page, !is_bad);
    }
    pages_put(cache, pages, loading);
}

struct page *buffer_create(struct cache *cache, uint64_t pblk, uint64_t kind)
{
    struct page *page = page_alloc(cache);
    page->kind = kind;
    page->is_new = true;
    memset(page->data, 0, cache->page_bytes);
    struct page *stale;
    while ((stale = page_insert(cache, &cache->metadata, pblk, page, PAGE_CLEAN))) {
        pages_drop(cache, &cache->metadata, pblk, pblk + 1);
        page_put(cache, stale);
    }
    return page;
}

struct page *buffer_detach(struct cache *cache, uint64_t pblk)
{
    struct page *page = page_find(cache, &cache->metadata, pblk);
    if (page)
        pages_drop(cache, &cache->metadata, pblk, pblk + 1);
    return page;
}
