#include "alloc/blocks.h"

#include "alloc/bitmaps.h"
#include "alloc/quarantine.h"
#include "base/bitmap.h"

enum {
    /* Free blocks can move behind a search's back, so the last resort is tried more than once. */
    LAST_RESORT_SCANS = 3
};

struct held_range {
    tid_t tid;
    struct clusters run;
};

struct search {
    struct handle *handle;
    struct volume *volume;
    const struct block_request *request;
    uint32_t wanted; /* in clusters, as are the next and all counts of a search */
    uint32_t growing_room;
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

/* The start of the first free run of `needed` clusters from `from` on, or `end`. */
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
    const struct geometry *geometry = &volume->geometry;
    struct group *group = &volume->groups[number];
    uint32_t end = group_cluster_count(geometry, number);
    uint64_t last_pblk = blocks_of(geometry, (struct clusters){number, 0, end}).end - 1;
    if (group->has_lost_blocks || group->longest_free < max_u64(needed, 1) ||
        (search->request->needs_32_bits && last_pblk >> 32))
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
    uint32_t start = needed ? choose_start(group, bitmap->data, end, needed)
                            : clusters_of(geometry, search->request->goal, 1).start;
    /* Another fiber may have given the group up while its bitmap was loading. */
    uint32_t limit =
        group->has_lost_blocks ? start : min_u64(end, (uint64_t)start + search->wanted);
    uint32_t count = bitmap_find(bitmap->data, group->held, start, limit, true) - start;
    struct block_range found = blocks_of(geometry, (struct clusters){number, start, count});
    bool is_sound = count == 0 || blocks_are_ordinary(volume, found.first, found.end - found.first);
    if (count > 0 && is_sound) {
        bitmap_fill(bitmap->data, start, count, true);
        group->record.free_clusters -= count;
        if (needed || start + count >= group->cursor)
            group->cursor = min_u64(end, (uint64_t)start + count + search->growing_room);
        if (needed || start == group->room_start)
            group->room_start = start + count;
        search->given = found;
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
    uint32_t most = clusters_for(geometry, geometry->blocks_per_group / 2);
    if (search->growing_room > 0)
        try_every_group(search, first, min_u64(search->wanted + search->growing_room, most));
    for (uint32_t needed = min_u64(search->wanted, most); needed > 1; needed /= 8)
        try_every_group(search, first, needed);
    for (unsigned scan = 0; scan < LAST_RESORT_SCANS; scan++)
        try_every_group(search, first, 1);
}

int blocks_allocate(struct handle *handle, struct volume *volume,
                    const struct block_request *request, struct block_range *given)
{
    const struct geometry *geometry = &volume->geometry;
    uint32_t count = clusters_for(geometry, min_u64(request->count, geometry->blocks_per_group));
    struct search search = {.handle = handle,
                            .volume = volume,
                            .request = request,
                            .growing_room = clusters_for(geometry, request->growing_room)};
    search.wanted = space_take(volume, count, request->space_class);
    if (search.wanted == 0)
        return -ENOSPC;
    search_volume(&search);
    space_give_back(volume,
                    search.wanted - clusters_for(geometry, search.given.end - search.given.first));

    *given = search.given;
    if (has_result(&search))
        return 0;
    return search.error && search.wanted > 0 ? search.error : -ENOSPC;
}

void blocks_return_room(struct volume *volume, uint64_t last_pblk)
{
    struct clusters last = clusters_of(&volume->geometry, last_pblk, 1);
    struct group *group = &volume->groups[last.group];
    pthread_mutex_lock(&group->mutex);
    if (group->room_start == last.start + 1)
        group->cursor = group->room_start;
    pthread_mutex_unlock(&group->mutex);
}

static void hold_until_commit(struct space *space, struct held_range range)
{
    pthread_mutex_lock(&space->mutex);
    space->held =
        grow_array(space->held, &space->held_capacity, space->held_count + 1, sizeof(range));
    space->held[space->held_count++] = range;
    space->held_clusters += range.run.count;
    pthread_mutex_unlock(&space->mutex);
}

/* With the group's mutex held. */
static void mark_held(struct volume *volume, struct clusters run)
{
    struct group *group = &volume->groups[run.group];
    if (!group->held)
        group->held = must_zalloc(volume->geometry.block_bytes);
    bitmap_fill(group->held, run.start, run.count, true);
}

/* With the group's mutex held. */
static void unmark_held(struct group *group, struct clusters run)
{
    bitmap_fill(group->held, run.start, run.count, false);
    group->held_count -= run.count;
    if (group->held_count == 0) {
        free(group->held);
        group->held = NULL;
    }
}

static bool has_all_of(const uint8_t *bitmap, struct clusters run)
{
    uint32_t end = run.start + run.count;
    return bitmap_find(bitmap, NULL, run.start, end, false) == end;
}

static int clear_in_bitmap(struct handle *handle, struct volume *volume, struct clusters run,
                           bool holds)
{
    ASSERT(run.start + run.count <= group_cluster_count(&volume->geometry, run.group));
    struct group *group = &volume->groups[run.group];
    struct page *bitmap;
    int err = group_bitmap_get(volume, run.group, BITMAP_OF_BLOCKS, &bitmap);
    /* Under a damaged bitmap the blocks leak: failing now would abort the journal. */
    if (err)
        return group->has_lost_blocks ? 0 : err;

    pthread_mutex_lock(&group->mutex);
    if (!has_all_of(bitmap->data, run)) {
        pthread_mutex_unlock(&group->mutex);
        err = group_bitmap_damaged(volume, run.group, BITMAP_OF_BLOCKS,
                                   "it shows blocks in use as free");
    } else {
        bitmap_fill(bitmap->data, run.start, run.count, false);
        group->record.free_clusters += run.count;
        if (holds) {
            mark_held(volume, run);
            group->held_count += run.count;
        } else {
            group->longest_free = group->record.free_clusters;
        }
        group_bitmap_end_change(handle, volume, run.group, BITMAP_OF_BLOCKS, bitmap);
        if (!holds)
            space_give_back(volume, run.count);
    }
    page_put(volume->cache, bitmap);
    return err;
}

int blocks_disown(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    return clear_in_bitmap(handle, volume, clusters_of(&volume->geometry, pblk, count), true);
}

/* False where a damaged bitmap kept blocks_disown() from doing anything. */
static bool is_held(struct volume *volume, struct clusters run)
{
    struct group *group = &volume->groups[run.group];
    pthread_mutex_lock(&group->mutex);
    bool holds_all = group->held && has_all_of(group->held, run);
    pthread_mutex_unlock(&group->mutex);
    return holds_all;
}

/* With the group's mutex held, which it lets go of. The space's count is left as it is. */
static void mark_used_and_unlock(struct handle *handle, struct volume *volume, struct page *bitmap,
                                 struct clusters run)
{
    bitmap_fill(bitmap->data, run.start, run.count, true);
    volume->groups[run.group].record.free_clusters -= run.count;
    group_bitmap_end_change(handle, volume, run.group, BITMAP_OF_BLOCKS, bitmap);
}

int blocks_reown(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    struct clusters run = clusters_of(&volume->geometry, pblk, count);
    if (!is_held(volume, run))
        return 0;
    struct group *group = &volume->groups[run.group];
    struct page *bitmap;
    int err = group_bitmap_get(volume, run.group, BITMAP_OF_BLOCKS, &bitmap);
    if (err)
        return err;
    pthread_mutex_lock(&group->mutex);
    unmark_held(group, run);
    mark_used_and_unlock(handle, volume, bitmap, run);
    page_put(volume->cache, bitmap);
    return 0;
}

void blocks_free_disowned(struct handle *handle, struct volume *volume, uint64_t pblk,
                          uint32_t count)
{
    struct clusters run = clusters_of(&volume->geometry, pblk, count);
    if (is_held(volume, run))
        hold_until_commit(&volume->space, (struct held_range){handle->tid, run});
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
    return clear_in_bitmap(handle, volume, clusters_of(&volume->geometry, pblk, 1), false);
}

/* With the space's mutex held. */
static void release_run(struct volume *volume, struct clusters run)
{
    struct group *group = &volume->groups[run.group];
    struct block_range blocks = blocks_of(&volume->geometry, run);
    pthread_mutex_lock(&group->mutex);
    unmark_held(group, run);
    if (group->has_lost_blocks)
        volume->space.lost_clusters += run.count;
    group->longest_free = group->record.free_clusters;
    group->freed = (struct block_range){
        group->freed.end ? min_u64(group->freed.first, blocks.first) : blocks.first,
        max_u64(group->freed.end, blocks.end),
    };
    pthread_mutex_unlock(&group->mutex);
    volume->space.held_clusters -= run.count;
    volume->space.free_clusters += run.count;
}

void blocks_end_hold(struct volume *volume, struct clusters run)
{
    pthread_mutex_lock(&volume->space.mutex);
    release_run(volume, run);
    pthread_mutex_unlock(&volume->space.mutex);
}

void blocks_release_committed(struct volume *volume, tid_t committed)
{
    struct space *space = &volume->space;
    pthread_mutex_lock(&space->mutex);
    size_t released = 0;
    for (; released < space->held_count && space->held[released].tid <= committed; released++) {
        if (volume->quarantine)
            quarantine_add_blocks(volume->quarantine, space->held[released].run);
        else
            release_run(volume, space->held[released].run);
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
        count = min_u64(end - pblk, blocks_to_group_end(geometry, pblk));
        struct clusters run = clusters_of(geometry, pblk, count);
        pthread_mutex_lock(&volume->groups[run.group].mutex);
        mark_held(volume, run);
        pthread_mutex_unlock(&volume->groups[run.group].mutex);
    }
}

int blocks_claim(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t *count)
{
    const struct geometry *geometry = &volume->geometry;
    *count = min_u64(*count, blocks_to_group_end(geometry, pblk));
    struct clusters run = clusters_of(geometry, pblk, *count);
    struct group *group = &volume->groups[run.group];
    struct page *bitmap;
    int err = group_bitmap_get(volume, run.group, BITMAP_OF_BLOCKS, &bitmap);
    if (err)
        return err;

    pthread_mutex_lock(&group->mutex);
    bool is_used = bitmap_test(bitmap->data, run.start);
    run.count =
        bitmap_find(bitmap->data, NULL, run.start, run.start + run.count, !is_used) - run.start;
    *count = min_u64(*count, blocks_of(geometry, run).end - pblk);
    if (is_used) {
        pthread_mutex_unlock(&group->mutex);
        err = -EEXIST;
    } else {
        mark_used_and_unlock(handle, volume, bitmap, run);
    }
    page_put(volume->cache, bitmap);
    return err;
}
