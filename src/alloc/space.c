#include "alloc/space.h"

static uint64_t minus(uint64_t value, uint64_t amount)
{
    return value - min_u64(value, amount);
}

static uint64_t available_locked(const struct volume *volume, enum space_class reach)
{
    const struct space *space = &volume->space;
    uint64_t kept = space->lost_blocks;
    if (reach < SPACE_PROMISED)
        kept += space->reserved.data_blocks + space->reserved.tree_blocks;
    /* A quarter of the pool is for writeback alone: a split can need more than was reserved. */
    if (reach < SPACE_PROMISED)
        kept += reach < SPACE_POOL ? space->pool_blocks : space->pool_blocks / 4;
    if (reach < SPACE_ROOT)
        kept += volume->geometry.root_only_blocks;
    return minus(space->free_blocks, kept);
}

int space_reserve(struct volume *volume, struct reservation wanted, enum space_class reach)
{
    struct space *space = &volume->space;
    pthread_mutex_lock(&space->mutex);
    /* Blocks that fallocate gave must stay writable on a full disk. */
    if (wanted.data_blocks == 0)
        reach = SPACE_POOL;
    bool fits = wanted.data_blocks + wanted.tree_blocks <= available_locked(volume, reach);
    if (fits) {
        space->reserved.data_blocks += wanted.data_blocks;
        space->reserved.tree_blocks += wanted.tree_blocks;
    }
    pthread_mutex_unlock(&space->mutex);
    return fits ? 0 : -ENOSPC;
}

void space_unreserve(struct volume *volume, struct reservation reserved)
{
    struct space *space = &volume->space;
    pthread_mutex_lock(&space->mutex);
    ASSERT(reserved.data_blocks <= space->reserved.data_blocks &&
           reserved.tree_blocks <= space->reserved.tree_blocks);
    space->reserved.data_blocks -= reserved.data_blocks;
    space->reserved.tree_blocks -= reserved.tree_blocks;
    pthread_mutex_unlock(&space->mutex);
}

struct space_report space_report(struct volume *volume)
{
    struct space *space = &volume->space;
    pthread_mutex_lock(&space->mutex);
    uint64_t free_blocks =
        minus(space->free_blocks + space->held_blocks, space->reserved.data_blocks);
    uint64_t usable_blocks = minus(free_blocks, space->lost_blocks);
    struct space_report report = {
        .free_blocks = free_blocks,
        .usable_blocks = usable_blocks,
        .user_blocks = minus(usable_blocks, space->pool_blocks + volume->geometry.root_only_blocks),
        .can_reclaim = space->held_blocks + space->reserved.tree_blocks > 0,
    };
    pthread_mutex_unlock(&space->mutex);
    return report;
}

uint32_t space_take(struct volume *volume, uint32_t wanted, enum space_class reach)
{
    pthread_mutex_lock(&volume->space.mutex);
    uint32_t taken = min_u64(wanted, available_locked(volume, reach));
    volume->space.free_blocks -= taken;
    pthread_mutex_unlock(&volume->space.mutex);
    return taken;
}

void space_give_back(struct volume *volume, uint32_t count)
{
    if (count == 0)
        return;
    pthread_mutex_lock(&volume->space.mutex);
    volume->space.free_blocks += count;
    pthread_mutex_unlock(&volume->space.mutex);
}

void space_write_off(struct volume *volume, struct group *group)
{
    pthread_mutex_lock(&volume->space.mutex);
    pthread_mutex_lock(&group->mutex);
    /* The held ones follow when they are released. */
    if (!atomic_exchange(&group->has_lost_blocks, true))
        volume->space.lost_blocks += group->record.free_blocks - group->held_count;
    pthread_mutex_unlock(&group->mutex);
    pthread_mutex_unlock(&volume->space.mutex);
}
