/* One change to the drive's bytes, and its form as text. */
#pragma once

#include "base.h"

#include <stdio.h>

/* Stores `value` at `offset` in the region, and `repeats` times more, every `stride` bytes. */
struct patch {
    const struct region *region;
    uint32_t offset;
    uint32_t width; /* 1, 2 or 4 */
    uint32_t value;
    uint32_t repeats;
    uint32_t stride;
};

/* What the base holds there. */
uint32_t patch_original(const struct base *base, const struct patch *patch);
void patch_apply(const struct base *base, const struct patch *patch);

/*
 * "REGION OFFSET WIDTH VALUE [REPEATS STRIDE]". A value is a number, or "block@REGION" or
 * "inode@REGION" for the number of the block that holds that region or of the inode that owns it.
 */
bool patch_parse(const struct base *base, const char *text, struct patch *patch);
void patch_print(const struct patch *patch, FILE *out);
