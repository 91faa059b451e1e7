#include "hooks.h"

#include "alloc/blocks.h"
#include "format/jbd2.h"

enum safeguard {
    FLUSH,
    REVOKE,
    DATA_WAIT,
    FREE_HOLD,
    NOTHING,
};

static enum safeguard broken = NOTHING;
static unsigned random_state;
static _Atomic uint64_t virtual_ns;

void hooks_seed(unsigned seed)
{
    random_state = seed;
    virtual_ns = NS_PER_S;
}

bool hooks_break(const char *safeguard)
{
    static const char *const names[] = {"flush", "revoke", "data-wait", "free-hold"};
    for (broken = 0; broken < NOTHING && strcmp(safeguard, names[broken]) != 0;)
        broken++;
    return broken != NOTHING;
}

#define WRAP(name) extern __typeof__(name) __real_##name, __wrap_##name

WRAP(random_u32);
WRAP(monotonic_ns);
WRAP(fiber_sleep);
WRAP(device_flush);
WRAP(jbd2_revoke_encode);
WRAP(journal_order_data);
WRAP(blocks_free);

uint32_t __wrap_random_u32(void)
{
    return rand_r(&random_state);
}

uint64_t __wrap_monotonic_ns(void)
{
    return atomic_fetch_add(&virtual_ns, 100 * NS_PER_US);
}

void __wrap_fiber_sleep(uint64_t duration_ns)
{
    virtual_ns += duration_ns;
    fiber_yield();
}

int __wrap_device_flush(struct device *device)
{
    return broken == FLUSH ? 0 : __real_device_flush(device);
}

void __wrap_jbd2_revoke_encode(const struct jbd2_super *super, uint32_t sequence,
                               const uint64_t *pblks, unsigned count, uint8_t *block)
{
    __real_jbd2_revoke_encode(super, sequence, pblks, broken == REVOKE ? 0 : count, block);
}

struct transaction *__wrap_journal_order_data(struct handle *handle)
{
    return broken == DATA_WAIT ? NULL : __real_journal_order_data(handle);
}

int __wrap_blocks_free(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    int err = __real_blocks_free(handle, volume, pblk, count);
    if (broken == FREE_HOLD)
        blocks_release_committed(volume, handle->tid);
    return err;
}
