/* Telling the device which blocks are free. Only those whose free has committed count. */
#pragma once

#include "alloc/volume.h"

/* Discards the free runs in `range` that are long enough, and adds their blocks to `*count`. */
int discard_free_blocks(struct volume *volume, struct block_range range, uint64_t least_blocks,
                        uint64_t *count);
/* The same for what has been freed since the last call. */
int discard_freed_blocks(struct volume *volume);
