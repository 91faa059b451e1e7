/*
 * The data blocks of a fast-commit replay. Under data=writeback Linux hands a freed block to
 * another file at once, so the bitmaps see only the outcome: every range gives up what it had, then
 * the maps are changed, and then the ranges claim what they have.
 */
#include "fs/fast_commit.h"

/* A record's range, in a file that outlasts the replay. */
struct change {
    struct inode *inode;
    struct extent range;
};

typedef int change_step(struct handle *handle, struct change *change);

int fast_set_ranges_aside(struct fast_replay *replay)
{
    for (size_t i = 0; i < replay->count; i++) {
        const struct extent *range = &replay->records[i].range;
        if (replay->records[i].tag != FAST_ADD_RANGE)
            continue;
        if (!blocks_are_ordinary(replay->volume, range->pblk, range->length))
            return fast_refuse(replay, "a range lies outside the volume, or on its metadata");
        blocks_set_aside(replay->volume, range->pblk, range->length);
    }
    return 0;
}

static int list_changes(struct fast_replay *replay, struct change *changes, size_t *count)
{
    for (size_t i = 0; i < replay->count; i++) {
        const struct fast_record *record = &replay->records[i];
        if (record->range.length == 0)
            continue;
        struct fast_file *file;
        int err = fast_file_get(replay, record->ino, &file);
        if (err)
            return err;
        struct inode *inode = file->inode;
        if (inode && record >= file->born_at && S_ISREG(inode->type) && inode->map.kind != MAP_NONE)
            changes[(*count)++] = (struct change){inode, record->range};
    }
    return 0;
}

static int give_up(struct handle *handle, struct change *change)
{
    return inode_free_blocks(handle, change->inode, change->range.lblk, extent_end(&change->range));
}

static int place(struct handle *handle, struct change *change)
{
    int err = 0;
    for (struct extent rest = change->range; !err && rest.length > 0;) {
        err = inode_renew(handle, change->inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_place(handle, &change->inode->map, &rest);
    }
    return err;
}

static int claim(struct handle *handle, struct change *change)
{
    uint32_t end = extent_end(&change->range);
    struct extent run;
    for (uint32_t lblk = change->range.lblk; lblk < end; lblk += run.length) {
        int err = journal_renew(handle, BLOCK_ALLOC_CREDITS + INODE_STORE_CREDITS);
        if (!err)
            err = map_lookup(&change->inode->map, lblk, &run);
        if (err)
            return err;
        run.length = min_u64(run.length, end - lblk);
        if (run.state != EXTENT_HOLE &&
            (err = blocks_claim(handle, change->inode->volume, run.pblk, &run.length)))
            return err;
    }
    return 0;
}

static int take_step(change_step *step, struct change *changes, size_t count)
{
    int err = 0;
    for (struct change *change = changes; !err && change < changes + count; change++) {
        struct handle handle;
        err = journal_start(change->inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle);
        if (!err)
            err = inode_store_and_stop(&handle, change->inode, step(&handle, change));
    }
    return err;
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left;
    const struct change *b = right;
    return compare_u64(join_halves(a->range.lblk, a->inode->ino),
                       join_halves(b->range.lblk, b->inode->ino));
}

/* Returns how many are left, of which no two overlap. Only their place in the file still holds. */
static size_t merge_changes(struct change *changes, size_t count)
{
    qsort(changes, count, sizeof(*changes), compare_changes);
    size_t kept = 0;
    for (const struct change *change = changes; change < changes + count; change++) {
        struct change *last = kept > 0 ? &changes[kept - 1] : NULL;
        if (last && last->inode == change->inode && change->range.lblk <= extent_end(&last->range))
            last->range.length =
                max_u64(extent_end(&last->range), extent_end(&change->range)) - last->range.lblk;
        else
            changes[kept++] = *change;
    }
    return kept;
}

int fast_apply_ranges(struct fast_replay *replay)
{
    struct change *changes = must_alloc(replay->count * sizeof(*changes));
    size_t count = 0;
    int err = list_changes(replay, changes, &count);
    if (!err)
        err = take_step(give_up, changes, count);
    if (!err)
        err = take_step(place, changes, count);
    if (!err)
        err = take_step(claim, changes, merge_changes(changes, count));
    free(changes);
    return err;
}
