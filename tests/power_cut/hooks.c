#include "hooks.h"

#include "alloc/blocks.h"
#include "format/jbd2.h"

enum safeguard {
    FLUSH,
    REVOKE,
    DATA_WAIT,
    FREE_HOLD,
    WHOLE_SUM,
    FLUSH_FIRST,
    RELOG,
    DATA_REVOKE,
    LOG_READ,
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
    static const char *const names[NOTHING] = {
        "flush",       "revoke", "data-wait",   "free-hold", "whole-sum",
        "flush-first", "relog",  "data-revoke", "log-read",
    };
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
WRAP(jbd2_commit_encode);
WRAP(device_is_flushed);
WRAP(journal_data_is_live);
WRAP(journal_forget_data);
WRAP(journal_read_data);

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

void __wrap_jbd2_commit_encode(const struct jbd2_super *super, uint32_t sequence,
                               struct timespec time, uint32_t whole_sum, uint8_t *block)
{
    struct jbd2_super used = *super;
    if (broken == WHOLE_SUM)
        used.compat = 0;
    __real_jbd2_commit_encode(&used, sequence, time, whole_sum, block);
}

bool __wrap_device_is_flushed(struct device *device, uint64_t ticket)
{
    return broken == FLUSH_FIRST || __real_device_is_flushed(device, ticket);
}

bool __wrap_journal_data_is_live(struct journal *journal, uint64_t pblk, uint32_t *count)
{
    return broken != RELOG && __real_journal_data_is_live(journal, pblk, count);
}

void __wrap_journal_forget_data(struct handle *handle, uint64_t pblk, uint32_t count)
{
    if (broken != DATA_REVOKE)
        __real_journal_forget_data(handle, pblk, count);
}

bool __wrap_journal_read_data(struct journal *journal, uint64_t pblk, uint8_t *data)
{
    return broken != LOG_READ && __real_journal_read_data(journal, pblk, data);
}
