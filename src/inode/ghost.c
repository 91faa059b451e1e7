#include "inode/ghost.h"

#include "alloc/bitmaps.h"
#include "inode/orphan.h"
#include "inode/xattr.h"

/* The number, and an xattr block that may have to be copied first. */
#define FIXED_CREDITS (INODE_ALLOC_CREDITS + XATTR_CREDITS + BLOCK_ALLOC_CREDITS + ORPHAN_CREDITS)

/* A bitmap for each group, and each block of descriptors. */
static uint64_t count_credits(const struct geometry *geometry, struct map_blocks *blocks)
{
    map_blocks_sort(blocks);
    uint32_t per_block = geometry->block_bytes / geometry->descriptor_bytes;
    uint64_t credits = FIXED_CREDITS;
    uint32_t previous = UINT32_MAX;
    for (size_t i = 0; i < blocks->count; i++) {
        uint32_t group = group_of_block(geometry, blocks->ranges[i].pblk);
        credits += (group != previous) + (group / per_block != previous / per_block);
        previous = group;
    }
    return credits;
}

/* So that the handle, which holds up commits, waits for no read. */
static int load_bitmaps(struct volume *volume, const struct map_blocks *blocks)
{
    int err = 0;
    uint32_t previous = UINT32_MAX;
    for (size_t i = 0; !err && i < blocks->count; i++) {
        uint32_t group = group_of_block(&volume->geometry, blocks->ranges[i].pblk);
        struct page *bitmap;
        if (group != previous &&
            !(err = group_bitmap_get(volume, group, BITMAP_OF_BLOCKS, &bitmap)))
            page_put(volume->cache, bitmap);
        previous = group;
    }
    return err;
}

/* A ghost leaves the disk whole in one step, which quotas and value inodes would have to follow. */
static bool volume_can_have_ghosts(const struct inode_table *table)
{
    return !table->quota && !table->volume->geometry.has_xattr_inodes;
}

void holdings_survey(struct inode *inode, struct holdings *holdings)
{
    struct volume *volume = inode->volume;
    *holdings = (struct holdings){.credits = ORPHAN_CREDITS};
    /*
     * In a replay of fast commits the bitmaps do not follow the maps yet. And a file in the middle
     * of a truncation is an orphan already.
     */
    bool is_unfit =
        volume->is_replaying || inode->is_orphan || !volume_can_have_ghosts(inode->table);
    int err = is_unfit ? -EOPNOTSUPP
                       : map_list_blocks(&inode->map, !S_ISREG(inode->type), &holdings->blocks);
    uint64_t credits = count_credits(&volume->geometry, &holdings->blocks);
    if (!err && credits > journal_fair_credits(volume->journal))
        err = -EFBIG;
    if (!err)
        err = load_bitmaps(volume, &holdings->blocks);
    if (!err)
        holdings->credits = credits;
    holdings->error = err;
}

void holdings_free(struct holdings *holdings)
{
    free(holdings->blocks.ranges);
}

typedef int range_change(struct handle *handle, struct volume *volume, uint64_t pblk,
                         uint32_t count);

static int change_all(struct handle *handle, struct inode *inode, const struct holdings *holdings,
                      range_change *change)
{
    uint64_t xattr_pblk = inode->record.xattr_pblk;
    int err = xattr_pblk ? change(handle, inode->volume, xattr_pblk, 1) : 0;
    for (size_t i = 0; !err && i < holdings->blocks.count; i++) {
        const struct map_range *range = &holdings->blocks.ranges[i];
        err = change(handle, inode->volume, range->pblk, range->count);
    }
    return err;
}

int ghost_make(struct handle *handle, struct inode *inode, const struct holdings *holdings)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    inode->is_unlinked = true;
    inode->table->unlinked_count++;
    if (holdings->error || xattr_unshare_block(handle, inode) != 0)
        return orphan_add(handle, inode);
    inode->map.is_disowned = true;
    int err = change_all(handle, inode, holdings, blocks_disown);
    if (!err)
        err = inode_mark_deleted(handle, inode);
    return err ? err : inode_number_disown(handle, inode->volume, inode->ino, S_ISDIR(inode->type));
}

int ghost_revive(struct handle *handle, struct inode *inode, const struct holdings *holdings)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    if (inode->is_unlinked)
        inode->table->unlinked_count--;
    inode->is_unlinked = false;
    if (!inode_is_ghost(inode))
        return orphan_remove(handle, inode);
    inode->map.is_disowned = false;
    int err = change_all(handle, inode, holdings, blocks_reown);
    if (!err)
        err = inode_set_deletion_time(handle, inode, 0);
    return err ? err : inode_number_reown(handle, inode->volume, inode->ino);
}

static void release_range(struct handle *handle, struct volume *volume, struct map_range range)
{
    for (uint32_t i = 0; range.holds_metadata && i < range.count; i++)
        journal_forget(handle, range.pblk + i);
    if (!range.holds_metadata)
        journal_forget_data(handle, range.pblk, range.count);
    blocks_free_disowned(handle, volume, range.pblk, range.count);
}

struct runs {
    struct extent *extents;
    size_t count;
    size_t capacity;
};

static int list_runs(struct block_map *map, struct runs *runs)
{
    struct extent run;
    for (uint32_t lblk = 0; lblk < LBLK_END; lblk += run.length) {
        int err = map_lookup(map, lblk, &run);
        if (err)
            return err;
        if (run.state == EXTENT_HOLE)
            continue;
        /*
         * So that the run's pieces join up again. Cut by group first, each would need two extents.
         */
        run.length = min_u64(run.length, extent_max_length(run.state));
        runs->extents = grow_array(runs->extents, &runs->capacity, runs->count + 1, sizeof(run));
        runs->extents[runs->count++] = run;
    }
    return 0;
}

static int become_empty_orphan(struct handle *handle, struct inode *inode, uint64_t mapped_blocks)
{
    map_reset(&inode->map, inode->map.kind);
    map_charge(&inode->map, -(int64_t)mapped_blocks);
    int err = ghost_revive(handle, inode, &(struct holdings){0});
    return err ? err : orphan_add(handle, inode);
}

/* The map and the bitmaps take each piece together, or a recovery would free it twice or never. */
static int take_back(struct handle *handle, struct inode *inode, struct extent rest)
{
    struct volume *volume = inode->volume;
    int err = 0;
    while (!err && rest.length > 0) {
        struct extent piece = rest;
        piece.length = min_u64(rest.length, blocks_to_group_end(&volume->geometry, rest.pblk));
        err = inode_renew(handle, inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_place(handle, &inode->map, &piece);
        struct extent placed = rest;
        placed.length = piece.lblk - rest.lblk;
        struct block_range own;
        if (!err)
            err = map_clusters_begun(&inode->map, &placed, &own);
        if (!err && own.first < own.end)
            err = blocks_reown(handle, volume, own.first, own.end - own.first);
        extent_skip(&rest, placed.length);
    }
    return err;
}

static int rebuild_as_orphan(struct inode *inode, const struct map_blocks *blocks,
                             const struct runs *runs)
{
    struct journal *journal = inode->volume->journal;
    struct handle handle;
    int err = journal_start(journal, FIXED_CREDITS + INODE_STORE_CREDITS, &handle);
    if (err)
        return err;
    struct inode_record before = inode->record;
    err = become_empty_orphan(&handle, inode, blocks->total);
    for (size_t i = 0; !err && i < runs->count; i++) {
        err = take_back(&handle, inode, runs->extents[i]);
        if ((i + 1) % STEPS_PER_TURN == 0)
            fiber_yield();
    }
    for (size_t i = 0; !err && i < blocks->count; i++)
        if (blocks->ranges[i].holds_metadata)
            release_range(&handle, inode->volume, blocks->ranges[i]);
    if (err) {
        journal_abort(journal, "a temporary file could not be linked");
        /* With the old map, the file's owner can still save the data elsewhere. */
        map_restore(&inode->map, before.root, before.blocks);
    }
    return inode_store_and_stop(&handle, inode, err);
}

int ghost_make_orphan(struct inode *inode, const struct holdings *holdings)
{
    /* The new map is filled in order, and so is no larger than the old. */
    struct reservation new_map = {.tree_blocks = EXTENT_MAX_DEPTH};
    for (size_t i = 0; i < holdings->blocks.count; i++)
        if (holdings->blocks.ranges[i].holds_metadata)
            new_map.tree_blocks += holdings->blocks.ranges[i].count;
    int err = space_reserve(inode->volume, new_map, SPACE_POOL);
    if (err)
        return err;
    struct runs runs = {0};
    err = list_runs(&inode->map, &runs);
    if (!err)
        err = rebuild_as_orphan(inode, &holdings->blocks, &runs);
    free(runs.extents);
    space_unreserve(inode->volume, new_map);
    return err;
}

/* What cannot be listed stays out of use until the next mount. */
void ghost_release(struct inode *inode)
{
    struct volume *volume = inode->volume;
    struct map_blocks blocks = {0};
    map_list_blocks(&inode->map, !S_ISREG(inode->type), &blocks);
    if (inode->record.xattr_pblk) {
        blocks.ranges =
            grow_array(blocks.ranges, &blocks.capacity, blocks.count + 1, sizeof(*blocks.ranges));
        blocks.ranges[blocks.count++] = (struct map_range){inode->record.xattr_pblk, 1, true};
    }
    struct handle handle;
    for (size_t done = 0; done < blocks.count && journal_start(volume->journal, 0, &handle) == 0;) {
        for (size_t end = min_u64(done + STEPS_PER_TURN, blocks.count); done < end; done++)
            release_range(&handle, volume, blocks.ranges[done]);
        journal_stop(&handle, 0);
        if (done < blocks.count)
            fiber_yield();
    }
    free(blocks.ranges);
    /* First, since the number can be handed out the moment that it is free. */
    inode_unhash(inode);
    inode_number_free_disowned(volume, inode->ino);
}
