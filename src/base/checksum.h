/* The CRCs of ext4 and jbd2. Neither inverts its seed or its result, so calls chain. */
#pragma once

#include "base/util.h"

uint32_t crc32c(uint32_t seed, const void *bytes, size_t count);
uint32_t crc32_big_endian(uint32_t seed, const void *bytes, size_t count);

/* The four bytes that take crc32c() from `seed` to `wanted`. */
uint32_t crc32c_word_for(uint32_t seed, uint32_t wanted);

/* As crc32c(), with the `field_bytes` (at most 4) at `field_offset` taken as zero. */
uint32_t crc32c_without_field(uint32_t seed, const void *bytes, size_t count, size_t field_offset,
                              size_t field_bytes);
