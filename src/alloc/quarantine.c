#include "alloc/quarantine.h"

#include "alloc/blocks.h"
#include "alloc/inodes.h"

struct runs {
    struct clusters *all;
    size_t count;
    size_t capacity;
};

struct quarantine {
    pthread_mutex_t mutex; /* a leaf */
    struct runs arrived;
    uint32_t *inodes;
    size_t inode_count;
    size_t inode_capacity;

    struct fiber_lock erase_lock; /* for the rest */
    struct runs taken;
    _Atomic size_t unerased_count; /* the last so many of `taken`, and all of `arrived` */
};

void quarantine_start(struct volume *volume)
{
    volume->quarantine = must_zalloc(sizeof(struct quarantine));
}

void quarantine_destroy(struct quarantine *quarantine)
{
    if (!quarantine)
        return;
    free(quarantine->arrived.all);
    free(quarantine->taken.all);
    free(quarantine->inodes);
    free(quarantine);
}

static void append(struct runs *runs, struct clusters run)
{
    runs->all = grow_array(runs->all, &runs->capacity, runs->count + 1, sizeof(run));
    runs->all[runs->count++] = run;
}

void quarantine_add_blocks(struct quarantine *quarantine, struct clusters run)
{
    pthread_mutex_lock(&quarantine->mutex);
    append(&quarantine->arrived, run);
    quarantine->unerased_count++;
    pthread_mutex_unlock(&quarantine->mutex);
}

void quarantine_add_inode(struct quarantine *quarantine, uint32_t ino)
{
    pthread_mutex_lock(&quarantine->mutex);
    quarantine->inodes = grow_array(quarantine->inodes, &quarantine->inode_capacity,
                                    quarantine->inode_count + 1, sizeof(ino));
    quarantine->inodes[quarantine->inode_count++] = ino;
    pthread_mutex_unlock(&quarantine->mutex);
}

uint32_t quarantine_count_inodes(struct quarantine *quarantine)
{
    if (!quarantine)
        return 0;
    pthread_mutex_lock(&quarantine->mutex);
    uint32_t count = quarantine->inode_count;
    pthread_mutex_unlock(&quarantine->mutex);
    return count;
}

bool quarantine_has_remains(struct volume *volume)
{
    pthread_mutex_lock(&volume->space.mutex);
    bool has_any = volume->space.held_count > 0 || volume->quarantine->unerased_count > 0;
    pthread_mutex_unlock(&volume->space.mutex);
    return has_any;
}

static int zero_run(struct volume *volume, struct clusters run)
{
    /* If the bitmaps may be wrong, another file may own these blocks too. */
    if (volume->is_damaged || volume->needs_check)
        return 0;
    struct block_range blocks = blocks_of(&volume->geometry, run);
    uint32_t shift = volume->geometry.block_shift;
    return device_zero(volume->device, blocks.first << shift, (blocks.end - blocks.first) << shift);
}

static int erase_locked(struct volume *volume)
{
    struct quarantine *quarantine = volume->quarantine;
    struct runs *taken = &quarantine->taken;
    pthread_mutex_lock(&quarantine->mutex);
    for (size_t i = 0; i < quarantine->arrived.count; i++)
        append(taken, quarantine->arrived.all[i]);
    quarantine->arrived.count = 0;
    size_t count = quarantine->unerased_count;
    pthread_mutex_unlock(&quarantine->mutex);

    int err = 0;
    for (size_t i = taken->count - count; !err && i < taken->count; i++)
        err = zero_run(volume, taken->all[i]);
    if (!err && count > 0)
        err = device_flush(volume->device);
    if (!err)
        quarantine->unerased_count -= count;
    return err;
}

int quarantine_erase(struct volume *volume)
{
    lock_exclusive(&volume->quarantine->erase_lock, RANK_QUARANTINE);
    int err = erase_locked(volume);
    unlock(&volume->quarantine->erase_lock, RANK_QUARANTINE);
    return err;
}

static bool take_inode(struct quarantine *quarantine, uint32_t *ino)
{
    pthread_mutex_lock(&quarantine->mutex);
    bool has_one = quarantine->inode_count > 0;
    if (has_one)
        *ino = quarantine->inodes[--quarantine->inode_count];
    pthread_mutex_unlock(&quarantine->mutex);
    return has_one;
}

int quarantine_release(struct volume *volume)
{
    struct quarantine *quarantine = volume->quarantine;
    lock_exclusive(&quarantine->erase_lock, RANK_QUARANTINE);
    int err = erase_locked(volume);
    while (!err && quarantine->taken.count > 0)
        blocks_end_hold(volume, quarantine->taken.all[--quarantine->taken.count]);
    for (uint32_t ino; take_inode(quarantine, &ino);)
        inode_number_end_hold(volume, ino);
    unlock(&quarantine->erase_lock, RANK_QUARANTINE);
    return err;
}
