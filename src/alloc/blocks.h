/*
 * The block allocator. A file continues where it left off when it can. Otherwise it starts at a
 * group's cursor, which then skips some room for the file to grow into, so appenders do not
 * interleave. That room is only a habit: it is promised to nobody, and used once the cursor wraps.
 */
#pragma once

#include "alloc/space.h"

/* A bitmap and a descriptor block. */
#define BLOCK_ALLOC_CREDITS 2

struct block_request {
    uint64_t goal;  /* the block that would continue the file, or 0 */
    uint32_t group; /* where to search first without a goal */
    uint32_t count;
    uint32_t growing_room;
    enum space_class reach;
    bool needs_32_bits;
};

/* Gives between one block and all that were asked for. */
int blocks_allocate(struct handle *handle, struct volume *volume,
                    const struct block_request *request, struct block_range *given);
/* The range lies within one group. It is not reused until the handle's transaction commits. */
int blocks_free(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count);
/*
 * The same for a map's own block, but a replay may reuse it at once, unless it is set aside: it
 * writes nothing in place, and its order can shrink and regrow trees that Linux's left alone.
 */
int blocks_free_from_map(struct handle *handle, struct volume *volume, uint64_t pblk);
void blocks_release_committed(struct volume *volume, tid_t committed);

/* For a replay, where Linux has chosen the blocks. Both take only ordinary ones. */
/* Keeps them from blocks_allocate() until the volume is closed. */
void blocks_set_aside(struct volume *volume, uint64_t pblk, uint32_t count);
/*
 * Allocates the first of them, as far as they are free and in one group, and says how many. With
 * -EEXIST it says how many are in use.
 */
int blocks_claim(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t *count);
