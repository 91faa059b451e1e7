/* What the maps of regular files must show after a fast-commit replay. This changes nothing. */
#include "recovery/internal.h"

/* Pieces that overlap are equal. */
static int compare_pieces(const struct replayed_range *a, const struct replayed_range *b)
{
    if (a->inode != b->inode)
        return compare_u64(a->inode->ino, b->inode->ino);
    return (a->range.lblk >= extent_end(&b->range)) - (b->range.lblk >= extent_end(&a->range));
}

RB_GENERATE(replayed_ranges, replayed_range, node, compare_pieces)

/* The first block past contents of that size. Verity keeps its tree there. */
static uint32_t first_spare(const struct inode *inode, uint64_t size)
{
    uint64_t blocks = div_round_up(size, inode->volume->geometry.block_bytes);
    return has_flags(inode, EXT4_VERITY_FL) ? LBLK_END : min_u64(blocks, LBLK_END);
}

/* Written blocks past the end belong to an O_DIRECT write that had not ended. */
static struct extent first_part_to_keep(const struct inode *inode, struct extent range)
{
    uint32_t spare = first_spare(inode, inode->size);
    if (range.state != EXTENT_WRITTEN)
        return range;
    if (range.lblk >= spare)
        return (struct extent){range.lblk, range.length, 0, EXTENT_HOLE};
    range.length = min_u64(range.length, spare - range.lblk);
    return range;
}

/* Adds a first part of `range`, and returns its length. */
static uint32_t add_piece(struct replay_outcome *outcome, struct inode *inode, struct extent range)
{
    struct replayed_range *piece = must_alloc(sizeof(*piece));
    *piece = (struct replayed_range){.inode = inode, .range = first_part_to_keep(inode, range)};
    RB_INSERT(replayed_ranges, &outcome->by_place, piece);
    STAILQ_INSERT_TAIL(&outcome->newest_first, piece, link);
    return piece->range.length;
}

/* Adds what no newer piece covers. */
static void add_older(struct replay_outcome *outcome, struct inode *inode, struct extent rest)
{
    while (rest.length > 0) {
        struct replayed_range start = {.inode = inode, .range = {.lblk = rest.lblk, .length = 1}};
        const struct replayed_range *next = RB_NFIND(replayed_ranges, &outcome->by_place, &start);
        struct extent newer =
            next && next->inode == inode ? next->range : (struct extent){.lblk = LBLK_END};
        if (newer.lblk <= rest.lblk) {
            extent_skip(&rest, min_u64(rest.length, extent_end(&newer) - rest.lblk));
        } else {
            struct extent gap = rest;
            gap.length = min_u64(rest.length, newer.lblk - rest.lblk);
            extent_skip(&rest, add_piece(outcome, inode, gap));
        }
    }
}

/* The file whose map the record bears on, or NULL. */
static int find_mapped_file(struct replay *replay, const struct fast_commit_record *record,
                            struct replayed_inode **found)
{
    *found = NULL;
    if (record->range.length == 0 && record->tag != FAST_INODE)
        return 0;
    struct replayed_inode *file;
    int err = replayed_inode_get(replay, record->ino, &file);
    if (!err && file->inode && record >= file->born_at && S_ISREG(file->inode->type) &&
        file->inode->map.kind != MAP_NONE)
        *found = file;
    return err;
}

/* Adds the blocks that the last whole transaction left past the end. */
static int add_spare_blocks(struct replay_outcome *outcome, struct replayed_inode *file)
{
    struct inode *inode = file->inode;
    uint64_t size = min_u64(file->size_before, inode->size);
    struct extent run;
    for (uint32_t lblk = first_spare(inode, size); lblk < LBLK_END; lblk += run.length) {
        int err = map_lookup(&inode->map, lblk, &run);
        if (err)
            return err;
        if (run.state != EXTENT_HOLE)
            add_older(outcome, inode, run);
    }
    file->has_listed_spare = true;
    return 0;
}

static int add_as_mapped(struct replay_outcome *outcome, struct inode *inode, uint64_t from,
                         uint64_t end)
{
    struct extent run;
    for (; from < end; from += run.length) {
        int err = map_lookup(&inode->map, from, &run);
        if (err)
            return err;
        run.length = min_u64(run.length, end - from);
        add_older(outcome, inode, run);
    }
    return 0;
}

/* A cluster is given up and claimed whole, so pieces must cover it. Those added here need no turn.
 */
static int complete_clusters(const struct geometry *geometry, struct replay_outcome *outcome)
{
    size_t count = 0;
    struct replayed_range *piece;
    STAILQ_FOREACH (piece, &outcome->newest_first, link)
        count++;
    int err = 0;
    for (piece = STAILQ_FIRST(&outcome->newest_first); !err && count-- > 0;
         piece = STAILQ_NEXT(piece, link)) {
        uint32_t first = piece->range.lblk;
        uint32_t end = extent_end(&piece->range);
        err =
            add_as_mapped(outcome, piece->inode, first - offset_in_cluster(geometry, first), first);
        if (!err)
            err = add_as_mapped(outcome, piece->inode, end,
                                min_u64(round_up(end, blocks_per_cluster(geometry)), LBLK_END));
    }
    return err;
}

int replay_outcome_find(struct replay *replay, struct replay_outcome *outcome)
{
    RB_INIT(&outcome->by_place);
    STAILQ_INIT(&outcome->newest_first);
    struct replayed_inode *file;
    int err = 0;
    for (size_t i = replay->count; !err && i-- > 0;) {
        err = find_mapped_file(replay, &replay->records[i], &file);
        if (file)
            add_older(outcome, file->inode, replay->records[i].range);
    }
    for (size_t i = 0; !err && i < replay->count; i++) {
        err = find_mapped_file(replay, &replay->records[i], &file);
        if (file && !file->has_listed_spare)
            err = add_spare_blocks(outcome, file);
    }
    return err ? err : complete_clusters(&replay->volume->geometry, outcome);
}

void replay_outcome_release(struct replay_outcome *outcome)
{
    struct replayed_range *piece;
    struct replayed_range *next;
    STAILQ_FOREACH_SAFE (piece, &outcome->newest_first, link, next)
        free(piece);
}
