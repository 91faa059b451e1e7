/* What only the base `features` has: a verity file, a value inode, quota files and an mmp block. */
#include "base.h"

#include "format/quota.h"
#include "format/verity.h"

#include <sha2.h>

enum {
    UNIT_BYTES = 1024,
    CONTENTS_BYTES = 2 * UNIT_BYTES,
    TREE_BLOCK = 64,
    /* Within the descriptor. */
    SIZE_AT = 8,
    ROOT_AT = 16,
};

static void hash_unit(const uint8_t *unit, uint8_t *digest)
{
    SHA2_CTX hash;
    SHA256Init(&hash);
    SHA256Update(&hash, unit, UNIT_BYTES);
    SHA256Final(digest, &hash);
}

void features_add_files(FILE *script, struct image *source)
{
    image_create(source, (size_t)(TREE_BLOCK + 2) * UNIT_BYTES);
    uint8_t *tree = source->bytes + (size_t)TREE_BLOCK * UNIT_BYTES;
    uint8_t *descriptor = tree + UNIT_BYTES;
    memset(source->bytes, 'v', CONTENTS_BYTES);
    hash_unit(source->bytes, tree);
    hash_unit(source->bytes + UNIT_BYTES, tree + SHA256_DIGEST_LENGTH);
    /* Version 1, SHA-256, and units of 2^10 bytes. */
    memcpy(descriptor, (uint8_t[]){1, 1, 10}, 3);
    *(uint64_t *)(descriptor + SIZE_AT) = CONTENTS_BYTES;
    hash_unit(tree, descriptor + ROOT_AT);
    *(uint32_t *)(descriptor + UNIT_BYTES - sizeof(uint32_t)) = VERITY_DESCRIPTOR_BYTES;
    fprintf(script, "write %s verity\nsif verity size %d\nsif verity flags %#x\n", source->path,
            CONTENTS_BYTES, EXT4_EXTENTS_FL | EXT4_VERITY_FL);
    fprintf(script, "sif hashed flags %#x\n", EXT4_EXTENTS_FL | EXT4_CASEFOLD_FL);
    fprintf(script, "ea_set xattrs user.huge %01500d\n", 0);
}

static void survey_quota_file(struct base *base, uint32_t ino)
{
    const struct quota_header *header = (const void *)base_file_block(base, ino, 0);
    base_add_region(base, FEATURES, header, sizeof(*header), "quota-header:%u", ino);
    for (uint32_t number = QUOTA_ROOT_BLOCK; number < header->blocks; number++)
        base_add_region(base, FEATURES, base_file_block(base, ino, number),
                        offsetof(struct quota_leaf, entries[1]), "quota:%u:%u", ino, number);
}

void features_survey(struct base *base)
{
    struct ext2_super_block *super = (void *)(base->image.bytes + SUPERBLOCK_AT);
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        survey_quota_file(base, quota_file_ino(super, kind));
    base_add_region(base, FEATURES, &super->s_log_cluster_size, 12, "super-clusters");
    base_add_region(base, FEATURES, &super->s_mmp_update_interval, 10, "super-mmp");
    base_add_region(base, FEATURES, &super->s_usr_quota_inum, 8, "super-quota");

    struct mmp_struct *mmp = (void *)(base->image.bytes + super->s_mmp_block * UNIT_BYTES);
    mmp->mmp_checksum = 0;
    base_add_region(base, FEATURES, mmp, offsetof(struct mmp_struct, mmp_pad1), "mmp");

    uint32_t ino = base_ino(base, "inode:/verity");
    uint8_t *descriptor = base_file_block(base, ino, TREE_BLOCK + 1);
    base_add_region(base, FEATURES, descriptor, ROOT_AT + 4, "verity-descriptor");
    base_add_region(base, FEATURES, descriptor + UNIT_BYTES - 4, 4, "verity-length");
    for (struct region *region = base->regions; region < base->regions + base->region_count;
         region++)
        if (region->ino == ino || strstr(region->name, "value-inode") ||
            strstr(region->name, ":/xattrs") || strstr(region->name, "extents:/six"))
            region->structures |= FEATURES;
}
