/*
 * fs-verity: a tree of hashes over a file's contents, and the descriptor that holds its root. Both
 * count in *units*, which may be smaller than the volume's blocks.
 */
#pragma once

#include "format/ext4.h"

enum {
    VERITY_DESCRIPTOR_BYTES = 256, /* without the signature that may follow */
    VERITY_MAX_DIGEST_BYTES = 64,
    VERITY_MAX_SALT_BYTES = 128, /* once padded */
    VERITY_MAX_LEVELS = 12,
};

struct verity_tree {
    uint32_t digest_bytes;
    uint32_t unit_shift;
    uint32_t fanout_shift;
    uint32_t salt_bytes;
    uint8_t salt[VERITY_MAX_SALT_BYTES];
    uint8_t root[VERITY_MAX_DIGEST_BYTES];
    unsigned levels;
    uint64_t level_at[VERITY_MAX_LEVELS]; /* in the file, in bytes; level 0 hashes the contents */
};

/* Where the tree begins in a file of that size. */
uint64_t verity_tree_at(uint64_t file_bytes);
const char *verity_descriptor_parse(const uint8_t *descriptor, uint64_t file_bytes,
                                    uint32_t block_shift, struct verity_tree *tree);
/* `bytes` may be less than a unit: zeros stand for the rest. */
bool verity_unit_matches(const struct verity_tree *tree, const uint8_t *unit, size_t bytes,
                         const uint8_t *digest);
