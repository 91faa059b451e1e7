/* Arithmetic on a few extents, for the tree and for the preloaded map alike. */
#include "extent/internal.h"

static struct extent slice(const struct extent *extent, uint32_t from, uint32_t end)
{
    return (struct extent){from, end - from, extent->pblk + (from - extent->lblk), extent->state};
}

static bool can_merge(const struct extent *left, const struct extent *right, bool for_disk)
{
    return left->state == right->state && extent_end(left) == right->lblk &&
           left->pblk + left->length == right->pblk &&
           (!for_disk || left->length + right->length <= extent_max_length(left->state));
}

static void append(struct extent *after, unsigned *count, struct extent extent, bool for_disk)
{
    if (*count > 0 && can_merge(&after[*count - 1], &extent, for_disk))
        after[*count - 1].length += extent.length;
    else
        after[(*count)++] = extent;
}

unsigned extents_overlay(const struct extent *before, unsigned count, const struct extent *change,
                         bool for_disk, struct extent *after)
{
    unsigned made = 0;
    for (const struct extent *old = before; old < before + count; old++)
        if (old->lblk < change->lblk)
            append(after, &made, slice(old, old->lblk, min_u64(extent_end(old), change->lblk)),
                   for_disk);
    if (change->state != EXTENT_HOLE)
        append(after, &made, *change, for_disk);
    for (const struct extent *old = before; old < before + count; old++)
        if (extent_end(old) > extent_end(change))
            append(after, &made,
                   slice(old, max_u64(old->lblk, extent_end(change)), extent_end(old)), for_disk);
    return made;
}

struct extent extents_run_at(uint32_t lblk, const struct extent *previous,
                             const struct extent *next, uint32_t limit)
{
    if (previous && lblk < extent_end(previous))
        return slice(previous, lblk, extent_end(previous));
    struct extent hole = {lblk, (next ? next->lblk : limit) - lblk, 0, EXTENT_HOLE};
    if (previous)
        hole.pblk = previous->pblk + (lblk - previous->lblk);
    else if (next && next->pblk > hole.length)
        hole.pblk = next->pblk - hole.length;
    return hole;
}
