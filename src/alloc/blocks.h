/*
 * The block allocator. A file continues where it left off when it can. Otherwise it starts at a
 * group's cursor, which then skips some room for the file to grow into, so appenders do not
 * interleave. That room is only a hint: it is promised to nobody, and used once the cursor wraps.
 *
 * Callers count in blocks. Each call acts on all of the clusters that its blocks touch.
 */
#pragma once

#include "alloc/bitmaps.h"
#include "alloc/space.h"

/* A bitmap and a descriptor block. */
#define BLOCK_ALLOC_CREDITS 2

struct block_request {
    uint64_t goal;  /* the block that would continue the file, or 0 */
    uint32_t group; /* where to search first without a goal */
    uint32_t count;
    uint32_t growing_room;
    enum space_class space_class;
    bool needs_32_bits;
};

/* Gives whole clusters: from one, to enough for all the blocks that were asked for. */
int blocks_allocate(struct handle *handle, struct volume *volume,
                    const struct block_request *request, struct block_range *given);
/* Lets the next file start after this block, unless another has been placed since. */
void blocks_return_room(struct volume *volume, uint64_t last_pblk);
/* The range lies within one group. It is not reused until the handle's transaction commits. */
int blocks_free(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count);
void blocks_release_committed(struct volume *volume, tid_t committed);
/* For the quarantine. */
void blocks_end_hold(struct volume *volume, struct clusters run);

/* Shows the range as free on the disk, while it stays in use. It lies within one group. */
int blocks_disown(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count);
int blocks_reown(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count);
/* As blocks_free(), but there is nothing left to change on the disk. */
void blocks_free_disowned(struct handle *handle, struct volume *volume, uint64_t pblk,
                          uint32_t count);

/*
 * Frees a map's own block in a replay, for reuse at once unless the block is set aside. A replay
 * writes nothing in place, and the order of its changes can shrink and regrow trees that Linux's
 * left alone.
 */
int blocks_free_at_once(struct handle *handle, struct volume *volume, uint64_t pblk);
/* For a replay, where Linux has chosen the blocks. Both need blocks_are_ordinary(). */
/* Keeps the blocks from blocks_allocate() until the volume is closed. */
void blocks_set_aside(struct volume *volume, uint64_t pblk, uint32_t count);
/*
 * Allocates the range's first blocks, as far as they are free and in one group, and says how many.
 * With -EEXIST it says how many are in use.
 */
int blocks_claim(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t *count);
