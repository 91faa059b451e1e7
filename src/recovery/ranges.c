/*
 * The data blocks of a fast-commit replay. Under data=writeback Linux hands a freed block to
 * another file at once, so the bitmaps see only the outcome: every piece gives up what it had, then
 * the maps are changed, and then the pieces claim what they have.
 *
 * Linux records nothing of a truncation to the same size, so a map may still show unwritten blocks
 * that have since gone elsewhere. Such blocks are claimed last, and their newest record wins.
 */
#include "recovery/internal.h"

typedef int piece_step(struct handle *handle, struct inode *inode, struct extent range);

int replay_set_ranges_aside(struct replay *replay)
{
    for (size_t i = 0; i < replay->count; i++) {
        const struct extent *range = &replay->records[i].range;
        if (replay->records[i].tag != FAST_ADD_RANGE)
            continue;
        if (!blocks_are_ordinary(replay->volume, range->pblk, range->length))
            return replay_refuse(replay, "a range lies outside the volume, or on its metadata");
        blocks_set_aside(replay->volume, range->pblk, range->length);
    }
    return 0;
}

/* The map stays, so that place() need only change what differs. */
static int give_up(struct handle *handle, struct inode *inode, struct extent rest)
{
    struct extent old;
    for (; rest.length > 0; extent_skip(&rest, old.length)) {
        int err = map_lookup(&inode->map, rest.lblk, &old);
        if (err)
            return err;
        old.length = min_u64(old.length, rest.length);
        if (old.state == EXTENT_HOLE)
            continue;
        old.length = min_u64(old.length, blocks_to_group_end(&inode->volume->geometry, old.pblk));
        err = inode_renew(handle, inode, BLOCK_ALLOC_CREDITS);
        struct block_range own;
        if (!err)
            err = map_clusters_begun(&inode->map, &old, &own);
        if (!err && own.first < own.end)
            err = blocks_free(handle, inode->volume, own.first, own.end - own.first);
        if (err)
            return err;
    }
    return 0;
}

static int place(struct handle *handle, struct inode *inode, struct extent rest)
{
    int err = 0;
    while (!err && rest.length > 0) {
        err = inode_renew(handle, inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_place(handle, &inode->map, &rest);
    }
    return err;
}

/* A cluster is claimed by its first block, with which the others must agree. */
static int skip_begun_cluster(struct inode *inode, struct extent *rest)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t offset = offset_in_cluster(geometry, rest->lblk);
    uint64_t pblk;
    int err = map_earlier_in_cluster(&inode->map, rest->lblk, &pblk);
    if (err)
        return err;
    if (offset_in_cluster(geometry, rest->pblk) != offset || (pblk && pblk != rest->pblk))
        return -EEXIST;
    if (pblk)
        extent_skip(rest, min_u64(rest->length, blocks_per_cluster(geometry) - offset));
    return 0;
}

/* Unwritten blocks that are in use become a hole, unless they may share a cluster with others. */
static int claim(struct handle *handle, struct inode *inode, struct extent rest)
{
    int err = skip_begun_cluster(inode, &rest);
    while (!err && rest.length > 0) {
        uint32_t count = rest.length;
        err = inode_renew(handle, inode, BLOCK_ALLOC_CREDITS);
        if (!err)
            err = blocks_claim(handle, inode->volume, rest.pblk, &count);
        if (err == -EEXIST && rest.state == EXTENT_UNWRITTEN &&
            inode->volume->geometry.cluster_shift == 0)
            err = place(handle, inode, (struct extent){rest.lblk, count, 0, EXTENT_HOLE});
        extent_skip(&rest, count);
    }
    return err;
}

static int take_step(piece_step *step, const struct replayed_range *piece)
{
    struct inode *inode = piece->inode;
    struct handle handle;
    int err = journal_start(inode->volume->journal, 2 * MAP_STEP_CREDITS, &handle);
    return err ? err : inode_store_and_stop(&handle, inode, step(&handle, inode, piece->range));
}

/* In any other order, the leaves of an extent tree would stay half empty. */
static int take_step_by_place(piece_step *step, struct replay_outcome *outcome)
{
    struct replayed_range *piece;
    RB_FOREACH (piece, replayed_ranges, &outcome->by_place) {
        int err = take_step(step, piece);
        if (err)
            return err;
    }
    return 0;
}

static int claim_newest_first(const struct replay_outcome *outcome, enum extent_state state)
{
    const struct replayed_range *piece;
    STAILQ_FOREACH (piece, &outcome->newest_first, link) {
        int err = piece->range.state == state ? take_step(claim, piece) : 0;
        if (err)
            return err;
    }
    return 0;
}

int replay_ranges(struct replay *replay)
{
    struct replay_outcome outcome;
    int err = replay_outcome_find(replay, &outcome);
    if (!err)
        err = take_step_by_place(give_up, &outcome);
    if (!err)
        err = take_step_by_place(place, &outcome);
    if (!err)
        err = claim_newest_first(&outcome, EXTENT_WRITTEN);
    if (!err)
        err = claim_newest_first(&outcome, EXTENT_UNWRITTEN);
    replay_outcome_release(&outcome);
    return err == -EEXIST ? replay_refuse(replay, "they give a file blocks that are in use") : err;
}
