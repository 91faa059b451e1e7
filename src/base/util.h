/* What nearly every file needs: asserts, small arithmetic, allocation and the clocks. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)
#define NO_DEADLINE UINT64_MAX

#define ARRAY_LEN(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define PRINTF_LIKE(format_at) __attribute__((format(printf, (format_at), (format_at) + 1)))
#define CACHE_LINE_BYTES 64
/* On a first member: keeps items that different workers change off each other's cache lines. */
#define CACHE_ALIGNED _Alignas(CACHE_LINE_BYTES)
#define UNUSED __attribute__((unused))

/* For our own broken promises only, never for what a disk or a client sent. */
#define ASSERT(condition) ((condition) ? (void)0 : assert_failed(#condition, __FILE__, __LINE__))

/* For hot paths, and for slips that a release survives better than it would a crash. */
#ifdef AIOSFS_DEBUG
#define DEBUG_ASSERT(condition) ASSERT(condition)
#else
#define DEBUG_ASSERT(condition) ((void)sizeof(condition))
#endif

_Noreturn void assert_failed(const char *condition, const char *file, int line);

/*
 * These end the process when memory runs out. An operation cannot be rolled back half way, and
 * the journal makes an exit as safe as a power cut.
 */
void *must_alloc(size_t bytes) __attribute__((returns_nonnull));
void *must_zalloc(size_t bytes) __attribute__((returns_nonnull));
void *must_realloc(void *memory, size_t bytes) __attribute__((returns_nonnull));
void *must_alloc_aligned(size_t alignment, size_t bytes) __attribute__((returns_nonnull));
/* For a type with CACHE_ALIGNED members. */
void *must_zalloc_aligned(size_t bytes) __attribute__((returns_nonnull));
/* Zeroed pages, to munmap(). */
void *must_map(size_t bytes) __attribute__((returns_nonnull));
char *must_strdup(const char *text) __attribute__((returns_nonnull));

/* Returns `array`, reallocated if need be so that it holds `wanted` items. */
void *grow_array(void *array, size_t *capacity, size_t wanted, size_t item_bytes)
    __attribute__((returns_nonnull));

uint64_t monotonic_ns(void);
/* Unlike the above, it goes on while the machine is suspended. */
uint64_t boot_clock_ns(void);
struct timespec wall_clock(void);
uint32_t random_u32(void);
uint64_t random_u64(void);
bool all_zero(const void *bytes, size_t count);

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline int compare_u64(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/* Spreads neighbouring keys over 2^bits buckets. */
static inline unsigned hash_to_bits(uint64_t key, unsigned bits)
{
    return key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits);
}

/* Writes only if it must, so that a value which rarely grows stays in every CPU's cache. */
static inline void atomic_raise(_Atomic uint64_t *value, uint64_t least)
{
    uint64_t seen = *value;
    while (seen < least && !atomic_compare_exchange_weak(value, &seen, least))
        continue;
}

static inline uint64_t div_round_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return div_round_up(value, unit) * unit;
}

static inline bool is_power_of_two(uint64_t value)
{
    return value != 0 && (value & (value - 1)) == 0;
}

/* The length in UTF-8 of the control character that begins the string, or 0. It must not be "". */
static inline size_t control_length(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] == 0xc2 && bytes[1] >= 0x80 && bytes[1] < 0xa0)
        return 2;
    return bytes[0] < ' ' || bytes[0] == 0x7f;
}

bool kernel_is_older_than(const char *release);
