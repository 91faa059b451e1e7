/* One trial: damage a base, mount it, use all of it, and unmount. A fault ends the process. */
#pragma once

#include "patch.h"

enum {
    MAX_PATCHES = 24
};

enum trial_option {
    READ_ONLY = 1 << 0,
    NO_PRELOAD = 1 << 1,
    KEEPS_INODES = 1 << 2, /* until the unmount, as a kernel with memory to spare does */
    DIRTY_LOG = 1 << 3,
    CONTINUES_AFTER_ERRORS = 1 << 4,
    ALL_OPTIONS = (1 << 5) - 1,
    EXTERNAL_LOG = 1 << 5, /* not among those: it suits only the base `4k` */
};

struct trial {
    const struct base *base;
    unsigned options;
    /* Damage that is noticed may end all writing, so the order decides what meets it. */
    unsigned first_step;
    struct patch patches[MAX_PATCHES];
    size_t patch_count;
};

struct outcome {
    bool has_mounted;
    unsigned calls;
    unsigned failures;
};

struct outcome trial_run(const struct trial *trial);
