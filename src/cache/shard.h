/* What the files of the cache share: a shard of the index, with its eviction queues. */
#pragma once

#include "cache/cache.h"

enum {
    SHARD_BITS = 6,
    SHARDS = 1 << SHARD_BITS, /* as many as a mask has bits */
};

enum idle_kind {
    IDLE_DATA,
    IDLE_METADATA,
    IDLE_KINDS
};

TAILQ_HEAD(page_queue, page);

struct cache_shard {
    CACHE_ALIGNED pthread_mutex_t mutex;
    RB_HEAD(page_tree, page) pages;
    struct waitq load_ended;
    struct page_queue free;
    struct page_queue idle[IDLE_KINDS]; /* least recently used first */
    /* When each queue's first page became idle, or 0. Eviction reads these without a lock. */
    CACHE_ALIGNED _Atomic uint64_t oldest_ns[IDLE_KINDS];
};

/* With the shard's mutex held. NULL unless a page has been idle since `latest_ns`. */
struct page *shard_evict(struct cache *cache, struct cache_shard *shard, enum idle_kind kind,
                         uint64_t latest_ns);
/* For a page that the caller holds. */
void page_leave_set(struct cache *cache, struct page *page);
