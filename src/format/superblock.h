/* The superblock, and the geometry that follows from it. */
#pragma once

#include "format/ext4.h"

enum {
    SUPERBLOCK_AT = 1024,
    SUPERBLOCK_BYTES = 1024,
};

/* Fixed for the life of a mount. */
struct geometry {
    uint32_t block_bytes;
    uint32_t block_shift;
    uint64_t super_at; /* in bytes: SUPERBLOCK_AT, unless the mount goes by a backup */
    uint64_t block_count;
    uint64_t root_only_blocks;
    uint32_t first_data_block;
    uint32_t blocks_per_group;
    uint32_t cluster_shift; /* of blocks; 0 without bigalloc */
    uint32_t group_count;
    uint32_t groups_per_flex;
    uint32_t descriptor_bytes;
    uint32_t descriptor_blocks;
    uint32_t
        table_descriptor_blocks; /* those that follow the superblock; meta_bg spreads the rest */
    uint32_t reserved_descriptor_blocks;
    uint32_t backup_groups[2]; /* under sparse_super2 */
    uint32_t inode_count;
    uint32_t inodes_per_group;
    uint32_t inode_bytes;
    uint32_t inode_table_blocks;
    uint32_t first_user_ino;
    uint32_t own_inodes[4];      /* the quota files and the orphan file, whose numbers may be any */
    uint16_t wanted_extra_bytes; /* i_extra_isize, for new and changed inodes */
    uint16_t least_extra_bytes;  /* what to try if there is no room for that; may be 0 */
    uint64_t max_file_bytes;
    uint32_t checksum_seed;
    uint8_t uuid[16];
    uint32_t super_first_sector_sum; /* see superblock_seal() */
    uint32_t hash_seed[4];
    uint8_t default_hash;
    bool hash_is_unsigned;
    bool has_checksums;
    bool has_group_checksums; /* with those, or under uninit_bg */
    bool has_journal;
    bool has_extents;
    bool has_file_types;
    bool has_64bit;
    bool has_sparse_super;
    bool has_sparse_super2;
    bool has_dir_index;
    bool has_dir_nlink;
    bool has_large_dir;
    bool has_huge_file;
    bool has_xattr_inodes;
    bool has_quota;
    bool has_projects;
    bool has_casefold;
    bool folds_only_utf8;         /* strict mode: where case is folded, other names are invalid */
    uint32_t foreign_inode_flags; /* of features that the volume lacks */
};

bool superblock_has_magic(const struct ext2_super_block *super);
bool superblock_checksum_ok(const struct ext2_super_block *super);
/*
 * The superblock spans two sectors, with the checksum in the second, and neither the kernel nor
 * e2fsck will replay a volume on which a power cut has let only one of them through. So the unused
 * end of a string is set to keep the first sector's CRC constant, and any mix of the two is valid.
 */
void superblock_seal(const struct geometry *geometry, struct ext2_super_block *super);
/* Revision 0 has no features: makes it revision 1, with the same layout. */
void superblock_allow_features(struct ext2_super_block *super);
/* Checks everything but the checksum. */
const char *superblock_parse(const struct ext2_super_block *super, struct geometry *geometry);
/* For a superblock that was found at byte `at`: makes the mount go by it and its descriptors. */
const char *superblock_set_backup(struct geometry *geometry, uint64_t at);

/* True for the inodes that no name may lead to: the reserved ones but the root, and the volume's
 * own files. */
bool inode_is_reserved(const struct geometry *geometry, uint32_t ino);

static inline bool superblock_is_backup(const struct geometry *geometry)
{
    return geometry->super_at != SUPERBLOCK_AT;
}

static inline uint64_t first_superblock_pblk(const struct geometry *geometry)
{
    return SUPERBLOCK_AT / geometry->block_bytes;
}

static inline bool superblock_has_external_journal(const struct ext2_super_block *super)
{
    return (super->s_feature_compat & EXT3_FEATURE_COMPAT_HAS_JOURNAL) &&
           super->s_journal_inum == 0;
}

/* When the volume was last mounted, or else made. */
static inline uint64_t superblock_mount_seconds(const struct ext2_super_block *super)
{
    return max_u64(join_halves(super->s_mtime, super->s_mtime_hi),
                   join_halves(super->s_mkfs_time, super->s_mkfs_time_hi));
}

static inline uint64_t superblock_pblk(const struct geometry *geometry)
{
    return geometry->super_at / geometry->block_bytes;
}

static inline struct ext2_super_block *superblock_in(const struct geometry *geometry,
                                                     uint8_t *block)
{
    return (struct ext2_super_block *)(block + geometry->super_at % geometry->block_bytes);
}
