/*
 * The page cache: one arena of block-sized pages for file data, metadata and the journal's copies.
 *
 * A page is pinned by references. Without one it is either free or, if it is in a set, a candidate
 * for eviction; dirty pages and those under writeback hold a reference, so only clean ones go.
 * Allocation never waits: with every page pinned it borrows from the heap, and callers must limit
 * how many pages they pin.
 *
 * No lock covers the whole cache. The index and the eviction queues are sharded by set and offset,
 * so that even the readers of one file rarely meet. A set has a mutex of its own for its dirty
 * pages, which comes before a shard's. Only the calls that say so suspend.
 */
#pragma once

#include "base/shared_types.h"
#include "lbio_uring/device.h"

enum page_state {
    PAGE_CLEAN,
    PAGE_LOADING,
    PAGE_DIRTY,
    PAGE_WRITEBACK,
    PAGE_FAILED, /* its read or write failed, or it was dropped: it is in no set */
};

/* Where a page's data lies. Only the arena's pages stay cached without a reference. */
enum page_memory {
    MEMORY_ARENA,
    MEMORY_HEAP,
    MEMORY_CALLER,
};

#define SECTOR_BYTES 512

struct page {
    uint8_t *data;
    /* Valid from the page's insertion until it is freed. */
    struct page_set *set;
    struct cache_shard *shard;
    uint64_t index;
    _Atomic uint32_t references;
    _Atomic uint8_t state;
    uint8_t memory;
    RB_ENTRY(page) node;
    union {
        struct {
            RB_ENTRY(page) dirty_node;
            uint64_t dirtied_as; /* its set's `dirtyings` when it became dirty */
        };
        struct {
            TAILQ_ENTRY(page) idle_link;
            uint64_t idle_since_ns;
        };
    };

    /* For the layers that own the contents, under their own locks. */
    uint64_t kind;             /* metadata: what it was verified as */
    uint32_t transaction_slot; /* metadata: 1 + its place in the running transaction, or 0 */
    uint16_t log_copies;       /* metadata: frozen copies that the log may still replay */
    bool is_new;               /* metadata: made by buffer_create(), and not yet written */
    bool reserves_data;        /* dirty data: a block is promised for it */
    uint8_t reserves_tree;     /* dirty data: blocks promised for the map to grow by */
    uint8_t first_changed;     /* dirty data: the sectors outside these two match its block */
    uint8_t end_changed;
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
    uint32_t number;         /* chooses its shards. Its address would make no two runs alike. */
    _Atomic uint64_t shards; /* a bit for each shard that has held one of its pages */
    pthread_mutex_t mutex;
    RB_HEAD(dirty_tree, page) dirty;
    struct dirty_tree writeback;
    uint64_t dirtyings;
    struct waitq writeback_ended;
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
    struct cache_shard *shards;
    struct page_set metadata;

    CACHE_ALIGNED _Atomic size_t never_used; /* pages from here on, which are not yet resident */
    _Atomic uint64_t shards_with_free_pages; /* a bit for each */
    _Atomic size_t metadata_count;
    CACHE_ALIGNED _Atomic size_t dirty_count;
    _Atomic size_t writeback_count;
};

/* pool.c */

int cache_create(struct device *device, uint32_t page_bytes, const struct cache_config *config,
                 struct cache **created);
void cache_destroy(struct cache *cache);

/* A private page with one reference and any contents. */
struct page *page_alloc(struct cache *cache);
/* A private page on the caller's memory, which must stay until the page has left its set. */
struct page *page_wrap(const uint8_t *data);
/* Tops up this worker's pool. Call it while the device is working. */
void page_pool_refill(struct cache *cache);

/* index.c */

/* One more reference, for a caller who has one. */
void page_hold(struct page *page);
void page_put(struct cache *cache, struct page *page);
/* Skips NULLs. */
void pages_put(struct cache *cache, struct page *const *pages, size_t count);

/* Fills `pages` with a reference, or NULL, for each index. They may still be loading. */
void pages_find(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                struct page **pages);
struct page *page_find(struct cache *cache, struct page_set *set, uint64_t index);
/* References to all the set's pages, in no order, in an array to free(). */
struct page **pages_snapshot(struct cache *cache, struct page_set *set, size_t *count);
/* Never replaces a page: if the index is taken, returns a reference to the winner, else NULL. */
struct page *page_insert(struct cache *cache, struct page_set *set, uint64_t index,
                         struct page *page, enum page_state state);
void page_end_loading(struct cache *cache, struct page *page, bool succeeded);
/* Suspends. False if the read failed. */
bool page_wait_loaded(struct page *page);
/* Takes pages out of the set. None of them may be dirty or under writeback. */
void pages_drop(struct cache *cache, struct page_set *set, uint64_t first, uint64_t end);

/* dirty.c */

/* Takes the dirty pages out of the set unwritten, and returns the blocks that they had reserved. */
struct reservation pages_cancel_dirty(struct cache *cache, struct page_set *set, uint64_t first,
                                      uint64_t end);
/* Suspends while the page is under writeback, so that it may be changed. Returns its state. */
enum page_state page_wait_stable(struct page *page);
void page_set_dirty(struct cache *cache, struct page *page);

/* A walk over dirty pages. It skips those dirtied later, so no writer can keep it going. */
struct dirty_sweep {
    uint64_t next;
    uint64_t end;
    uint64_t dirtyings;
};

struct dirty_sweep pages_begin_sweep(struct page_set *set, uint64_t first, uint64_t end);
/* Moves `next` to the sweep's next run of adjacent pages, and returns its length, at most `limit`.
 */
size_t pages_find_dirty(struct page_set *set, struct dirty_sweep *sweep, size_t limit);

struct dirty_survey {
    size_t pages;
    size_t runs;
    struct reservation reserved;
    bool has_writeback;
};

/* Looks at the first `limit` dirty pages. */
struct dirty_survey pages_survey(struct page_set *set, size_t limit);
/* For a run that pages_find_dirty() gave. */
void pages_begin_writeback(struct cache *cache, struct page_set *set, uint64_t first, size_t count,
                           struct page **pages);
/* Pages that failed leave the set, so that reads show what the disk holds. */
void pages_end_writeback(struct cache *cache, struct page *const *pages, size_t count,
                         bool succeeded);
/* Suspends until nothing that was under writeback in [first, end) at the call still is. */
void pages_wait_writeback(struct page_set *set, uint64_t first, uint64_t end);
