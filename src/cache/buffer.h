/*
 * Metadata buffers: pages indexed by their block on the device, verified once as they are read.
 * The journal pins a buffer while it is newer than its home block.
 */
#pragma once

#include "cache/cache.h"

enum {
    MAX_BUFFERS_AHEAD = 32
};

struct buffer_type {
    /* Names the type and its owner. One block seen as two kinds is damage. */
    uint64_t kind;
    /* Returns NULL, or what is wrong. Optional. */
    const char *(*verify)(const void *context, uint64_t pblk, uint8_t *block);
    /* Makes the contents instead of reading them, if it returns true. Optional. */
    bool (*synthesise)(const void *context, uint8_t *block);
    const void *context;
};

/* Suspends. Returns -EIO, or -EUCLEAN with `problem` set. */
int buffer_get(struct cache *cache, uint64_t pblk, const struct buffer_type *type,
               struct page **buffer, const char **problem);
bool buffer_is_cached(struct cache *cache, uint64_t pblk);
/* How many blocks are worth fetching with one that is needed: at most MAX_BUFFERS_AHEAD. */
size_t buffers_worth_fetching(const struct cache *cache);
/* Suspends. Reads the missing ones together. A failure is left for buffer_get() to meet again. */
void buffers_fetch(struct cache *cache, const uint64_t *pblks, size_t count,
                   const struct buffer_type *type);
/* A zeroed buffer for a block that has just been allocated. */
struct page *buffer_create(struct cache *cache, uint64_t pblk, uint64_t kind);
/* Takes a block's buffer out of the cache, and returns a reference to it, or NULL. */
struct page *buffer_detach(struct cache *cache, uint64_t pblk);
