#include "format/verity.h"

#include <sha2.h>

#define TREE_ALIGNMENT (64 * KIB)

enum {
    ALGORITHM_SHA256 = 1,
    ALGORITHM_SHA512 = 2,
    MIN_UNIT_SHIFT = 10,
};

struct descriptor {
    uint8_t version;
    uint8_t algorithm;
    uint8_t unit_shift;
    uint8_t salt_bytes;
    uint32_t signature_bytes;
    uint64_t file_bytes;
    uint8_t root[VERITY_MAX_DIGEST_BYTES];
    uint8_t salt[32];
    uint8_t reserved[144];
};

_Static_assert(sizeof(struct descriptor) == VERITY_DESCRIPTOR_BYTES, "as on disk");

uint64_t verity_tree_at(uint64_t file_bytes)
{
    return round_up(file_bytes, TREE_ALIGNMENT);
}

/* The level nearest the root comes first on the disk. */
static void lay_out_levels(struct verity_tree *tree, uint64_t file_bytes)
{
    uint64_t units_in[VERITY_MAX_LEVELS];
    uint64_t units = div_round_up(file_bytes, UINT64_C(1) << tree->unit_shift);
    while (units > 1) {
        ASSERT(tree->levels < VERITY_MAX_LEVELS);
        units = units_in[tree->levels++] = div_round_up(units, UINT64_C(1) << tree->fanout_shift);
    }
    uint64_t at = verity_tree_at(file_bytes);
    for (unsigned level = tree->levels; level-- > 0; at += units_in[level] << tree->unit_shift)
        tree->level_at[level] = at;
}

const char *verity_descriptor_parse(const uint8_t *descriptor, uint64_t file_bytes,
                                    uint32_t block_shift, struct verity_tree *tree)
{
    struct descriptor stored;
    memcpy(&stored, descriptor, sizeof(stored));
    if (stored.version != 1 || !all_zero(stored.reserved, sizeof(stored.reserved)))
        return "its descriptor has an unknown version";
    if (stored.algorithm != ALGORITHM_SHA256 && stored.algorithm != ALGORITHM_SHA512)
        return "its descriptor names an unknown hash";
    if (stored.unit_shift < MIN_UNIT_SHIFT || stored.unit_shift > block_shift ||
        stored.salt_bytes > sizeof(stored.salt))
        return "its descriptor has a bad block or salt size";
    if (stored.file_bytes != file_bytes)
        return "its descriptor is for a file of another size";

    uint32_t digest_bytes =
        stored.algorithm == ALGORITHM_SHA256 ? SHA256_DIGEST_LENGTH : SHA512_DIGEST_LENGTH;
    *tree = (struct verity_tree){
        .digest_bytes = digest_bytes,
        .unit_shift = stored.unit_shift,
        .fanout_shift = stored.unit_shift - __builtin_ctz(digest_bytes),
        /* Padded to the hash's own block. */
        .salt_bytes = stored.salt_bytes ? 2 * digest_bytes : 0,
    };
    memcpy(tree->salt, stored.salt, stored.salt_bytes);
    memcpy(tree->root, stored.root, digest_bytes);
    lay_out_levels(tree, file_bytes);
    return NULL;
}

bool verity_unit_matches(const struct verity_tree *tree, const uint8_t *unit, size_t bytes,
                         const uint8_t *digest)
{
    static uint8_t zeros[EXT2_MAX_BLOCK_SIZE];
    bool is_short = tree->digest_bytes == SHA256_DIGEST_LENGTH;
    void (*update)(SHA2_CTX *, const uint8_t *, size_t) = is_short ? SHA256Update : SHA512Update;
    SHA2_CTX hash;
    uint8_t found[VERITY_MAX_DIGEST_BYTES];
    (is_short ? SHA256Init : SHA512Init)(&hash);
    update(&hash, tree->salt, tree->salt_bytes);
    update(&hash, unit, bytes);
    update(&hash, zeros, ((size_t)1 << tree->unit_shift) - bytes);
    if (is_short)
        SHA256Final(found, &hash);
    else
        SHA512Final(found, &hash);
    return memcmp(found, digest, tree->digest_bytes) == 0;
}
