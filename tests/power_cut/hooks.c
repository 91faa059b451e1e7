#include "hooks.h"

#include "inode/inode.h"

WRAP(random_u32);
WRAP(monotonic_ns);
WRAP(fiber_sleep);
WRAP(inode_renew);
WRAP(journal_fair_credits);

static unsigned random_state;
static _Atomic uint64_t virtual_ns;

void hooks_seed(unsigned seed)
{
    random_state = seed;
    virtual_ns = NS_PER_S;
}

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

/* For one fiber at a time, which is enough. */
static struct {
    const struct fiber *fiber;
    const struct inode *inode;
} splitting;

void hooks_split_transactions(const struct inode *inode)
{
    splitting.fiber = fiber_self();
    splitting.inode = inode;
}

void hooks_stop_splitting(void)
{
    if (splitting.fiber == fiber_self())
        splitting.fiber = NULL;
}

int __wrap_inode_renew(struct handle *handle, struct inode *inode, unsigned credits)
{
    if (splitting.fiber == fiber_self() && splitting.inode == inode && random_u32() % 2 == 0) {
        ASSERT(inode_store_and_stop(handle, inode, 0) == 0);
        ASSERT(journal_commit(handle->journal, handle->tid) == 0);
        ASSERT(journal_start(handle->journal, 2 * (credits + INODE_STORE_CREDITS), handle) == 0);
    }
    return __real_inode_renew(handle, inode, credits);
}

/* A file then becomes an orphan when it is unlinked or linked, as a huge one does. */
unsigned __wrap_journal_fair_credits(const struct journal *journal)
{
    return splitting.fiber == fiber_self() ? 0 : __real_journal_fair_credits(journal);
}
