/*
 * The data blocks of a fast-commit replay. Under data=writeback Linux hands a freed block to
 * another file at once, so the bitmaps see only the outcome: every range gives up what it had, then
 * the maps are changed, and then the ranges claim what they have.
 */
#include "fs/fast_commit.h"

/* A record's range, or spare blocks past the end, in a file that outlasts the replay. */
struct change {
    struct inode *inode;
    struct extent range;
};

struct changes {
    struct change *list;
    size_t count;
    size_t capacity;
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

/* The first block past contents of that size. Verity keeps its tree there. */
static uint32_t first_spare(const struct inode *inode, uint64_t size)
{
    uint64_t blocks = div_round_up(size, inode->volume->geometry.block_bytes);
    return has_flags(inode, EXT4_VERITY_FL) ? LBLK_END : min_u64(blocks, LBLK_END);
}

static void add_change(struct changes *changes, struct inode *inode, struct extent range)
{
    changes->list =
        grow_array(changes->list, &changes->capacity, changes->count + 1, sizeof(*changes->list));
    changes->list[changes->count++] = (struct change){inode, range};
}

static int list_spare_blocks(struct changes *changes, const struct fast_file *file)
{
    struct inode *inode = file->inode;
    uint64_t size = min_u64(file->size_before, inode->size);
    struct extent run;
    for (uint32_t lblk = first_spare(inode, size); lblk < LBLK_END; lblk += run.length) {
        int err = map_lookup(&inode->map, lblk, &run);
        if (err)
            return err;
        if (run.state != EXTENT_HOLE)
            add_change(changes, inode, run);
    }
    return 0;
}

static int list_change(struct changes *changes, struct fast_file *file,
                       const struct fast_record *record)
{
    struct inode *inode = file->inode;
    if (!inode || record < file->born_at || !S_ISREG(inode->type) || inode->map.kind == MAP_NONE)
        return 0;
    int err = file->has_listed_spare ? 0 : list_spare_blocks(changes, file);
    file->has_listed_spare = true;
    if (record->range.length > 0)
        add_change(changes, inode, record->range);
    return err;
}

static int list_changes(struct fast_replay *replay, struct changes *changes)
{
    int err = 0;
    for (size_t i = 0; !err && i < replay->count; i++) {
        const struct fast_record *record = &replay->records[i];
        struct fast_file *file;
        if ((record->range.length > 0 || record->tag == FAST_INODE) &&
            !(err = fast_file_get(replay, record->ino, &file)))
            err = list_change(changes, file, record);
    }
    return err;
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

/* Claims a first part of `*run`, and shortens it to that. */
typedef int run_claimer(struct handle *handle, struct inode *inode, struct extent *run);

/* No run crosses the end of the file's contents. */
static int claim_runs(struct handle *handle, const struct change *change, run_claimer *claim)
{
    struct inode *inode = change->inode;
    uint32_t spare = first_spare(inode, inode->size);
    uint32_t end = extent_end(&change->range);
    struct extent run;
    for (uint32_t lblk = change->range.lblk; lblk < end; lblk += run.length) {
        int err = inode_renew(handle, inode, BLOCK_ALLOC_CREDITS);
        if (!err)
            err = map_lookup(&inode->map, lblk, &run);
        if (err)
            return err;
        run.length = min_u64(run.length, (lblk < spare ? min_u64(spare, end) : end) - lblk);
        if (run.state != EXTENT_HOLE && (err = claim(handle, inode, &run)))
            return err;
    }
    return 0;
}

static bool holds_contents(const struct inode *inode, const struct extent *run)
{
    return run->state == EXTENT_WRITTEN && run->lblk < first_spare(inode, inode->size);
}

static int claim_run(struct handle *handle, struct inode *inode, struct extent *run)
{
    return blocks_claim(handle, inode->volume, run->pblk, &run->length);
}

static int claim_if_contents(struct handle *handle, struct inode *inode, struct extent *run)
{
    return holds_contents(inode, run) ? claim_run(handle, inode, run) : 0;
}

/*
 * Written ones belong to an O_DIRECT write that had not ended. Those that another file has were
 * freed by a truncation to the same size, of which Linux records nothing.
 */
static int claim_or_drop_if_spare(struct handle *handle, struct inode *inode, struct extent *run)
{
    if (holds_contents(inode, run))
        return 0;
    int err = run->state == EXTENT_UNWRITTEN ? claim_run(handle, inode, run) : -EEXIST;
    struct change hole = {inode, {run->lblk, run->length, 0, EXTENT_HOLE}};
    return err == -EEXIST ? place(handle, &hole) : err;
}

static int claim_contents(struct handle *handle, struct change *change)
{
    return claim_runs(handle, change, claim_if_contents);
}

static int claim_spare(struct handle *handle, struct change *change)
{
    return claim_runs(handle, change, claim_or_drop_if_spare);
}

static int take_step(change_step *step, const struct changes *changes)
{
    int err = 0;
    for (size_t i = 0; !err && i < changes->count; i++) {
        struct change *change = &changes->list[i];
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

/* Afterwards no two overlap, and only their place in the file still holds. */
static void merge_changes(struct changes *changes)
{
    struct change *list = changes->list;
    qsort(list, changes->count, sizeof(*list), compare_changes);
    struct change *last = list;
    for (const struct change *change = list + 1; change < list + changes->count; change++) {
        if (last->inode == change->inode && change->range.lblk <= extent_end(&last->range))
            last->range.length =
                max_u64(extent_end(&last->range), extent_end(&change->range)) - last->range.lblk;
        else
            *++last = *change;
    }
    changes->count = last + 1 - list;
}

static int apply_changes(struct changes *changes)
{
    int err = take_step(give_up, changes);
    if (!err)
        err = take_step(place, changes);
    merge_changes(changes);
    if (!err)
        err = take_step(claim_contents, changes);
    return err ? err : take_step(claim_spare, changes);
}

int fast_apply_ranges(struct fast_replay *replay)
{
    struct changes changes = {0};
    int err = list_changes(replay, &changes);
    if (!err && changes.count > 0)
        err = apply_changes(&changes);
    free(changes.list);
    return err == -EEXIST ? fast_refuse(replay, "they give a file blocks that are in use") : err;
}
