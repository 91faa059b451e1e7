#include "alloc/discard.h"

#include "alloc/bitmaps.h"
#include "base/bitmap.h"

/* With the group's mutex held: the first free run in `range`, which may be empty. */
static struct block_range first_free_run(struct volume *volume, uint32_t number,
                                         const uint8_t *bitmap, struct block_range range)
{
    const uint8_t *held = volume->groups[number].held;
    const struct geometry *geometry = &volume->geometry;
    struct clusters all = clusters_of(geometry, range.first, range.end - range.first);
    uint32_t first = bitmap_find(bitmap, held, all.start, all.start + all.count, false);
    uint32_t end = bitmap_find(bitmap, held, first, all.start + all.count, true);
    struct block_range run = blocks_of(geometry, (struct clusters){number, first, end - first});
    return (struct block_range){min_u64(max_u64(run.first, range.first), range.end),
                                min_u64(run.end, range.end)};
}

static int discard_run(struct volume *volume, uint32_t number, struct block_range run)
{
    if (!blocks_are_ordinary(volume, run.first, run.end - run.first))
        return group_bitmap_damaged(volume, number, BITMAP_OF_BLOCKS,
                                    "it shows the filesystem's own blocks as free");
    uint32_t shift = volume->geometry.block_shift;
    return device_discard(volume->device, run.first << shift, (run.end - run.first) << shift);
}

static int discard_in_group(struct volume *volume, uint32_t number, struct block_range range,
                            uint64_t least_blocks, uint64_t *count)
{
    /* A bitmap that may be wrong must not cost any data. */
    if (volume->is_damaged || volume->needs_check)
        return -EUCLEAN;
    struct group *group = &volume->groups[number];
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmap);
    pthread_mutex_lock(&group->mutex);
    while (!err && range.first < range.end) {
        while (group->discarding.end != 0)
            waitq_wait(&group->discard_ended, &group->mutex, "another's discard");
        struct block_range run = first_free_run(volume, number, bitmap->data, range);
        range.first = run.end;
        if (run.end - run.first < max_u64(least_blocks, 1))
            continue;
        group->discarding = run;
        pthread_mutex_unlock(&group->mutex);
        err = discard_run(volume, number, run);
        *count += err ? 0 : run.end - run.first;
        pthread_mutex_lock(&group->mutex);
        group->discarding = (struct block_range){0};
        waitq_wake_all(&group->discard_ended);
    }
    pthread_mutex_unlock(&group->mutex);
    page_put(volume->cache, bitmap);
    return err;
}

int discard_free_blocks(struct volume *volume, struct block_range range, uint64_t least_blocks,
                        uint64_t *count)
{
    const struct geometry *geometry = &volume->geometry;
    range.first = max_u64(range.first, geometry->first_data_block);
    range.end = min_u64(range.end, geometry->block_count);
    int err = 0;
    while (!err && range.first < range.end) {
        uint32_t number = group_of_block(geometry, range.first);
        uint64_t end = min_u64(range.end, group_first_block(geometry, number + 1));
        err = discard_in_group(volume, number, (struct block_range){range.first, end}, least_blocks,
                               count);
        range.first = end;
    }
    return err;
}

int discard_freed_blocks(struct volume *volume)
{
    int err = 0;
    for (uint32_t number = 0; !err && number < volume->geometry.group_count; number++) {
        struct group *group = &volume->groups[number];
        pthread_mutex_lock(&group->mutex);
        struct block_range freed = group->freed;
        group->freed = (struct block_range){0};
        pthread_mutex_unlock(&group->mutex);
        err = discard_free_blocks(volume, freed, 1, &(uint64_t){0});
    }
    return err;
}
