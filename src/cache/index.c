/* Finding pages, and their references. */
#include "cache/shard.h"

enum {
    /* So many neighbours share a shard: a large read takes few locks. */
    CHUNK_PAGES = 64
};

static int compare_pages(const struct page *a, const struct page *b)
{
    return a->set != b->set ? compare_u64((uintptr_t)a->set, (uintptr_t)b->set)
                            : compare_u64(a->index, b->index);
}

RB_DEFINE(page_tree, page, node, compare_pages)

static unsigned shard_number(const struct page_set *set, uint64_t index)
{
    return hash_to_bits(((uint64_t)set->number << 32) + index / CHUNK_PAGES, SHARD_BITS);
}

/* A bit for each shard that may hold a page of [first, end). */
static uint64_t shards_of_range(const struct page_set *set, uint64_t first, uint64_t end)
{
    if (end - first >= (uint64_t)SHARDS * CHUNK_PAGES)
        return set->shards;
    uint64_t shards = 0;
    for (uint64_t index = first - first % CHUNK_PAGES; index < end; index += CHUNK_PAGES)
        shards |= UINT64_C(1) << shard_number(set, index);
    return shards & set->shards;
}

static struct page *if_within(struct page *page, const struct page_set *set, uint64_t end)
{
    return page && page->set == set && page->index < end ? page : NULL;
}

typedef void page_visitor(struct cache *cache, struct page *page, void *context);

/* In no order, and with the page's shard locked. The visitor may take the page out. */
static void visit_range(struct cache *cache, struct page_set *set, uint64_t first, uint64_t end,
                        page_visitor *visit, void *context)
{
    struct page key;
    key.set = set;
    key.index = first;
    for (uint64_t shards = shards_of_range(set, first, end); shards; shards &= shards - 1) {
        struct cache_shard *shard = &cache->shards[__builtin_ctzll(shards)];
        pthread_mutex_lock(&shard->mutex);
        struct page *page = if_within(RB_NFIND(page_tree, &shard->pages, &key), set, end);
        while (page) {
            struct page *next = if_within(RB_NEXT(page_tree, NULL, page), set, end);
            visit(cache, page, context);
            page = next;
        }
        pthread_mutex_unlock(&shard->mutex);
    }
}

/* Down to shard_evict(), these need the shard's mutex. */

static enum idle_kind idle_kind_of(const struct cache *cache, const struct page *page)
{
    return page->set == &cache->metadata ? IDLE_METADATA : IDLE_DATA;
}

static void join_idle_queue(struct cache *cache, struct page *page, uint64_t now_ns)
{
    enum idle_kind kind = idle_kind_of(cache, page);
    struct cache_shard *shard = page->shard;
    page->idle_since_ns = now_ns;
    if (TAILQ_EMPTY(&shard->idle[kind]))
        shard->oldest_ns[kind] = now_ns;
    TAILQ_INSERT_TAIL(&shard->idle[kind], page, idle_link);
}

static void hold_locked(struct cache *cache, struct page *page)
{
    if (page->references++ > 0)
        return;
    enum idle_kind kind = idle_kind_of(cache, page);
    struct cache_shard *shard = page->shard;
    struct page *next = TAILQ_NEXT(page, idle_link);
    if (page == TAILQ_FIRST(&shard->idle[kind]))
        shard->oldest_ns[kind] = next ? next->idle_since_ns : 0;
    TAILQ_REMOVE(&shard->idle[kind], page, idle_link);
}

static void leave_set_locked(struct cache *cache, struct page *page)
{
    RB_REMOVE(page_tree, &page->shard->pages, page);
    if (page->state == PAGE_LOADING)
        waitq_wake_all(&page->shard->load_ended);
    page->state = PAGE_FAILED;
    if (page->set == &cache->metadata)
        cache->metadata_count--;
}

static void free_locked(struct cache *cache, struct cache_shard *shard, struct page *page)
{
    if (page->memory == MEMORY_ARENA) {
        if (TAILQ_EMPTY(&shard->free))
            cache->shards_with_free_pages |= UINT64_C(1) << (shard - cache->shards);
        TAILQ_INSERT_TAIL(&shard->free, page, idle_link);
        return;
    }
    if (page->memory == MEMORY_HEAP)
        free(page->data);
    free(page);
}

/* `*now_ns` is 0 until it is first needed. */
static void put_locked(struct cache *cache, struct cache_shard *shard, struct page *page,
                       uint64_t *now_ns)
{
    if (--page->references > 0)
        return;
    bool is_in_set = page->shard && page->state != PAGE_FAILED;
    if (is_in_set && page->memory == MEMORY_ARENA) {
        *now_ns = *now_ns ? *now_ns : monotonic_ns();
        join_idle_queue(cache, page, *now_ns);
        return;
    }
    if (is_in_set)
        leave_set_locked(cache, page);
    free_locked(cache, shard, page);
}

struct page *shard_evict(struct cache *cache, struct cache_shard *shard, enum idle_kind kind,
                         uint64_t latest_ns)
{
    struct page *page = TAILQ_FIRST(&shard->idle[kind]);
    if (!page || page->idle_since_ns > latest_ns)
        return NULL;
    hold_locked(cache, page);
    leave_set_locked(cache, page);
    page->references = 0;
    return page;
}

void page_hold(struct page *page)
{
    page->references++;
}

static bool put_unless_last(struct page *page)
{
    uint32_t seen = page->references;
    DEBUG_ASSERT(seen > 0);
    while (seen > 1)
        if (atomic_compare_exchange_weak(&page->references, &seen, seen - 1))
            return true;
    return false;
}

/* A private page goes by its place in the arena, so that neighbours are reused together. */
static struct cache_shard *shard_to_free_in(struct cache *cache, const struct page *page)
{
    size_t chunk = page->memory == MEMORY_ARENA ? (page - cache->pages) / CHUNK_PAGES : 0;
    return page->shard ? page->shard : &cache->shards[chunk % SHARDS];
}

void pages_put(struct cache *cache, struct page *const *pages, size_t count)
{
    struct cache_shard *locked = NULL;
    uint64_t now_ns = 0;
    for (size_t i = 0; i < count; i++) {
        if (!pages[i] || put_unless_last(pages[i]))
            continue;
        struct cache_shard *shard = shard_to_free_in(cache, pages[i]);
        if (shard != locked) {
            if (locked)
                pthread_mutex_unlock(&locked->mutex);
            locked = shard;
            pthread_mutex_lock(&locked->mutex);
        }
        put_locked(cache, shard, pages[i], &now_ns);
    }
    if (locked)
        pthread_mutex_unlock(&locked->mutex);
}

void page_put(struct cache *cache, struct page *page)
{
    pages_put(cache, &page, 1);
}

struct found_pages {
    struct page **pages;
    uint64_t first;
    size_t count;
    size_t capacity;
};

static void put_in_place(struct cache *cache, struct page *page, void *context)
{
    struct found_pages *found = context;
    hold_locked(cache, page);
    found->pages[page->index - found->first] = page;
}

void pages_find(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                struct page **pages)
{
    memset(pages, 0, count * sizeof(*pages));
    visit_range(cache, set, first, first + count, put_in_place,
                &(struct found_pages){.pages = pages, .first = first});
}

struct page *page_find(struct cache *cache, struct page_set *set, uint64_t index)
{
    struct page *page;
    pages_find(cache, set, index, 1, &page);
    return page;
}

static void append_page(struct cache *cache, struct page *page, void *context)
{
    struct found_pages *found = context;
    hold_locked(cache, page);
    found->pages = grow_array(found->pages, &found->capacity, found->count + 1, sizeof(page));
    found->pages[found->count++] = page;
}

struct page **pages_snapshot(struct cache *cache, struct page_set *set, size_t *count)
{
    struct found_pages found = {0};
    visit_range(cache, set, 0, UINT64_MAX, append_page, &found);
    *count = found.count;
    return found.pages;
}

struct page *page_insert(struct cache *cache, struct page_set *set, uint64_t index,
                         struct page *page, enum page_state state)
{
    unsigned number = shard_number(set, index);
    struct cache_shard *shard = &cache->shards[number];
    if (!(set->shards >> number & 1))
        set->shards |= UINT64_C(1) << number;
    page->set = set;
    page->index = index;
    pthread_mutex_lock(&shard->mutex);
    struct page *winner = RB_INSERT(page_tree, &shard->pages, page);
    if (winner) {
        hold_locked(cache, winner);
    } else {
        page->shard = shard;
        page->state = state;
        if (set == &cache->metadata)
            cache->metadata_count++;
    }
    pthread_mutex_unlock(&shard->mutex);
    return winner;
}

void page_leave_set(struct cache *cache, struct page *page)
{
    pthread_mutex_lock(&page->shard->mutex);
    if (page->state != PAGE_FAILED)
        leave_set_locked(cache, page);
    pthread_mutex_unlock(&page->shard->mutex);
}

void page_end_loading(struct cache *cache, struct page *page, bool succeeded)
{
    struct cache_shard *shard = page->shard;
    /* The page lost the race to be inserted. */
    if (!shard)
        return;
    if (!succeeded) {
        page_leave_set(cache, page);
        return;
    }
    pthread_mutex_lock(&shard->mutex);
    if (page->state == PAGE_LOADING)
        page->state = PAGE_CLEAN;
    waitq_wake_all(&shard->load_ended);
    pthread_mutex_unlock(&shard->mutex);
}

bool page_wait_loaded(struct page *page)
{
    if (page->state == PAGE_LOADING) {
        pthread_mutex_lock(&page->shard->mutex);
        while (page->state == PAGE_LOADING)
            waitq_wait(&page->shard->load_ended, &page->shard->mutex, "a page");
        pthread_mutex_unlock(&page->shard->mutex);
    }
    return page->state != PAGE_FAILED;
}

static void drop_page(struct cache *cache, struct page *page, void *context UNUSED)
{
    ASSERT(page->state != PAGE_DIRTY && page->state != PAGE_WRITEBACK);
    hold_locked(cache, page);
    leave_set_locked(cache, page);
    put_locked(cache, page->shard, page, &(uint64_t){0});
}

void pages_drop(struct cache *cache, struct page_set *set, uint64_t first, uint64_t end)
{
    visit_range(cache, set, first, end, drop_page, NULL);
}
