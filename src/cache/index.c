/* Finding pages, their states, and choosing which to evict. */
#include "base/counters.h"
#include "cache/cache.h"

static int compare_pages(const struct page *a, const struct page *b)
{
    return compare_u64(a->index, b->index);
}

RB_DEFINE(page_tree, page, node, compare_pages)
RB_DEFINE(dirty_tree, page, dirty_node, compare_pages)

static struct page *first_from(struct page_set *set, uint64_t index)
{
    struct page key;
    key.index = index;
    return RB_NFIND(page_tree, &set->pages, &key);
}

static struct page *first_dirty_from(struct page_set *set, uint64_t index)
{
    struct page key;
    key.index = index;
    return RB_NFIND(dirty_tree, &set->dirty, &key);
}

static void leave_idle_queue(struct cache *cache, struct page *page)
{
    if (page->set == &cache->metadata) {
        TAILQ_REMOVE(&cache->idle_metadata, page, idle_link);
        cache->idle_metadata_count--;
    } else {
        TAILQ_REMOVE(&cache->idle_data, page, idle_link);
    }
}

static void hold_locked(struct cache *cache, struct page *page)
{
    if (page->references++ == 0)
        leave_idle_queue(cache, page);
}

static void put_locked(struct cache *cache, struct page *page)
{
    DEBUG_ASSERT(page->references > 0);
    if (--page->references > 0)
        return;
    if (!page->set) {
        page_free_locked(cache, page);
    } else if (page->is_borrowed) {
        RB_REMOVE(page_tree, &page->set->pages, page);
        page_free_locked(cache, page);
    } else if (page->set == &cache->metadata) {
        TAILQ_INSERT_TAIL(&cache->idle_metadata, page, idle_link);
        cache->idle_metadata_count++;
    } else {
        TAILQ_INSERT_TAIL(&cache->idle_data, page, idle_link);
    }
}

static void leave_set(struct page *page)
{
    RB_REMOVE(page_tree, &page->set->pages, page);
    page->set = NULL;
}

/* The kernel caches file data too, but nobody else has the metadata: it may keep half. */
struct page *page_evict_locked(struct cache *cache)
{
    struct page *page = TAILQ_FIRST(&cache->idle_data);
    if (!page || cache->idle_metadata_count > cache->page_count / 2)
        page = TAILQ_FIRST(&cache->idle_metadata);
    if (page) {
        leave_idle_queue(cache, page);
        leave_set(page);
        COUNT(cache_evictions, 1);
    }
    return page;
}

void page_hold(struct cache *cache, struct page *page)
{
    pthread_mutex_lock(&cache->mutex);
    hold_locked(cache, page);
    pthread_mutex_unlock(&cache->mutex);
}

void pages_put(struct cache *cache, struct page *const *pages, size_t count)
{
    pthread_mutex_lock(&cache->mutex);
    for (size_t i = 0; i < count; i++)
        if (pages[i])
            put_locked(cache, pages[i]);
    pthread_mutex_unlock(&cache->mutex);
}

void page_put(struct cache *cache, struct page *page)
{
    if (page)
        pages_put(cache, &page, 1);
}

void pages_find(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                struct page **pages)
{
    memset(pages, 0, count * sizeof(*pages));
    pthread_mutex_lock(&cache->mutex);
    struct page *page = first_from(set, first);
    for (; page && page->index - first < count; page = RB_NEXT(page_tree, NULL, page)) {
        hold_locked(cache, page);
        pages[page->index - first] = page;
    }
    pthread_mutex_unlock(&cache->mutex);
}

struct page *page_find(struct cache *cache, struct page_set *set, uint64_t index)
{
    struct page *page;
    pages_find(cache, set, index, 1, &page);
    return page;
}

struct page *page_insert(struct cache *cache, struct page_set *set, uint64_t index,
                         struct page *page, enum page_state state)
{
    page->index = index;
    pthread_mutex_lock(&cache->mutex);
    struct page *winner = RB_INSERT(page_tree, &set->pages, page);
    if (winner) {
        hold_locked(cache, winner);
    } else {
        page->set = set;
        page->state = state;
    }
    pthread_mutex_unlock(&cache->mutex);
    return winner;
}

void page_end_loading(struct cache *cache, struct page *page, bool succeeded)
{
    pthread_mutex_lock(&cache->mutex);
    page->state = succeeded ? PAGE_CLEAN : PAGE_FAILED;
    if (page->set) {
        waitq_wake_all(&page->set->changed);
        if (!succeeded)
            leave_set(page);
    }
    pthread_mutex_unlock(&cache->mutex);
}

static enum page_state wait_while(struct cache *cache, struct page *page, enum page_state state)
{
    pthread_mutex_lock(&cache->mutex);
    while (page->state == state && page->set)
        waitq_wait(&page->set->changed, &cache->mutex, "a page");
    enum page_state now = page->set ? page->state : PAGE_FAILED;
    pthread_mutex_unlock(&cache->mutex);
    return now;
}

bool page_wait_loaded(struct cache *cache, struct page *page)
{
    return wait_while(cache, page, PAGE_LOADING) != PAGE_FAILED;
}

enum page_state page_wait_stable(struct cache *cache, struct page *page)
{
    return wait_while(cache, page, PAGE_WRITEBACK);
}

struct reservation pages_drop(struct cache *cache, struct page_set *set, uint64_t first,
                              uint64_t end)
{
    struct reservation reserved = {0};
    pthread_mutex_lock(&cache->mutex);
    struct page *page;
    while ((page = first_from(set, first)) && page->index < end) {
        ASSERT(page->state != PAGE_WRITEBACK);
        if (page->state == PAGE_DIRTY) {
            RB_REMOVE(dirty_tree, &set->dirty, page);
            cache->dirty_count--;
            page->state = PAGE_CLEAN;
            reservation_add_page(&reserved, page);
        } else {
            hold_locked(cache, page);
        }
        leave_set(page);
        put_locked(cache, page);
    }
    waitq_wake_all(&set->changed);
    pthread_mutex_unlock(&cache->mutex);
    return reserved;
}

void page_set_dirty(struct cache *cache, struct page *page)
{
    pthread_mutex_lock(&cache->mutex);
    ASSERT(page->state == PAGE_CLEAN && page->set);
    page->state = PAGE_DIRTY;
    page->references++;
    RB_INSERT(dirty_tree, &page->set->dirty, page);
    cache->dirty_count++;
    pthread_mutex_unlock(&cache->mutex);
}

size_t pages_find_dirty(struct cache *cache, struct page_set *set, uint64_t *first, uint64_t end,
                        size_t limit)
{
    size_t count = 0;
    pthread_mutex_lock(&cache->mutex);
    struct page *page = first_dirty_from(set, *first);
    if (page)
        *first = page->index;
    while (page && page->index == *first + count && page->index < end && count < limit) {
        count++;
        page = RB_NEXT(dirty_tree, NULL, page);
    }
    pthread_mutex_unlock(&cache->mutex);
    return count;
}

uint64_t pages_dirty_end(struct cache *cache, struct page_set *set)
{
    pthread_mutex_lock(&cache->mutex);
    struct page *last = RB_MAX(dirty_tree, &set->dirty);
    uint64_t end = last ? last->index + 1 : 0;
    pthread_mutex_unlock(&cache->mutex);
    return end;
}

struct dirty_survey pages_survey(struct cache *cache, struct page_set *set, size_t limit)
{
    pthread_mutex_lock(&cache->mutex);
    struct dirty_survey survey = {.has_writeback = !RB_EMPTY(&set->writeback)};
    uint64_t run_end = UINT64_MAX;
    struct page *page = RB_MIN(dirty_tree, &set->dirty);
    for (; page && survey.pages < limit; page = RB_NEXT(dirty_tree, NULL, page)) {
        survey.pages++;
        survey.runs += page->index != run_end;
        run_end = page->index + 1;
        reservation_add_page(&survey.reserved, page);
    }
    pthread_mutex_unlock(&cache->mutex);
    return survey;
}

void pages_begin_writeback(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                           struct page **pages)
{
    pthread_mutex_lock(&cache->mutex);
    for (size_t i = 0; i < count; i++) {
        struct page *page = pages[i] = first_dirty_from(set, first + i);
        ASSERT(page && page->index == first + i);
        RB_REMOVE(dirty_tree, &set->dirty, page);
        RB_INSERT(dirty_tree, &set->writeback, page);
        page->state = PAGE_WRITEBACK;
    }
    cache->writeback_count += count;
    cache->dirty_count -= count;
    pthread_mutex_unlock(&cache->mutex);
}

void pages_end_writeback(struct cache *cache, struct page *const *pages, size_t count,
                         bool succeeded)
{
    pthread_mutex_lock(&cache->mutex);
    struct page_set *set = pages[0]->set;
    for (size_t i = 0; i < count; i++) {
        RB_REMOVE(dirty_tree, &set->writeback, pages[i]);
        pages[i]->state = PAGE_CLEAN;
        if (!succeeded)
            leave_set(pages[i]);
        put_locked(cache, pages[i]);
    }
    cache->writeback_count -= count;
    waitq_wake_all(&set->changed);
    pthread_mutex_unlock(&cache->mutex);
}

/* Moves up through the range, so that a busy writer cannot keep it waiting for ever. */
void pages_wait_writeback(struct cache *cache, struct page_set *set, uint64_t first, uint64_t end)
{
    pthread_mutex_lock(&cache->mutex);
    struct page *page = RB_MAX(dirty_tree, &set->writeback);
    end = page ? min_u64(end, page->index + 1) : 0;
    struct page key;
    key.index = first;
    while ((page = RB_NFIND(dirty_tree, &set->writeback, &key)) && page->index < end) {
        key.index = page->index;
        waitq_wait(&set->changed, &cache->mutex, "writeback");
    }
    pthread_mutex_unlock(&cache->mutex);
}
