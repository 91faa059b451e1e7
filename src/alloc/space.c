#include "alloc/space.h"

enum {
    /* While space is plentiful, a worker reserves so many ahead, for data and for trees alike. */
    SPARE_BLOCKS = 512
};

static uint64_t minus(uint64_t value, uint64_t amount)
{
    return value - min_u64(value, amount);
}

static uint64_t available_locked(const struct volume *volume, enum space_class space_class)
{
    const struct space *space = &volume->space;
    uint64_t kept = space->lost_clusters;
    if (space_class < SPACE_PROMISED)
        kept += space->reserved.data_blocks + space->reserved.tree_blocks;
    /* A quarter of the pool is for writeback alone: a split can need more than was reserved. */
    if (space_class < SPACE_PROMISED)
        kept += space_class < SPACE_POOL ? space->pool_clusters : space->pool_clusters / 4;
    if (space_class < SPACE_RESERVED)
        kept += clusters_for(&volume->geometry, volume->geometry.root_only_blocks);
    return minus(space->free_clusters, kept);
}

static void add(struct reservation *total, struct reservation more)
{
    total->data_blocks += more.data_blocks;
    total->tree_blocks += more.tree_blocks;
}

static bool try_subtract(struct reservation *total, struct reservation less)
{
    if (less.data_blocks > total->data_blocks || less.tree_blocks > total->tree_blocks)
        return false;
    total->data_blocks -= less.data_blocks;
    total->tree_blocks -= less.tree_blocks;
    return true;
}

/* With the space's mutex held. */
static void set_spare(struct space *space, struct worker_reserve *reserve, struct reservation spare)
{
    pthread_mutex_lock(&reserve->mutex);
    ASSERT(try_subtract(&space->reserved, reserve->spare));
    reserve->spare = spare;
    add(&space->reserved, spare);
    pthread_mutex_unlock(&reserve->mutex);
}

/* With the space's mutex held. The counts are then exact. */
static void recall_spares(struct volume *volume)
{
    struct space *space = &volume->space;
    for (unsigned i = 0; space->has_spares && i < volume->device->sched->config.workers; i++)
        set_spare(space, &space->reserves[i], (struct reservation){0});
    space->has_spares = false;
}

/* With the space's mutex held. Spares exist only while anyone could have that many more blocks. */
static bool keep_spares_beside(struct volume *volume, uint64_t blocks)
{
    bool is_plentiful = available_locked(volume, SPACE_USER) >= blocks + 2 * (uint64_t)SPARE_BLOCKS;
    if (!is_plentiful)
        recall_spares(volume);
    return is_plentiful;
}

int space_reserve(struct volume *volume, struct reservation wanted, enum space_class space_class)
{
    struct space *space = &volume->space;
    struct worker_reserve *reserve = &space->reserves[worker_self()->index];
    pthread_mutex_lock(&reserve->mutex);
    bool fits = try_subtract(&reserve->spare, wanted);
    pthread_mutex_unlock(&reserve->mutex);
    if (fits)
        return 0;

    /* Blocks that fallocate gave must stay writable on a full disk. */
    if (wanted.data_blocks == 0)
        space_class = SPACE_POOL;
    uint64_t blocks = wanted.data_blocks + wanted.tree_blocks;
    pthread_mutex_lock(&space->mutex);
    if (keep_spares_beside(volume, blocks)) {
        set_spare(space, reserve, (struct reservation){SPARE_BLOCKS, SPARE_BLOCKS});
        space->has_spares = true;
    }
    fits = blocks <= available_locked(volume, space_class);
    if (fits)
        add(&space->reserved, wanted);
    pthread_mutex_unlock(&space->mutex);
    return fits ? 0 : -ENOSPC;
}

void space_unreserve(struct volume *volume, struct reservation reserved)
{
    if (reserved.data_blocks + reserved.tree_blocks == 0)
        return;
    pthread_mutex_lock(&volume->space.mutex);
    ASSERT(try_subtract(&volume->space.reserved, reserved));
    pthread_mutex_unlock(&volume->space.mutex);
}

struct space_report space_report(struct volume *volume)
{
    struct space *space = &volume->space;
    pthread_mutex_lock(&space->mutex);
    recall_spares(volume);
    uint32_t shift = volume->geometry.cluster_shift;
    uint64_t free_clusters =
        minus(space->free_clusters + space->held_clusters, space->reserved.data_blocks);
    uint64_t usable_blocks = minus(free_clusters, space->lost_clusters) << shift;
    struct space_report report = {
        .free_blocks = free_clusters << shift,
        .usable_blocks = usable_blocks,
        .user_blocks = minus(usable_blocks,
                             (space->pool_clusters << shift) + volume->geometry.root_only_blocks),
        .can_reclaim = space->held_clusters + space->reserved.tree_blocks > 0,
    };
    pthread_mutex_unlock(&space->mutex);
    return report;
}

uint32_t space_take(struct volume *volume, uint32_t wanted, enum space_class space_class)
{
    pthread_mutex_lock(&volume->space.mutex);
    keep_spares_beside(volume, wanted);
    uint32_t taken = min_u64(wanted, available_locked(volume, space_class));
    volume->space.free_clusters -= taken;
    pthread_mutex_unlock(&volume->space.mutex);
    return taken;
}

void space_give_back(struct volume *volume, uint32_t count)
{
    if (count == 0)
        return;
    pthread_mutex_lock(&volume->space.mutex);
    volume->space.free_clusters += count;
    pthread_mutex_unlock(&volume->space.mutex);
}

void space_write_off(struct volume *volume, struct group *group)
{
    pthread_mutex_lock(&volume->space.mutex);
    recall_spares(volume);
    pthread_mutex_lock(&group->mutex);
    /* Held blocks are written off when they are released. */
    if (!atomic_exchange(&group->has_lost_blocks, true))
        volume->space.lost_clusters += group->record.free_clusters - group->held_count;
    pthread_mutex_unlock(&group->mutex);
    pthread_mutex_unlock(&volume->space.mutex);
}
