#include "base/bitmap.h"

static uint64_t word_at(const uint8_t *map, uint32_t bit)
{
    uint64_t word;
    memcpy(&word, map + bit / 64 * 8, sizeof(word));
    return word;
}

void bitmap_fill(uint8_t *map, uint32_t first, uint32_t count, bool value)
{
    uint32_t end = first + count;
    for (uint32_t bit = first; bit < end;) {
        uint32_t whole_bytes = bit % 8 == 0 ? (end - bit) / 8 : 0;
        if (whole_bytes) {
            memset(map + bit / 8, value ? 0xff : 0, whole_bytes);
            bit += whole_bytes * 8;
        } else {
            map[bit / 8] = (map[bit / 8] & ~(1U << bit % 8)) | (unsigned)value << bit % 8;
            bit++;
        }
    }
}

uint32_t bitmap_find(const uint8_t *map, const uint8_t *overlay, uint32_t from, uint32_t end,
                     bool value)
{
    for (uint32_t bit = from; bit < end; bit = (bit | 63) + 1) {
        uint64_t word = word_at(map, bit) | (overlay ? word_at(overlay, bit) : 0);
        uint64_t matches = (value ? word : ~word) >> bit % 64;
        if (matches)
            return min_u64(bit + __builtin_ctzll(matches), end);
    }
    return end;
}

uint32_t bitmap_count_clear(const uint8_t *map, uint32_t end)
{
    uint32_t clear = 0;
    for (uint32_t bit = 0; bit < end; bit += 64) {
        uint64_t word = ~word_at(map, bit);
        if (end - bit < 64)
            word &= (UINT64_C(1) << (end - bit)) - 1;
        /* Most words are all set or all clear, and counting is slow without the instruction. */
        if (word != 0)
            clear += word == UINT64_MAX ? 64 : __builtin_popcountll(word);
    }
    return clear;
}
