/*
 * Keeps writes to a read-only device in memory and shows them to later reads, so that a dirty
 * journal replays under `ro` by the same code as ever. It has no lock: all writes come before the
 * volume is shared between workers.
 */
#pragma once

#include "lbio_uring/lbio.h"

/* Requests must then be aligned to 1 KiB, the smallest ext4 block. */
struct overlay *overlay_create(void);
void overlay_destroy(struct overlay *overlay);
int overlay_absorb(struct overlay *overlay, const struct lbio *write);
void overlay_patch(struct overlay *overlay, const struct lbio *read);

/* Moves `*offset` on to the next offset that was written. False if there is none. */
bool overlay_seek(struct overlay *overlay, uint64_t *offset);
void overlay_read(struct overlay *overlay, uint64_t offset, uint8_t *memory, size_t bytes);
