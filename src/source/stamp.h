/* Telling from the host's attributes that nobody has written to an image. */
#pragma once

#include "lbio_uring/device.h"

/* Zeroed, it vouches for nothing. */
struct image_stamp {
    bool is_known;
    uint64_t size_bytes;
    struct timespec modified;
    struct timespec changed; /* the ctime, which no program can put back */
};

struct image_stamp image_stamp_take(const struct device *device);
/* False is only a cue to look closer: chmod and touch change a stamp too. */
bool image_stamp_rules_out_writes(const struct image_stamp *before, const struct image_stamp *now);
