/* Counting free blocks, and promising them to data that has none yet. */
#pragma once

#include "alloc/volume.h"

/* How deep into the free space a request may reach. Each class includes those before it. */
enum space_class {
    SPACE_USER,
    SPACE_RESERVED, /* also the blocks that mke2fs -m keeps */
    SPACE_ROOT,     /* also past any quota */
    SPACE_POOL,     /* also the pool: for trees that must grow so that blocks can be freed */
    SPACE_PROMISED, /* anything: writeback, drawing on its reservation */
};

struct space_report {
    uint64_t free_blocks;
    uint64_t usable_blocks; /* without those under a damaged bitmap */
    uint64_t user_blocks;
    /* True if writeback and a commit would make more blocks usable. */
    bool can_reclaim;
};

int space_reserve(struct volume *volume, struct reservation wanted, enum space_class space_class);
void space_unreserve(struct volume *volume, struct reservation reserved);
struct space_report space_report(struct volume *volume);

/* For the allocator: takes up to `wanted` clusters off the count, and returns how many. */
uint32_t space_take(struct volume *volume, uint32_t wanted, enum space_class space_class);
void space_give_back(struct volume *volume, uint32_t count);
/* From here on, the group's free blocks are neither allocated nor promised. */
void space_write_off(struct volume *volume, struct group *group);
