/* The arena, and each worker's pool of pages that are ready for I/O. */
#include "base/counters.h"
#include "base/log.h"
#include "cache/cache.h"

#include <sys/mman.h>

#define HUGE_PAGE_BYTES (2 * MIB)

enum {
    POOL_CAPACITY = 256
};

/* A queue, so that pages leave in the order they came and neighbours make one vector. */
struct page_pool {
    _Alignas(64) struct page_queue pages;
    unsigned count;
};

int cache_create(struct device *device, uint32_t page_bytes, const struct cache_config *config,
                 struct cache **created)
{
    size_t page_count = config->bytes / (page_bytes + sizeof(struct page));
    size_t arena_bytes = page_count * page_bytes;
    size_t mapping_bytes = arena_bytes + HUGE_PAGE_BYTES;
    void *mapping =
        mmap(NULL, mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return log_failure(-ENOMEM, "no memory for a cache of %" PRIu64 " MiB; lower cache_size",
                           config->bytes / MIB);
    madvise(mapping, mapping_bytes, MADV_HUGEPAGE);
    madvise(mapping, mapping_bytes, MADV_DONTFORK);

    unsigned workers = device->sched->config.workers;
    struct cache *cache = must_alloc(sizeof(*cache));
    *cache = (struct cache){
        .device = device,
        .config = *config,
        .page_bytes = page_bytes,
        .page_count = page_count,
        .mapping = mapping,
        .mapping_bytes = mapping_bytes,
        .arena = (uint8_t *)mapping + (-(uintptr_t)mapping & (HUGE_PAGE_BYTES - 1)),
        .pages = must_zalloc(page_count * sizeof(struct page)),
        .pools = must_alloc_aligned(_Alignof(struct page_pool), workers * sizeof(struct page_pool)),
        .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
    };
    TAILQ_INIT(&cache->free);
    TAILQ_INIT(&cache->idle_data);
    TAILQ_INIT(&cache->idle_metadata);
    for (unsigned i = 0; i < workers; i++) {
        TAILQ_INIT(&cache->pools[i].pages);
        cache->pools[i].count = 0;
    }
    if (config->use_fixed_buffers)
        device_register_memory(device, cache->arena, arena_bytes);
    *created = cache;
    return 0;
}

void cache_destroy(struct cache *cache)
{
    pages_drop(cache, &cache->metadata, 0, UINT64_MAX);
    for (size_t i = 0; i < cache->never_used; i++)
        DEBUG_ASSERT(cache->pages[i].references == 0);
    device_unregister_memory(cache->device);
    munmap(cache->mapping, cache->mapping_bytes);
    free(cache->pools);
    free(cache->pages);
    free(cache);
}

static struct page *take_unpinned_locked(struct cache *cache)
{
    struct page *page = TAILQ_FIRST(&cache->free);
    if (page) {
        TAILQ_REMOVE(&cache->free, page, idle_link);
        return page;
    }
    if (cache->never_used == cache->page_count)
        return page_evict_locked(cache);
    page = &cache->pages[cache->never_used];
    page->data = cache->arena + cache->never_used++ * cache->page_bytes;
    return page;
}

void page_free_locked(struct cache *cache, struct page *page)
{
    if (page->is_borrowed) {
        free(page->data);
        free(page);
    } else {
        TAILQ_INSERT_TAIL(&cache->free, page, idle_link);
    }
}

static struct page *take_outside_pool(struct cache *cache)
{
    pthread_mutex_lock(&cache->mutex);
    struct page *page = take_unpinned_locked(cache);
    pthread_mutex_unlock(&cache->mutex);
    if (!page) {
        page = must_alloc(sizeof(*page));
        page->data = must_alloc_aligned(cache->page_bytes, cache->page_bytes);
        page->is_borrowed = true;
    }
    return page;
}

struct page *page_alloc(struct cache *cache)
{
    struct page_pool *pool = &cache->pools[worker_self()->index];
    struct page *page = TAILQ_FIRST(&pool->pages);
    if (page) {
        TAILQ_REMOVE(&pool->pages, page, idle_link);
        pool->count--;
        COUNT(pool_hits, 1);
    } else {
        page = take_outside_pool(cache);
        COUNT(pool_misses, 1);
    }
    *page = (struct page){.data = page->data, .is_borrowed = page->is_borrowed, .references = 1};
    return page;
}

void page_pool_refill(struct cache *cache)
{
    struct page_pool *pool = &cache->pools[worker_self()->index];
    size_t share = cache->page_count / 8 / cache->device->sched->config.workers;
    unsigned capacity = min_u64(POOL_CAPACITY, share);
    if (!cache->config.use_pool || pool->count >= capacity)
        return;
    pthread_mutex_lock(&cache->mutex);
    struct page *page;
    while (pool->count < capacity && (page = take_unpinned_locked(cache))) {
        TAILQ_INSERT_TAIL(&pool->pages, page, idle_link);
        pool->count++;
    }
    pthread_mutex_unlock(&cache->mutex);
    COUNT(pool_refills, 1);
}
