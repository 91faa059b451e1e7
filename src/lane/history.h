/*
 * What the lanes have carried lately, and so what the kernel's cache should get after all. A copy
 * there costs a whole FUSE read, and pays only for bytes that are read again.
 */
#pragma once

#include "lane/protocol.h"

enum {
    HISTORY_SLOTS = 1 << 17
};

/* Zeroed, it is empty. Any thread may use it. It forgets at will, which costs only time. */
struct history {
    _Atomic uint64_t slots[HISTORY_SLOTS]; /* a stretch's tag, and a bit for each 4 KiB of it */
};

struct carried_read {
    uint32_t ino;
    uint64_t offset;
    size_t bytes;
    bool needed_device;
};

/* Notes the read. `*eagerness` belongs to its lane, and starts as 0. */
enum lane_advice history_advise(struct history *history, const struct carried_read *read,
                                unsigned *eagerness);
