/*
 * What the client's page cache may hold of a file. The kernel tells us neither of a mapping nor of
 * a store to one, so this is inferred from what was opened, read and written, and errs towards
 * "may".
 */
#pragma once

#include "base/util.h"

#include <unistd.h>

/* Logical blocks. It is empty if `end` is 0. */
struct span {
    _Alignas(uint64_t) uint32_t first;
    uint32_t end;
};

struct client_cache {
    _Atomic struct span pages;
    _Atomic struct span holes; /* pages that the client may hold where we have no data */
    _Atomic struct span read_since_sums;
    atomic_uint writers;            /* open files through which the client can dirty pages */
    atomic_uint privileged_writers; /* those of them that may use the reserved blocks */
    atomic_uint overwriters;        /* writers opened before `chattr +a`, so not bound by it */
};

static inline bool span_has(struct span span, uint64_t lblk)
{
    return lblk >= span.first && lblk < span.end;
}

static inline void span_widen(_Atomic struct span *span, struct span by)
{
    struct span seen = *span;
    while (!span_has(seen, by.first) || seen.end < by.end) {
        struct span wider = {seen.end ? min_u64(seen.first, by.first) : by.first,
                             max_u64(seen.end, by.end)};
        if (by.end == 0 || atomic_compare_exchange_weak(span, &seen, wider))
            return;
    }
}

/* The blocks of the whole pages that those bytes touch. */
static inline struct span span_of_pages(uint64_t offset, uint64_t bytes, uint32_t block_shift)
{
    uint64_t unit = max_u64(getpagesize(), 1U << block_shift);
    uint64_t first = min_u64(offset / unit * unit >> block_shift, UINT32_MAX);
    uint64_t end = min_u64(round_up(offset + bytes, unit) >> block_shift, UINT32_MAX);
    return first < end ? (struct span){first, end} : (struct span){0};
}
