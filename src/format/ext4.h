/*
 * The on-disk structures, from libext2fs's headers, and what all verifiers share.
 *
 * A verifier returns NULL, or a phrase that names the check which failed. It trusts nothing, even
 * under a good checksum; the other functions here may then trust a verified block.
 */
#pragma once

#include "base/util.h"

#include <ext2fs/ext2_fs.h>
#include <ext2fs/ext3_extents.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "ext4 fields are read in place, which needs a little-endian machine");

extern const char BAD_CHECKSUM[];

static inline int problem_errno(const char *problem)
{
    return problem == BAD_CHECKSUM ? -EBADMSG : -EUCLEAN;
}

static inline uint64_t join_halves(uint32_t low, uint32_t high)
{
    return (uint64_t)high << 32 | low;
}

/* What verifying and sealing a block that belongs to an inode needs to know. */
struct block_format {
    uint32_t block_bytes;
    uint32_t seed;
    bool has_checksums;
    bool skips_checksum;      /* in verifying, by someone who does not know the seed */
    bool has_encrypted_names; /* which may hold any byte */
};
