/* Bitmaps in ext4's bit order. Every map is a whole number of 64-bit words. */
#pragma once

#include "base/util.h"

static inline bool bitmap_test(const uint8_t *map, uint32_t bit)
{
    return map[bit / 8] >> (bit % 8) & 1;
}

void bitmap_fill(uint8_t *map, uint32_t first, uint32_t count, bool value);

/* The first bit in [from, end) equal to `value` in `map | overlay`, or `end`. No overlay: NULL. */
uint32_t bitmap_find(const uint8_t *map, const uint8_t *overlay, uint32_t from, uint32_t end,
                     bool value);

uint32_t bitmap_count_clear(const uint8_t *map, uint32_t end);
