/* The arena, and each worker's pool of pages that are ready for I/O. */
#include "base/counters.h"
#include "base/log.h"
#include "cache/shard.h"

#include <sys/mman.h>

#define HUGE_PAGE_BYTES (2 * MIB)
#define POOL_BYTES MIB

enum {
    /* A pool is refilled once it lacks so many, which then share the cost of a lock. */
    REFILL_PAGES = 16,
    /* Eviction takes from the shard with the oldest page among so many. */
    SAMPLED_SHARDS = 16,
};

/* A queue, so that pages leave in the order they came and neighbours make one vector. */
struct page_pool {
    CACHE_ALIGNED struct page_queue pages;
    size_t count;
    unsigned next_shard; /* where its worker looks first */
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

    struct cache *cache = must_zalloc_aligned(sizeof(*cache));
    *cache = (struct cache){
        .device = device,
        .config = *config,
        .page_bytes = page_bytes,
        .page_count = page_count,
        .mapping = mapping,
        .mapping_bytes = mapping_bytes,
        .arena = (uint8_t *)mapping + (-(uintptr_t)mapping & (HUGE_PAGE_BYTES - 1)),
        .pages = must_zalloc(page_count * sizeof(struct page)),
        .pools = sched_alloc_per_worker(device->sched, sizeof(struct page_pool)),
        .shards = must_zalloc_aligned(SHARDS * sizeof(struct cache_shard)),
    };
    for (struct cache_shard *shard = cache->shards; shard < cache->shards + SHARDS; shard++) {
        shard->mutex = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
        TAILQ_INIT(&shard->free);
        TAILQ_INIT(&shard->idle[IDLE_DATA]);
        TAILQ_INIT(&shard->idle[IDLE_METADATA]);
    }
    for (unsigned i = 0; i < device->sched->config.workers; i++) {
        TAILQ_INIT(&cache->pools[i].pages);
        cache->pools[i].next_shard = hash_to_bits(i, SHARD_BITS);
    }
    if (config->use_fixed_buffers)
        device_register_memory(device, cache->arena, arena_bytes);
    *created = cache;
    return 0;
}

void cache_destroy(struct cache *cache)
{
    pages_drop(cache, &cache->metadata, 0, UINT64_MAX);
    for (size_t i = 0; i < min_u64(cache->never_used, cache->page_count); i++)
        DEBUG_ASSERT(cache->pages[i].references == 0);
    device_unregister_memory(cache->device);
    munmap(cache->mapping, cache->mapping_bytes);
    free(cache->shards);
    free(cache->pools);
    free(cache->pages);
    free(cache);
}

static void add_to_pool(struct page_pool *pool, struct page *page)
{
    TAILQ_INSERT_TAIL(&pool->pages, page, idle_link);
    pool->count++;
}

static void take_free_pages(struct cache *cache, struct page_pool *pool, size_t wanted)
{
    uint64_t shards;
    while (pool->count < wanted && (shards = cache->shards_with_free_pages)) {
        uint64_t ahead = shards >> pool->next_shard << pool->next_shard;
        unsigned number = __builtin_ctzll(ahead ? ahead : shards);
        struct cache_shard *shard = &cache->shards[number];
        pthread_mutex_lock(&shard->mutex);
        struct page *page;
        while (pool->count < wanted && (page = TAILQ_FIRST(&shard->free))) {
            TAILQ_REMOVE(&shard->free, page, idle_link);
            add_to_pool(pool, page);
        }
        if (TAILQ_EMPTY(&shard->free))
            cache->shards_with_free_pages &= ~(UINT64_C(1) << number);
        pthread_mutex_unlock(&shard->mutex);
    }
}

static void take_unused_pages(struct cache *cache, struct page_pool *pool, size_t wanted)
{
    if (pool->count >= wanted || cache->never_used >= cache->page_count)
        return;
    size_t next = atomic_fetch_add(&cache->never_used, wanted - pool->count);
    for (; pool->count < wanted && next < cache->page_count; next++) {
        cache->pages[next].data = cache->arena + next * cache->page_bytes;
        add_to_pool(pool, &cache->pages[next]);
    }
}

/*
 * NULL if none of the sample has an idle page. `*latest_ns` is the latest time at which a sampled
 * shard's oldest page became idle.
 */
static struct cache_shard *sample_shards(struct cache *cache, struct page_pool *pool,
                                         enum idle_kind kind, uint64_t *latest_ns)
{
    struct cache_shard *chosen = NULL;
    uint64_t oldest_ns = UINT64_MAX;
    *latest_ns = 0;
    for (unsigned i = 0; i < SAMPLED_SHARDS; i++) {
        struct cache_shard *shard = &cache->shards[pool->next_shard];
        pool->next_shard = (pool->next_shard + 1) % SHARDS;
        uint64_t since_ns = shard->oldest_ns[kind];
        *latest_ns = max_u64(*latest_ns, since_ns);
        if (since_ns != 0 && since_ns < oldest_ns) {
            oldest_ns = since_ns;
            chosen = shard;
        }
    }
    return chosen;
}

static void evict_pages(struct cache *cache, struct page_pool *pool, size_t wanted,
                        enum idle_kind kind)
{
    size_t before = pool->count;
    for (unsigned in_vain = 0; pool->count < wanted && in_vain < SHARDS / SAMPLED_SHARDS;) {
        uint64_t latest_ns;
        struct cache_shard *shard = sample_shards(cache, pool, kind, &latest_ns);
        in_vain = shard ? 0 : in_vain + 1;
        if (!shard)
            continue;
        pthread_mutex_lock(&shard->mutex);
        struct page *page;
        while (pool->count < wanted && (page = shard_evict(cache, shard, kind, latest_ns)))
            add_to_pool(pool, page);
        pthread_mutex_unlock(&shard->mutex);
    }
    COUNT(cache_evictions, pool->count - before);
}

/* The arena grows only when no page is free, and evicts only when it cannot grow. */
static void fill_pool(struct cache *cache, struct page_pool *pool, size_t wanted)
{
    take_free_pages(cache, pool, wanted);
    take_unused_pages(cache, pool, wanted);
    /* The kernel caches file data too, but nobody else has the metadata: it may keep half. */
    bool spares_metadata = cache->metadata_count <= cache->page_count / 2;
    evict_pages(cache, pool, wanted, spares_metadata ? IDLE_DATA : IDLE_METADATA);
    evict_pages(cache, pool, wanted, spares_metadata ? IDLE_METADATA : IDLE_DATA);
}

static struct page *page_outside_arena(uint8_t *data, enum page_memory memory)
{
    struct page *page = must_alloc(sizeof(*page));
    *page = (struct page){.data = data, .memory = memory, .references = 1};
    return page;
}

struct page *page_wrap(const uint8_t *data)
{
    return page_outside_arena((uint8_t *)data, MEMORY_CALLER);
}

struct page *page_alloc(struct cache *cache)
{
    struct page_pool *pool = &cache->pools[worker_self()->index];
    COUNT(pool_hits, pool->count > 0);
    COUNT(pool_misses, pool->count == 0);
    if (pool->count == 0)
        fill_pool(cache, pool, cache->config.use_pool ? REFILL_PAGES : 1);
    struct page *page = TAILQ_FIRST(&pool->pages);
    if (!page)
        return page_outside_arena(must_alloc_aligned(cache->page_bytes, cache->page_bytes),
                                  MEMORY_HEAP);
    TAILQ_REMOVE(&pool->pages, page, idle_link);
    pool->count--;
    *page = (struct page){.data = page->data, .references = 1};
    return page;
}

void page_pool_refill(struct cache *cache)
{
    struct page_pool *pool = &cache->pools[worker_self()->index];
    size_t share = cache->page_count / 8 / cache->device->sched->config.workers;
    size_t capacity = min_u64(POOL_BYTES / cache->page_bytes, share);
    if (!cache->config.use_pool || pool->count + min_u64(REFILL_PAGES, capacity) > capacity)
        return;
    fill_pool(cache, pool, capacity);
    COUNT(pool_refills, 1);
}
