#include "base/checksum.h"

#include <isa-l/crc.h>

uint32_t crc32c(uint32_t seed, const void *bytes, size_t count)
{
    return count ? crc32_iscsi((unsigned char *)bytes, (int)count, seed) : seed;
}

uint32_t crc32c_word_for(uint32_t seed, uint32_t wanted)
{
    const uint32_t polynomial = 0x82f63b78;
    /* Runs the shift register backwards over the word. */
    for (unsigned bit = 0; bit < 32; bit++)
        wanted = wanted >> 31 ? (wanted ^ polynomial) << 1 | 1 : wanted << 1;
    return wanted ^ seed;
}

uint32_t crc32_big_endian(uint32_t seed, const void *bytes, size_t count)
{
    return ~crc32_ieee(~seed, bytes, count);
}

uint32_t crc32c_without_field(uint32_t seed, const void *bytes, size_t count, size_t field_offset,
                              size_t field_bytes)
{
    static const uint8_t zeros[4];
    size_t rest = field_offset + field_bytes;
    uint32_t sum = crc32c(seed, bytes, field_offset);
    sum = crc32c(sum, zeros, field_bytes);
    return crc32c(sum, (const uint8_t *)bytes + rest, count - rest);
}
