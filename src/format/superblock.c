#include "format/superblock.h"

#include "base/checksum.h"
#include "format/quota.h"

#include <limits.h>

const char BAD_CHECKSUM[] = "bad checksum";

enum {
    MAX_DESCRIPTOR_BYTES = 1024,
    FIRST_SECTOR_BYTES = 512,
    MAX_CLUSTER_SHIFT = 18,
};

_Static_assert(offsetof(struct ext2_super_block, s_last_error_func) + 32 == FIRST_SECTOR_BYTES,
               "the first sector ends in a string with room to spare");

static bool has_checksums(const struct ext2_super_block *super)
{
    return super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_METADATA_CSUM;
}

static uint32_t checksum(const struct ext2_super_block *super)
{
    return crc32c(~0U, super, offsetof(struct ext2_super_block, s_checksum));
}

bool superblock_has_magic(const struct ext2_super_block *super)
{
    return super->s_magic == EXT2_SUPER_MAGIC;
}

bool superblock_checksum_ok(const struct ext2_super_block *super)
{
    return !has_checksums(super) || super->s_checksum == checksum(super);
}

static uint32_t first_sector_sum(const struct ext2_super_block *super)
{
    return crc32c(~0U, super, FIRST_SECTOR_BYTES);
}

void superblock_seal(const struct geometry *geometry, struct ext2_super_block *super)
{
    if (!has_checksums(super))
        return;
    uint8_t *spare = (uint8_t *)super + FIRST_SECTOR_BYTES - sizeof(uint32_t);
    if (first_sector_sum(super) != geometry->super_first_sector_sum) {
        spare[-1] = '\0';
        uint32_t word = crc32c_word_for(crc32c(~0U, super, spare - (uint8_t *)super),
                                        geometry->super_first_sector_sum);
        memcpy(spare, &word, sizeof(word));
    }
    super->s_checksum = checksum(super);
}

void superblock_allow_features(struct ext2_super_block *super)
{
    if (super->s_rev_level != EXT2_GOOD_OLD_REV)
        return;
    super->s_rev_level = EXT2_DYNAMIC_REV;
    super->s_first_ino = EXT2_GOOD_OLD_FIRST_INO;
    super->s_inode_size = EXT2_GOOD_OLD_INODE_SIZE;
}

static uint32_t foreign_inode_flags(const struct ext2_super_block *super)
{
    uint32_t lacking = ~super->s_feature_incompat;
    return (lacking & EXT4_FEATURE_INCOMPAT_INLINE_DATA ? EXT4_INLINE_DATA_FL : 0) |
           (lacking & EXT4_FEATURE_INCOMPAT_ENCRYPT ? EXT4_ENCRYPT_FL : 0) |
           (lacking & EXT4_FEATURE_INCOMPAT_CASEFOLD ? EXT4_CASEFOLD_FL : 0) |
           (lacking & EXT4_FEATURE_INCOMPAT_EA_INODE ? EXT4_EA_INODE_FL : 0) |
           (~super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_VERITY ? EXT4_VERITY_FL : 0);
}

static void parse_features(const struct ext2_super_block *super, struct geometry *geometry)
{
    geometry->has_checksums = has_checksums(super);
    geometry->has_group_checksums =
        geometry->has_checksums || (super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_GDT_CSUM);
    geometry->has_journal = super->s_feature_compat & EXT3_FEATURE_COMPAT_HAS_JOURNAL;
    geometry->has_extents = super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_EXTENTS;
    geometry->has_file_types = super->s_feature_incompat & EXT2_FEATURE_INCOMPAT_FILETYPE;
    geometry->has_sparse_super2 = super->s_feature_compat & EXT4_FEATURE_COMPAT_SPARSE_SUPER2;
    geometry->has_large_dir = super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_LARGEDIR;
    geometry->has_xattr_inodes = super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_EA_INODE;
    geometry->has_quota = super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_QUOTA;
    geometry->has_projects = super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_PROJECT;
    geometry->has_casefold = super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_CASEFOLD;
    geometry->folds_only_utf8 = super->s_encoding_flags & EXT4_ENC_STRICT_MODE_FL;
    geometry->foreign_inode_flags = foreign_inode_flags(super);
    geometry->has_64bit = super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_64BIT;
    geometry->has_sparse_super = super->s_feature_ro_compat & EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER;
    geometry->has_dir_index = super->s_feature_compat & EXT2_FEATURE_COMPAT_DIR_INDEX;
    geometry->has_dir_nlink = super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_DIR_NLINK;
    geometry->has_huge_file = super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_HUGE_FILE;

    geometry->checksum_seed = super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_CSUM_SEED
                                  ? super->s_checksum_seed
                                  : crc32c(~0U, super->s_uuid, sizeof(super->s_uuid));
    memcpy(geometry->uuid, super->s_uuid, sizeof(geometry->uuid));
    memcpy(geometry->hash_seed, super->s_hash_seed, sizeof(geometry->hash_seed));
    geometry->default_hash = super->s_def_hash_version;
    /* With neither flag, whoever made the indexes went by the machine's `char`. */
    geometry->hash_is_unsigned = (super->s_flags & EXT2_FLAGS_UNSIGNED_HASH) ||
                                 (!(super->s_flags & EXT2_FLAGS_SIGNED_HASH) && CHAR_MIN == 0);
}

static const char *parse_groups(const struct ext2_super_block *super, struct geometry *geometry)
{
    bool wide = geometry->has_64bit;
    geometry->block_count = join_halves(super->s_blocks_count, wide ? super->s_blocks_count_hi : 0);
    geometry->root_only_blocks =
        min_u64(join_halves(super->s_r_blocks_count, wide ? super->s_r_blocks_count_hi : 0),
                geometry->block_count);
    geometry->first_data_block = super->s_first_data_block;
    geometry->blocks_per_group = super->s_blocks_per_group;
    geometry->descriptor_bytes = wide ? super->s_desc_size : EXT2_MIN_DESC_SIZE;
    geometry->reserved_descriptor_blocks = super->s_reserved_gdt_blocks;

    memcpy(geometry->backup_groups, super->s_backup_bgs, sizeof(geometry->backup_groups));
    if (super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_BIGALLOC)
        geometry->cluster_shift = super->s_log_cluster_size - super->s_log_block_size;

    if (geometry->cluster_shift > MAX_CLUSTER_SHIFT)
        return "bad cluster size";
    if (geometry->first_data_block !=
        (geometry->cluster_shift ? 0 : first_superblock_pblk(geometry)))
        return "bad first data block";
    if (geometry->block_count <= geometry->first_data_block || geometry->block_count >> 48)
        return "bad block count";
    if (geometry->blocks_per_group < 8 || geometry->blocks_per_group % 8 != 0 ||
        geometry->blocks_per_group > (uint64_t)geometry->block_bytes * 8 << geometry->cluster_shift)
        return "bad number of blocks per group";
    if (geometry->blocks_per_group % (8U << geometry->cluster_shift) != 0)
        return "bad number of clusters per group";
    if (!is_power_of_two(geometry->descriptor_bytes) ||
        geometry->descriptor_bytes > MAX_DESCRIPTOR_BYTES ||
        (wide && geometry->descriptor_bytes < EXT2_MIN_DESC_SIZE_64BIT))
        return "bad descriptor size";

    uint64_t groups = div_round_up(geometry->block_count - geometry->first_data_block,
                                   geometry->blocks_per_group);
    uint64_t all_blocks = div_round_up(groups * geometry->descriptor_bytes, geometry->block_bytes);
    bool is_spread = super->s_feature_incompat & EXT2_FEATURE_INCOMPAT_META_BG;
    uint64_t table_blocks = is_spread ? super->s_first_meta_bg : all_blocks;
    if (groups > UINT32_MAX || table_blocks > all_blocks ||
        1 + table_blocks + geometry->reserved_descriptor_blocks > geometry->blocks_per_group)
        return "the descriptors do not fit in a group";
    geometry->group_count = groups;
    geometry->descriptor_blocks = all_blocks;
    geometry->table_descriptor_blocks = table_blocks;

    bool is_flexible = (super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_FLEX_BG) &&
                       super->s_log_groups_per_flex < 31;
    geometry->groups_per_flex = is_flexible ? 1U << super->s_log_groups_per_flex : 1;
    return NULL;
}

static void parse_extra_sizes(const struct ext2_super_block *super, struct geometry *geometry)
{
    uint32_t room = geometry->inode_bytes - EXT2_GOOD_OLD_INODE_SIZE;
    uint32_t known = sizeof(struct ext2_inode_large) - EXT2_GOOD_OLD_INODE_SIZE;
    uint32_t least = super->s_min_extra_isize;
    uint32_t wanted = super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_EXTRA_ISIZE
                          ? max_u64(super->s_want_extra_isize, least)
                          : 0;
    bool is_sane = wanted >= known && wanted <= room && wanted % 4 == 0;
    geometry->wanted_extra_bytes = is_sane ? wanted : min_u64(known, room);
    geometry->least_extra_bytes =
        least < geometry->wanted_extra_bytes && least % 4 == 0 ? least : 0;
}

static const char *parse_inodes(const struct ext2_super_block *super, struct geometry *geometry)
{
    bool is_original = super->s_rev_level == EXT2_GOOD_OLD_REV;
    geometry->inode_count = super->s_inodes_count;
    geometry->inodes_per_group = super->s_inodes_per_group;
    geometry->inode_bytes = is_original ? EXT2_GOOD_OLD_INODE_SIZE : super->s_inode_size;
    geometry->first_user_ino = is_original ? EXT2_GOOD_OLD_FIRST_INO : super->s_first_ino;

    if (!is_power_of_two(geometry->inode_bytes) || geometry->inode_bytes > geometry->block_bytes ||
        geometry->inode_bytes < EXT2_GOOD_OLD_INODE_SIZE)
        return "bad inode size";
    if (geometry->inodes_per_group < 8 || geometry->inodes_per_group % 8 != 0 ||
        geometry->inodes_per_group > geometry->block_bytes * 8)
        return "bad number of inodes per group";
    if ((uint64_t)geometry->inodes_per_group * geometry->group_count != geometry->inode_count)
        return "bad inode count";
    if (geometry->first_user_ino < EXT2_GOOD_OLD_FIRST_INO ||
        geometry->first_user_ino > geometry->inode_count)
        return "bad first inode";
    geometry->inode_table_blocks = div_round_up(
        (uint64_t)geometry->inodes_per_group * geometry->inode_bytes, geometry->block_bytes);
    parse_extra_sizes(super, geometry);
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        geometry->own_inodes[kind] = quota_file_ino(super, kind);
    if (super->s_feature_compat & EXT4_FEATURE_COMPAT_ORPHAN_FILE)
        geometry->own_inodes[QUOTA_KINDS] = super->s_orphan_file_inum;
    return NULL;
}

static uint64_t max_file_bytes(const struct geometry *geometry)
{
    /* Without huge_file, i_blocks must hold the file and its tree in 32 bits of sectors. */
    if (!geometry->has_huge_file)
        return 2000 * GIB;
    return (uint64_t)UINT32_MAX << geometry->block_shift;
}

const char *superblock_parse(const struct ext2_super_block *super, struct geometry *geometry)
{
    *geometry = (struct geometry){.super_at = SUPERBLOCK_AT};
    if (!superblock_has_magic(super))
        return "bad magic number";
    if (super->s_log_block_size > EXT2_MAX_BLOCK_LOG_SIZE - EXT2_MIN_BLOCK_LOG_SIZE)
        return "bad block size";
    geometry->block_shift = EXT2_MIN_BLOCK_LOG_SIZE + super->s_log_block_size;
    geometry->block_bytes = 1U << geometry->block_shift;

    parse_features(super, geometry);
    geometry->super_first_sector_sum = first_sector_sum(super);
    if (geometry->has_checksums && super->s_checksum_type != EXT2_CRC32C_CHKSUM)
        return "unknown checksum type";
    if (geometry->has_dir_index && geometry->default_hash > EXT2_HASH_TEA)
        return "unknown directory hash";
    geometry->max_file_bytes = max_file_bytes(geometry);
    const char *problem = parse_groups(super, geometry);
    return problem ? problem : parse_inodes(super, geometry);
}

bool inode_is_reserved(const struct geometry *geometry, uint32_t ino)
{
    bool is_reserved = ino < geometry->first_user_ino;
    for (size_t i = 0; i < ARRAY_LEN(geometry->own_inodes); i++)
        is_reserved |= ino == geometry->own_inodes[i];
    return is_reserved && ino != EXT2_ROOT_INO;
}

const char *superblock_set_backup(struct geometry *geometry, uint64_t at)
{
    uint64_t pblk = at >> geometry->block_shift;
    if (at % geometry->block_bytes != 0 || pblk <= geometry->first_data_block ||
        (pblk - geometry->first_data_block) % geometry->blocks_per_group != 0 ||
        pblk + 1 + geometry->table_descriptor_blocks >= geometry->block_count)
        return "it is not where that volume has a backup";
    geometry->super_at = at;
    return NULL;
}
