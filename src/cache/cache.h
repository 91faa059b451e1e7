/*
 * The page cache: one arena of block-sized pages for file data, metadata and the journal's copies.
 *
 * A page is pinned by references. Without one it is either free or, if it is in a set, a candidate
 * for eviction; dirty pages and those under writeback hold a reference, so only clean ones go.
 * Allocation never waits: with every page pinned it borrows from the heap, and those who pin pages
 * bound themselves. One leaf mutex guards all of it. Only the calls that say so suspend.
 */
#pragma once

#include "lbio_uring/device.h"

enum page_state {
    PAGE_CLEAN,
    PAGE_LOADING,
    PAGE_DIRTY,
    PAGE_WRITEBACK,
    PAGE_FAILED, /* its read or write failed, or it was dropped: it is in no set */
};

struct page {
    uint8_t *data;
    struct page_set *set;
    uint64_t index;
    uint32_t references;
    uint8_t state;
    bool is_borrowed;
    RB_ENTRY(page) node;
    union {
        RB_ENTRY(page) dirty_node;
        TAILQ_ENTRY(page) idle_link;
    };

    /* For those who own the contents, under their own locks. */
    uint64_t kind;             /* metadata: what it was verified as */
    uint32_t transaction_slot; /* metadata: 1 + its place in the running transaction, or 0 */
    uint16_t log_copies;       /* metadata: frozen copies that the log may still replay */
    bool is_new;               /* metadata: made by buffer_create(), and not yet frozen */
    bool reserves_data;        /* dirty data: a block is promised for it */
    uint8_t reserves_tree;     /* dirty data: and so many for the map to grow by */
};

struct reservation {
    uint64_t data_blocks;
    uint64_t tree_blocks;
};

static inline void reservation_add_page(struct reservation *total, const struct page *page)
{
    total->data_blocks += page->reserves_data;
    total->tree_blocks += page->reserves_tree;
}

/* The pages of one file, or of the metadata. Zeroed, it is empty. */
struct page_set {
    RB_HEAD(page_tree, page) pages;
    RB_HEAD(dirty_tree, page) dirty;
    struct dirty_tree writeback;
    struct waitq changed;
};

TAILQ_HEAD(page_queue, page);

struct cache_config {
    uint64_t bytes;
    bool use_pool;
    bool use_fixed_buffers;
    bool lazy_insert;
};

struct cache {
    struct device *device;
    struct cache_config config;
    uint32_t page_bytes;
    size_t page_count;
    void *mapping;
    size_t mapping_bytes;
    uint8_t *arena;
    struct page *pages;
    struct page_pool *pools; /* one for each worker */
    struct page_set metadata;
    _Atomic size_t dirty_count;
    _Atomic size_t writeback_count;

    pthread_mutex_t mutex;
    size_t never_used; /* pages from here on */
    struct page_queue free;
    struct page_queue idle_data; /* least recently used first */
    struct page_queue idle_metadata;
    size_t idle_metadata_count;
};

int cache_create(struct device *device, uint32_t page_bytes, const struct cache_config *config,
                 struct cache **created);
void cache_destroy(struct cache *cache);

/* A private page with one reference and any contents. */
struct page *page_alloc(struct cache *cache);
/* Tops up this worker's pool. Call it while the device is working. */
void page_pool_refill(struct cache *cache);

void page_hold(struct cache *cache, struct page *page);
void page_put(struct cache *cache, struct page *page);
/* Skips NULLs. */
void pages_put(struct cache *cache, struct page *const *pages, size_t count);

/* Fills `pages` with a reference, or NULL, for each index. They may still be loading. */
void pages_find(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                struct page **pages);
struct page *page_find(struct cache *cache, struct page_set *set, uint64_t index);
/* Never replaces a page: if the index is taken, returns a reference to the winner, else NULL. */
struct page *page_insert(struct cache *cache, struct page_set *set, uint64_t index,
                         struct page *page, enum page_state state);
void page_end_loading(struct cache *cache, struct page *page, bool succeeded);
/* Suspends. False if the read failed. */
bool page_wait_loaded(struct cache *cache, struct page *page);
/* Takes pages out of the set, dirty ones too, and returns the blocks that those had reserved. */
struct reservation pages_drop(struct cache *cache, struct page_set *set, uint64_t first,
                              uint64_t end);

/* Suspends while the page is under writeback, so that it may be changed. Returns its state. */
enum page_state page_wait_stable(struct cache *cache, struct page *page);
void page_set_dirty(struct cache *cache, struct page *page);
/* The first run of adjacent dirty pages in [*first, end), at most `limit` long. Returns its length.
 */
size_t pages_find_dirty(struct cache *cache, struct page_set *set, uint64_t *first, uint64_t end,
                        size_t limit);
/* One past the highest dirty index; 0 if there is none. */
uint64_t pages_dirty_end(struct cache *cache, struct page_set *set);
struct dirty_survey {
    size_t pages;
    size_t runs;
    struct reservation reserved;
    bool has_writeback;
};

/* Looks at the first `limit` dirty pages. */
struct dirty_survey pages_survey(struct cache *cache, struct page_set *set, size_t limit);
/* For a run that pages_find_dirty() gave. */
void pages_begin_writeback(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                           struct page **pages);
/* Pages that failed leave the set, so that reads show what the disk holds. */
void pages_end_writeback(struct cache *cache, struct page *const *pages, size_t count,
                         bool succeeded);
/* Suspends until nothing that was under writeback in [first, end) at the call still is. */
void pages_wait_writeback(struct cache *cache, struct page_set *set, uint64_t first, uint64_t end);

/* Between pool.c and index.c, with the mutex held. */
struct page *page_evict_locked(struct cache *cache);
void page_free_locked(struct cache *cache, struct page *page);
