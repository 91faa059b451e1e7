/*
 * The data blocks of a fast-commit replay. Under data=writeback Linux hands a freed block to
 * another file at once, so the bitmaps see only the outcome: every range gives up what it had, then
 * the maps are changed, and then the ranges claim what they have.
 *
 * Linux records nothing of a truncation to the same size, so a map may still show unwritten blocks
 * that have since gone elsewhere. Such blocks are claimed last, and their newest record wins.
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

typedef int change_step(struct handle *handle, const struct change *change);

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

static bool changes_map_of(const struct fast_record *record, const struct fast_file *file)
{
    const struct inode *inode = file->inode;
    return inode && record >= file->born_at && S_ISREG(inode->type) && inode->map.kind != MAP_NONE;
}

/* Oldest first: what the last whole transaction left, and then the records. */
static int list_changes(struct fast_replay *replay, struct changes *changes)
{
    struct changes recorded = {0};
    int err = 0;
    for (size_t i = 0; !err && i < replay->count; i++) {
        const struct fast_record *record = &replay->records[i];
        if (record->range.length == 0 && record->tag != FAST_INODE)
            continue;
        struct fast_file *file;
        err = fast_file_get(replay, record->ino, &file);
        if (err || !changes_map_of(record, file))
            continue;
        if (!file->has_listed_spare)
            err = list_spare_blocks(changes, file);
        file->has_listed_spare = true;
        if (record->range.length > 0)
            add_change(&recorded, file->inode, record->range);
    }
    for (size_t i = 0; i < recorded.count; i++)
        add_change(changes, recorded.list[i].inode, recorded.list[i].range);
    free(recorded.list);
    return err;
}

static int take_step(change_step *step, const struct change *change)
{
    struct handle handle;
    int err = journal_start(change->inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle);
    return err ? err : inode_store_and_stop(&handle, change->inode, step(&handle, change));
}

static int take_step_for_all(change_step *step, const struct changes *changes)
{
    int err = 0;
    for (size_t i = 0; !err && i < changes->count; i++)
        err = take_step(step, &changes->list[i]);
    return err;
}

static int give_up(struct handle *handle, const struct change *change)
{
    return inode_free_blocks(handle, change->inode, change->range.lblk, extent_end(&change->range));
}

static int place(struct handle *handle, const struct change *change)
{
    int err = 0;
    for (struct extent rest = change->range; !err && rest.length > 0;) {
        err = inode_renew(handle, change->inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_place(handle, &change->inode->map, &rest);
    }
    return err;
}

/* What the map has at `lblk`, cut at the end of the change and at that of the file's contents. */
static int look_up_run(const struct change *change, uint32_t lblk, struct extent *run)
{
    uint32_t spare = first_spare(change->inode, change->inode->size);
    uint32_t end = extent_end(&change->range);
    int err = map_lookup(&change->inode->map, lblk, run);
    if (!err)
        run->length = min_u64(run->length, (lblk < spare ? min_u64(spare, end) : end) - lblk);
    return err;
}

static bool holds_contents(const struct inode *inode, const struct extent *run)
{
    return run->state == EXTENT_WRITTEN && run->lblk < first_spare(inode, inode->size);
}

/*
 * Takes all but the contents out of the map, and lists what was unwritten. Written blocks past the
 * end belong to an O_DIRECT write that had not ended.
 */
static int strip_to_contents(const struct change *change, struct changes *unwritten)
{
    struct inode *inode = change->inode;
    uint32_t end = extent_end(&change->range);
    struct extent run;
    for (uint32_t lblk = change->range.lblk; lblk < end; lblk += run.length) {
        int err = look_up_run(change, lblk, &run);
        if (!err && run.state != EXTENT_HOLE && !holds_contents(inode, &run))
            err = take_step(place, &(struct change){inode, {lblk, run.length, 0, EXTENT_HOLE}});
        if (err)
            return err;
        if (run.state == EXTENT_UNWRITTEN)
            add_change(unwritten, inode, run);
    }
    return 0;
}

/* Claims a first part of `*run`, and shortens it to that. */
static int claim_run(struct handle *handle, struct inode *inode, struct extent *run)
{
    int err = inode_renew(handle, inode, BLOCK_ALLOC_CREDITS);
    return err ? err : blocks_claim(handle, inode->volume, run->pblk, &run->length);
}

static int claim_contents(struct handle *handle, const struct change *change)
{
    uint32_t end = extent_end(&change->range);
    struct extent run;
    for (uint32_t lblk = change->range.lblk; lblk < end; lblk += run.length) {
        int err = look_up_run(change, lblk, &run);
        if (!err && run.state != EXTENT_HOLE)
            err = claim_run(handle, change->inode, &run);
        if (err)
            return err;
    }
    return 0;
}

static int put_back_if_free(struct handle *handle, const struct change *change)
{
    for (struct extent rest = change->range; rest.length > 0;) {
        struct change part = {change->inode, rest};
        int err = claim_run(handle, part.inode, &part.range);
        if (!err)
            err = place(handle, &part);
        if (err && err != -EEXIST)
            return err;
        rest.lblk += part.range.length;
        rest.pblk += part.range.length;
        rest.length -= part.range.length;
    }
    return 0;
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
    int err = take_step_for_all(give_up, changes);
    if (!err)
        err = take_step_for_all(place, changes);
    struct changes unwritten = {0}; /* newest first */
    for (size_t i = changes->count; !err && i-- > 0;) {
        if (changes->list[i].range.state != EXTENT_HOLE)
            err = strip_to_contents(&changes->list[i], &unwritten);
    }
    merge_changes(changes);
    if (!err)
        err = take_step_for_all(claim_contents, changes);
    if (!err)
        err = take_step_for_all(put_back_if_free, &unwritten);
    free(unwritten.list);
    return err;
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
