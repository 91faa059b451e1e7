/*
 * Linked into the daemon, this counts how often each lock is taken for each kind of FUSE request,
 * libfuse's included, and by which workers. At exit it writes a line for each to the file that
 * AIOSFS_LOCK_CENSUS names: opcode, mode, count, a mask of workers, and a caller for addr2line.
 */
#include "fuse/server.h"

#include <dlfcn.h>
#include <linux/fuse.h>
#include <stdio.h>

#define WRAP(name) __typeof__(name) __real_##name, __wrap_##name
WRAP(lock_shared);
WRAP(lock_exclusive);
WRAP(server_dispatch);

enum {
    TABLE_BITS = 18,
    /* User addresses leave a key's top bits free for the opcode and the mode. */
    ADDRESS_BITS = 52,
    MODE_BITS = 2,
};

enum mode {
    MODE_REQUEST, /* no lock: the request itself */
    MODE_SHARED,
    MODE_EXCLUSIVE,
};

static struct tally {
    _Atomic uint64_t key;
    _Atomic uint64_t count;
    _Atomic uint64_t workers;
    const void *_Atomic caller;
} tallies[1 << TABLE_BITS];

static void count(uint64_t opcode, enum mode mode, const void *lock, const void *caller)
{
    uint64_t key = (opcode << MODE_BITS | mode) << ADDRESS_BITS | (uintptr_t)lock;
    for (size_t tries = 0; tries < ARRAY_LEN(tallies); tries++) {
        struct tally *tally =
            &tallies[(hash_to_bits(key, TABLE_BITS) + tries) % ARRAY_LEN(tallies)];
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&tally->key, &found, key) || found == key) {
            tally->count++;
            tally->workers |= UINT64_C(1) << worker_self()->index % 64;
            tally->caller = caller;
            return;
        }
    }
    abort();
}

static void count_for_request(enum mode mode, const void *lock, const void *caller)
{
    if (fiber_self() && current_request() && current_request()->opcode)
        count(current_request()->opcode, mode, lock, caller);
}

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    static __typeof__(pthread_mutex_lock) *_Atomic real;
    if (!real)
        real = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    count_for_request(MODE_EXCLUSIVE, mutex, __builtin_return_address(0));
    return real(mutex);
}

void __wrap_lock_shared(struct fiber_lock *lock, enum lock_rank rank)
{
    count_for_request(MODE_SHARED, lock, __builtin_return_address(0));
    __real_lock_shared(lock, rank);
}

void __wrap_lock_exclusive(struct fiber_lock *lock, enum lock_rank rank)
{
    count_for_request(MODE_EXCLUSIVE, lock, __builtin_return_address(0));
    __real_lock_exclusive(lock, rank);
}

void __wrap_server_dispatch(struct endpoint *endpoint, uint8_t *message, size_t bytes,
                            struct ring_entry *entry)
{
    count(((const struct fuse_in_header *)message)->opcode, MODE_REQUEST, NULL, NULL);
    __real_server_dispatch(endpoint, message, bytes, entry);
}

static FILE *out;

/* Before the daemon is confined. */
__attribute__((constructor)) static void open_census(void)
{
    const char *path = getenv("AIOSFS_LOCK_CENSUS");
    out = path ? fopen(path, "we") : NULL;
}

__attribute__((destructor)) static void write_census(void)
{
    static const char *const modes[] = {"request", "shared", "exclusive"};
    if (!out)
        return;
    for (const struct tally *tally = tallies; tally < tallies + ARRAY_LEN(tallies); tally++) {
        Dl_info place = {.dli_fname = "-"};
        if (tally->key == 0)
            continue;
        dladdr(tally->caller, &place);
        fprintf(out, "%" PRIu64 " %s %" PRIu64 " %" PRIu64 " %#tx %s\n",
                tally->key >> (ADDRESS_BITS + MODE_BITS),
                modes[(tally->key >> ADDRESS_BITS) % (1 << MODE_BITS)], tally->count,
                tally->workers, (const char *)tally->caller - (const char *)place.dli_fbase,
                place.dli_fname);
    }
    fclose(out);
}
