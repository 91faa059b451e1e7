#include "base/util.h"

#include "base/log.h"

#include <sys/mman.h>
#include <sys/random.h>
#include <sys/utsname.h>

void assert_failed(const char *condition, const char *file, int line)
{
    log_line("bug: %s does not hold at %s:%d", condition, file, line);
    abort();
}

static void *or_exit(void *memory)
{
    if (!memory) {
        log_line("out of memory");
        abort();
    }
    return memory;
}

void *must_alloc(size_t bytes)
{
    return or_exit(malloc(bytes ? bytes : 1));
}

void *must_zalloc(size_t bytes)
{
    return or_exit(calloc(1, bytes ? bytes : 1));
}

void *must_realloc(void *memory, size_t bytes)
{
    return or_exit(realloc(memory, bytes ? bytes : 1));
}

void *must_alloc_aligned(size_t alignment, size_t bytes)
{
    return or_exit(aligned_alloc(alignment, round_up(bytes, alignment)));
}

void *must_zalloc_aligned(size_t bytes)
{
    return memset(must_alloc_aligned(CACHE_LINE_BYTES, bytes), 0, bytes);
}

void *must_map(size_t bytes)
{
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return or_exit(pages == MAP_FAILED ? NULL : pages);
}

char *must_strdup(const char *text)
{
    return or_exit(strdup(text));
}

void *grow_array(void *array, size_t *capacity, size_t wanted, size_t item_bytes)
{
    if (array && wanted <= *capacity)
        return array;
    *capacity = max_u64(max_u64(wanted, 4), *capacity * 2);
    return or_exit(reallocarray(array, *capacity, item_bytes));
}

uint64_t monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + now.tv_nsec;
}

uint64_t boot_clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

struct timespec wall_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now;
}

uint32_t random_u32(void)
{
    uint32_t value;
    /* Early in boot there is no entropy yet; callers need only an unlikely value. */
    if (getrandom(&value, sizeof(value), GRND_NONBLOCK) != sizeof(value))
        value = (uint32_t)(monotonic_ns() * UINT64_C(2654435761));
    return value;
}

uint64_t random_u64(void)
{
    return (uint64_t)random_u32() << 32 | random_u32();
}

bool all_zero(const void *bytes, size_t count)
{
    const uint8_t *first = bytes;
    return count == 0 || (first[0] == 0 && memcmp(first, first + 1, count - 1) == 0);
}

bool kernel_is_older_than(const char *release)
{
    struct utsname system;
    return uname(&system) == 0 && strverscmp(system.release, release) < 0;
}
