#include "alloc/blocks.h"

#include "alloc/bitmaps.h"
#include "base/bitmap.h"

enum {
    /* Free blocks can move behind a search's back, so the last resort is tried more than once. */
    LAST_RESORT_SCANS = 3
};

struct held_range {
    tid_t tid;
    uint64_t pblk;
    uint32_t count;
};

struct search {
    struct handle *handle;
    struct volume *volume;
    const struct block_request *request;
    uint32_t wanted;
    struct block_range given;
    int error; /* from a group that could not be read */
};

static bool has_result(const struct search *search)
{
    return search->given.end != 0;
}

static bool is_over(const struct search *search)
{
    return has_result(search) || search->wanted == 0;
}

/* For when a group has been given up, since `wanted` may have counted on its blocks. */
static void recount_wanted(struct search *search)
{
    space_give_back(search->volume, search->wanted);
    search->wanted = space_take(search->volume, search->wanted, search->request->space_class);
}

/* The start of the first free run of `needed` blocks from `from` on, or `end`. */
static uint32_t find_run(const struct group *group, const uint8_t *bitmap, uint32_t from,
                         uint32_t end, uint32_t needed, uint32_t *longest)
{
    while ((from = bitmap_find(bitmap, group->held, from, end, false)) < end) {
        uint32_t run_end =
            bitmap_find(bitmap, group->held, from, min_u64(end, from + needed), true);
        if (run_end - from == needed)
            return from;
        *longest = max_u64(*longest, run_end - from);
        from = run_end;
    }
    return end;
}

static uint32_t choose_start(struct group *group, const uint8_t *bitmap, uint32_t end,
                             uint32_t needed)
{
    uint32_t longest = 0;
    uint32_t start = find_run(group, bitmap, group->cursor, end, needed, &longest);
    if (start == end && group->cursor > 0)
        start = find_run(group, bitmap, 0, end, needed, &longest);
    if (start == end)
        group->longest_free = longest;
    return start;
}

static bool is_being_discarded(const struct group *group, struct block_range range)
{
    return range.first < group->discarding.end && group->discarding.first < range.end;
}

static void wait_for_discard(struct group *group, struct block_range range)
{
    pthread_mutex_lock(&group->mutex);
    while (is_being_discarded(group, range))
        waitq_wait(&group->discard_ended, &group->mutex, "a discard");
    pthread_mutex_unlock(&group->mutex);
}

/* With `needed` 0, only the goal will do. */
static void try_group(struct search *search, uint32_t number, uint32_t needed)
{
    struct volume *volume = search->volume;
    struct group *group = &volume->groups[number];
    uint64_t base = group_first_block(&volume->geometry, number);
    uint32_t end = group_block_count(&volume->geometry, number);
    if (group->has_lost_blocks || group->longest_free < max_u64(needed, 1) ||
        (search->request->needs_32_bits && (base + end - 1) >> 32))
        return;
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmap);
    if (err) {
        if (group->has_lost_blocks)
            recount_wanted(search);
        else
            search->error = err;
        return;
    }

    pthread_mutex_lock(&group->mutex);
    uint32_t start =
        needed ? choose_start(group, bitmap->data, end, needed) : search->request->goal - base;
    /* Another fiber may have given the group up while its bitmap was loading. */
    uint32_t limit =
        group->has_lost_blocks ? start : min_u64(end, (uint64_t)start + search->wanted);
    uint32_t count = bitmap_find(bitmap->data, group->held, start, limit, true) - start;
    bool is_sound = count == 0 || blocks_are_ordinary(volume, base + start, count);
    if (count > 0 && is_sound) {
        bitmap_fill(bitmap->data, start, count, true);
        group->record.free_blocks -= count;
        if (needed || start + count >= group->cursor)
            group->cursor = min_u64(end, (uint64_t)start + count + search->request->growing_room);
        if (needed || start == group->room_start)
            group->room_start = start + count;
        search->given = (struct block_range){base + start, base + start + count};
        bool must_wait = is_being_discarded(group, search->given);
        group_bitmap_end_change(search->handle, volume, number, BITMAP_OF_BLOCKS, bitmap);
        if (must_wait)
            wait_for_discard(group, search->given);
    } else {
        pthread_mutex_unlock(&group->mutex);
    }
    page_put(volume->cache, bitmap);
    if (!is_sound)
        group_bitmap_damaged(volume, number, BITMAP_OF_BLOCKS,
                             "it shows the filesystem's own blocks as free");
    if (group->has_lost_blocks && !has_result(search))
        recount_wanted(search);
}

static void try_every_group(struct search *search, uint32_t first, uint32_t needed)
{
    uint32_t groups = search->volume->geometry.group_count;
    for (uint64_t i = 0; i < groups && !is_over(search); i++)
        try_group(search, (first + i) % groups, needed);
}

static void search_volume(struct search *search)
{
    const struct geometry *geometry = &search->volume->geometry;
    const struct block_request *request = search->request;
    uint32_t first = request->group;
    if (request->goal > geometry->first_data_block && request->goal < geometry->block_count) {
        first = group_of_block(geometry, request->goal);
        try_group(search, first, 0);
    }
    uint32_t most = geometry->blocks_per_group / 2;
    if (request->growing_room > 0)
        try_every_group(search, first, min_u64(search->wanted + request->growing_room, most));
    for (uint32_t needed = min_u64(search->wanted, most); needed > 1; needed /= 8)
        try_every_group(search, first, needed);
    for (unsigned scan = 0; scan < LAST_RESORT_SCANS; scan++)
        try_every_group(search, first, 1);
}

int blocks_allocate(struct handle *handle, struct volume *volume,
                    const struct block_request *request, struct block_range *given)
{
    uint32_t count = min_u64(request->count, volume->geometry.blocks_per_group);
    struct search search = {.handle = handle, .volume = volume, .request = request};
    search.wanted = space_take(volume, count, request->space_class);
    if (search.wanted == 0)
        return -ENOSPC;
    search_volume(&search);
    space_give_back(volume, search.wanted - (search.given.end - search.given.first));

    *given = search.given;
    if (has_result(&search))
        return 0;
    return search.error && search.wanted > 0 ? search.error : -ENOSPC;
}

void blocks_return_room(struct volume *volume, uint64_t last_pblk)
{
    uint32_t number = group_of_block(&volume->geometry, last_pblk);
    struct group *group = &volume->groups[number];
    pthread_mutex_lock(&group->mutex);
    if (group->room_start == last_pblk + 1 - group_first_block(&volume->geometry, number))
        group->cursor = group->room_start;
    pthread_mutex_unlock(&group->mutex);
}

static void hold_until_commit(struct space *space, struct held_range range)
{
    pthread_mutex_lock(&space->mutex);
    space->held =
        grow_array(space->held, &space->held_capacity, space->held_count + 1, sizeof(range));
    space->held[space->held_count++] = range;
    space->held_blocks += range.count;
    pthread_mutex_unlock(&space->mutex);
}

/* With the group's mutex held. */
static void mark_held(const struct geometry *geometry, struct group *group, uint32_t start,
                      uint32_t count)
{
    if (!group->held)
        group->held = must_zalloc(geometry->block_bytes);
    bitmap_fill(group->held, start, count, true);
}

/* With the group's mutex held. */
static void unmark_held(struct group *group, uint32_t start, uint32_t count)
{
    bitmap_fill(group->held, start, count, false);
    group->held_count -= count;
    if (group->held_count == 0) {
        free(group->held);
        group->held = NULL;
    }
}

static int clear_in_bitmap(struct handle *handle, struct volume *volume, uint64_t pblk,
                           uint32_t count, bool holds)
{
    const struct geometry *geometry = &volume->geometry;
    uint32_t number = group_of_block(geometry, pblk);
    uint32_t start = pblk - group_first_block(geometry, number);
    ASSERT(start + count <= group_block_count(geometry, number));
    struct group *group = &volume->groups[number];
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmap);
    /* Under a damaged bitmap the blocks leak: failing now would abort the journal. */
    if (err)
        return group->has_lost_blocks ? 0 : err;

    pthread_mutex_lock(&group->mutex);
    if (bitmap_find(bitmap->data, NULL, start, start + count, false) < start + count) {
        pthread_mutex_unlock(&group->mutex);
        err = group_bitmap_damaged(volume, number, BITMAP_OF_BLOCKS,
                                   "it shows blocks in use as free");
    } else {
        bitmap_fill(bitmap->data, start, count, false);
        group->record.free_blocks += count;
        if (holds) {
            mark_held(geometry, group, start, count);
            group->held_count += count;
        } else {
            group->longest_free = group->record.free_blocks;
        }
        group_bitmap_end_change(handle, volume, number, BITMAP_OF_BLOCKS, bitmap);
        if (!holds)
            space_give_back(volume, count);
    }
    page_put(volume->cache, bitmap);
    return err;
}

int blocks_disown(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    return clear_in_bitmap(handle, volume, pblk, count, true);
}

/* False where a damaged bitmap kept blocks_disown() from doing anything. */
static bool is_held(struct volume *volume, uint64_t pblk, uint32_t count)
{
    uint32_t number = group_of_block(&volume->geometry, pblk);
    uint32_t start = pblk - group_first_block(&volume->geometry, number);
    struct group *group = &volume->groups[number];
    pthread_mutex_lock(&group->mutex);
    bool holds_all =
        group->held && bitmap_find(group->held, NULL, start, start + count, false) == start + count;
    pthread_mutex_unlock(&group->mutex);
    return holds_all;
}

/* With the group's mutex held, which it lets go of. The space's count is left as it is. */
static void mark_used_and_unlock(struct handle *handle, struct volume *volume, uint32_t number,
                                 struct page *bitmap, uint32_t start, uint32_t count)
{
    bitmap_fill(bitmap->data, start, count, true);
    volume->groups[number].record.free_blocks -= count;
    group_bitmap_end_change(handle, volume, number, BITMAP_OF_BLOCKS, bitmap);
}

int blocks_reown(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    if (!is_held(volume, pblk, count))
        return 0;
    uint32_t number = group_of_block(&volume->geometry, pblk);
    uint32_t start = pblk - group_first_block(&volume->geometry, number);
    struct group *group = &volume->groups[number];
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmap);
    if (err)
        return err;
    pthread_mutex_lock(&group->mutex);
    unmark_held(group, start, count);
    mark_used_and_unlock(handle, volume, number, bitmap, start, count);
    page_put(volume->cache, bitmap);
    return 0;
}

void blocks_free_disowned(struct handle *handle, struct volume *volume, uint64_t pblk,
                          uint32_t count)
{
    if (is_held(volume, pblk, count))
        hold_until_commit(&volume->space, (struct held_range){handle->tid, pblk, count});
}

int blocks_free(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    int err = blocks_disown(handle, volume, pblk, count);
    if (!err)
        blocks_free_disowned(handle, volume, pblk, count);
    return err;
}

int blocks_free_at_once(struct handle *handle, struct volume *volume, uint64_t pblk)
{
    return clear_in_bitmap(handle, volume, pblk, 1, false);
}

/* With the space's mutex held. */
static void release_range(struct volume *volume, const struct held_range *range)
{
    uint32_t number = group_of_block(&volume->geometry, range->pblk);
    struct group *group = &volume->groups[number];
    pthread_mutex_lock(&group->mutex);
    unmark_held(group, range->pblk - group_first_block(&volume->geometry, number), range->count);
    if (group->has_lost_blocks)
        volume->space.lost_blocks += range->count;
    group->longest_free = group->record.free_blocks;
    group->freed = (struct block_range){
        group->freed.end ? min_u64(group->freed.first, range->pblk) : range->pblk,
        max_u64(group->freed.end, range->pblk + range->count),
    };
    pthread_mutex_unlock(&group->mutex);
}

void blocks_release_committed(struct volume *volume, tid_t committed)
{
    struct space *space = &volume->space;
    pthread_mutex_lock(&space->mutex);
    size_t released = 0;
    for (; released < space->held_count && space->held[released].tid <= committed; released++) {
        release_range(volume, &space->held[released]);
        space->held_blocks -= space->held[released].count;
        space->free_blocks += space->held[released].count;
    }
    space->held_count -= released;
    if (released > 0)
        memmove(space->held, space->held + released, space->held_count * sizeof(*space->held));
    pthread_mutex_unlock(&space->mutex);
}

void blocks_set_aside(struct volume *volume, uint64_t pblk, uint32_t count)
{
    const struct geometry *geometry = &volume->geometry;
    for (uint64_t end = pblk + count; pblk < end; pblk += count) {
        uint32_t number = group_of_block(geometry, pblk);
        struct group *group = &volume->groups[number];
        count = min_u64(end - pblk, blocks_to_group_end(geometry, pblk));
        pthread_mutex_lock(&group->mutex);
        mark_held(geometry, group, pblk - group_first_block(geometry, number), count);
        pthread_mutex_unlock(&group->mutex);
    }
}

int blocks_claim(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t *count)
{
    const struct geometry *geometry = &volume->geometry;
    uint32_t number = group_of_block(geometry, pblk);
    uint32_t start = pblk - group_first_block(geometry, number);
    *count = min_u64(*count, group_block_count(geometry, number) - start);
    struct group *group = &volume->groups[number];
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmap);
    if (err)
        return err;

    pthread_mutex_lock(&group->mutex);
    bool is_used = bitmap_test(bitmap->data, start);
    *count = bitmap_find(bitmap->data, NULL, start, start + *count, !is_used) - start;
    if (is_used) {
        pthread_mutex_unlock(&group->mutex);
        err = -EEXIST;
    } else {
        mark_used_and_unlock(handle, volume, number, bitmap, start, *count);
    }
    page_put(volume->cache, bitmap);
    return err;
}
