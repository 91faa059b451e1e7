/* A set's dirty pages, and those under writeback. Being either holds a reference. */
#include "cache/shard.h"

static int compare_pages(const struct page *a, const struct page *b)
{
    return compare_u64(a->index, b->index);
}

RB_DEFINE(dirty_tree, page, dirty_node, compare_pages)

static struct page *first_from(struct dirty_tree *tree, uint64_t index)
{
    struct page key;
    key.index = index;
    return RB_NFIND(dirty_tree, tree, &key);
}

enum page_state page_wait_stable(struct page *page)
{
    struct page_set *set = page->set;
    if (page->state == PAGE_WRITEBACK) {
        pthread_mutex_lock(&set->mutex);
        while (page->state == PAGE_WRITEBACK)
            waitq_wait(&set->writeback_ended, &set->mutex, "a page");
        pthread_mutex_unlock(&set->mutex);
    }
    return page->state;
}

void page_set_dirty(struct cache *cache, struct page *page)
{
    struct page_set *set = page->set;
    page_hold(page);
    pthread_mutex_lock(&set->mutex);
    ASSERT(page->state == PAGE_CLEAN);
    page->state = PAGE_DIRTY;
    page->dirtied_as = ++set->dirtyings;
    RB_INSERT(dirty_tree, &set->dirty, page);
    cache->dirty_count++;
    pthread_mutex_unlock(&set->mutex);
}

struct reservation pages_cancel_dirty(struct cache *cache, struct page_set *set, uint64_t first,
                                      uint64_t end)
{
    struct reservation reserved = {0};
    pthread_mutex_lock(&set->mutex);
    struct page *page;
    while ((page = first_from(&set->dirty, first)) && page->index < end) {
        RB_REMOVE(dirty_tree, &set->dirty, page);
        cache->dirty_count--;
        reservation_add_page(&reserved, page);
        page_leave_set(cache, page);
        page_put(cache, page);
    }
    pthread_mutex_unlock(&set->mutex);
    return reserved;
}

struct dirty_sweep pages_begin_sweep(struct page_set *set, uint64_t first, uint64_t end)
{
    pthread_mutex_lock(&set->mutex);
    struct page *last = RB_MAX(dirty_tree, &set->dirty);
    struct dirty_sweep sweep = {first, last ? min_u64(end, last->index + 1) : 0, set->dirtyings};
    pthread_mutex_unlock(&set->mutex);
    return sweep;
}

size_t pages_find_dirty(struct page_set *set, struct dirty_sweep *sweep, size_t limit)
{
    size_t count = 0;
    pthread_mutex_lock(&set->mutex);
    struct page *page = first_from(&set->dirty, sweep->next);
    while (page && page->index < sweep->end && page->dirtied_as > sweep->dirtyings)
        page = RB_NEXT(dirty_tree, NULL, page);
    if (page)
        sweep->next = page->index;
    while (page && page->index == sweep->next + count && page->index < sweep->end &&
           page->dirtied_as <= sweep->dirtyings && count < limit) {
        count++;
        page = RB_NEXT(dirty_tree, NULL, page);
    }
    pthread_mutex_unlock(&set->mutex);
    return count;
}

struct dirty_survey pages_survey(struct page_set *set, size_t limit)
{
    pthread_mutex_lock(&set->mutex);
    struct dirty_survey survey = {.has_writeback = !RB_EMPTY(&set->writeback)};
    uint64_t run_end = UINT64_MAX;
    struct page *page = RB_MIN(dirty_tree, &set->dirty);
    for (; page && survey.pages < limit; page = RB_NEXT(dirty_tree, NULL, page)) {
        survey.pages++;
        survey.runs += page->index != run_end;
        run_end = page->index + 1;
        reservation_add_page(&survey.reserved, page);
    }
    pthread_mutex_unlock(&set->mutex);
    return survey;
}

void pages_begin_writeback(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                           struct page **pages)
{
    pthread_mutex_lock(&set->mutex);
    struct page *next = first_from(&set->dirty, first);
    for (size_t i = 0; i < count; i++) {
        struct page *page = pages[i] = next;
        ASSERT(page && page->index == first + i);
        next = RB_NEXT(dirty_tree, NULL, page);
        RB_REMOVE(dirty_tree, &set->dirty, page);
        RB_INSERT(dirty_tree, &set->writeback, page);
        page->state = PAGE_WRITEBACK;
    }
    cache->writeback_count += count;
    cache->dirty_count -= count;
    pthread_mutex_unlock(&set->mutex);
}

void pages_end_writeback(struct cache *cache, struct page *const *pages, size_t count,
                         bool succeeded)
{
    struct page_set *set = pages[0]->set;
    pthread_mutex_lock(&set->mutex);
    for (size_t i = 0; i < count; i++) {
        RB_REMOVE(dirty_tree, &set->writeback, pages[i]);
        if (succeeded)
            pages[i]->state = PAGE_CLEAN;
        else
            page_leave_set(cache, pages[i]);
    }
    pages_put(cache, pages, count);
    cache->writeback_count -= count;
    waitq_wake_all(&set->writeback_ended);
    pthread_mutex_unlock(&set->mutex);
}

/* Moves up through the range, so that a busy writer cannot keep it waiting for ever. */
void pages_wait_writeback(struct page_set *set, uint64_t first, uint64_t end)
{
    pthread_mutex_lock(&set->mutex);
    struct page *page = RB_MAX(dirty_tree, &set->writeback);
    end = page ? min_u64(end, page->index + 1) : 0;
    while ((page = first_from(&set->writeback, first)) && page->index < end) {
        first = page->index;
        waitq_wait(&set->writeback_ended, &set->mutex, "writeback");
    }
    pthread_mutex_unlock(&set->mutex);
}
