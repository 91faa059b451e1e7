/*
 * What the linker swaps. Every checksum is 0, here and in the bases, so damage passes them and
 * reaches the logic behind; damage to a checksum itself still fails. Time and chance are fixed.
 */
#include "hooks.h"

#include "base/checksum.h"
#include "cache/cache.h"
#include "drive.h"
#include "format/superblock.h"
#include "sched/fiber.h"

#define WRAP(name) extern __typeof__(name) __real_##name, __wrap_##name

WRAP(crc32c);
WRAP(crc32c_without_field);
WRAP(crc32_big_endian);
WRAP(random_u32);
WRAP(monotonic_ns);
WRAP(fiber_sleep);
WRAP(page_alloc);
WRAP(superblock_parse);

static _Atomic uint64_t virtual_ns;

void hooks_next_trial(void)
{
    /* Far enough that no rate limit remembers the last one. */
    virtual_ns = round_up(virtual_ns + 1, 60 * NS_PER_S);
}

/* Reads both ends, so that ASan still sees a range that is too long. */
static uint32_t zero_sum(const volatile uint8_t *bytes, size_t count)
{
    if (count > 0) {
        (void)bytes[0];
        (void)bytes[count - 1];
    }
    return 0;
}

uint32_t __wrap_crc32c(uint32_t seed UNUSED, const void *bytes, size_t count)
{
    return zero_sum(bytes, count);
}

uint32_t __wrap_crc32c_without_field(uint32_t seed UNUSED, const void *bytes, size_t count,
                                     size_t field_offset, size_t field_bytes)
{
    ASSERT(field_offset + field_bytes <= count);
    return zero_sum(bytes, count);
}

uint32_t __wrap_crc32_big_endian(uint32_t seed UNUSED, const void *bytes, size_t count)
{
    return zero_sum(bytes, count);
}

uint32_t __wrap_random_u32(void)
{
    return 7;
}

uint64_t __wrap_monotonic_ns(void)
{
    return virtual_ns;
}

void __wrap_fiber_sleep(uint64_t duration_ns)
{
    virtual_ns += duration_ns;
    fiber_yield();
}

/* In the arena, a read past the end of a block would land unseen in the next. */
struct page *__wrap_page_alloc(struct cache *cache)
{
    static uint8_t *blocks[3][CACHE_BYTES / KIB]; /* for each block size, and each page */
    struct page *page = __real_page_alloc(cache);
    if (page->memory != MEMORY_ARENA)
        return page;
    uint8_t **block = &blocks[cache->page_bytes / (2 * KIB)][page - cache->pages];
    if (!*block)
        *block = must_alloc_aligned(cache->page_bytes, cache->page_bytes);
    page->data = *block;
    return page;
}

/* The volume is what its superblock says, and replay can change that. */
const char *__wrap_superblock_parse(const struct ext2_super_block *super, struct geometry *geometry)
{
    const char *problem = __real_superblock_parse(super, geometry);
    if (!problem)
        drive_allow_writes(geometry->block_count << geometry->block_shift);
    return problem;
}
