#include "format/group.h"

#include "base/checksum.h"

static bool is_wide(const struct geometry *geometry)
{
    return geometry->descriptor_bytes >= EXT2_MIN_DESC_SIZE_64BIT;
}

static uint16_t crc16(uint16_t sum, const void *bytes, size_t count)
{
    const uint16_t polynomial = 0xa001;
    for (size_t i = 0; i < count; i++) {
        sum ^= ((const uint8_t *)bytes)[i];
        for (unsigned bit = 0; bit < 8; bit++)
            sum = sum >> 1 ^ (sum & 1 ? polynomial : 0);
    }
    return sum;
}

/* The checksum of uninit_bg, which skips its own field where the newer one takes it as zero. */
static uint16_t old_descriptor_checksum(const struct geometry *geometry, uint32_t group,
                                        const uint8_t *raw)
{
    uint16_t sum = crc16(UINT16_MAX, geometry->uuid, sizeof(geometry->uuid));
    sum = crc16(sum, &group, sizeof(group));
    sum = crc16(sum, raw, offsetof(struct ext4_group_desc, bg_checksum));
    return crc16(sum, raw + EXT2_MIN_DESC_SIZE, geometry->descriptor_bytes - EXT2_MIN_DESC_SIZE);
}

static uint16_t descriptor_checksum(const struct geometry *geometry, uint32_t group,
                                    const void *raw)
{
    if (!geometry->has_checksums)
        return old_descriptor_checksum(geometry, group, raw);
    uint32_t seed = crc32c(geometry->checksum_seed, &group, sizeof(group));
    return crc32c_without_field(seed, raw, geometry->descriptor_bytes,
                                offsetof(struct ext4_group_desc, bg_checksum), sizeof(uint16_t));
}

uint32_t group_inodes_ever_used(const struct geometry *geometry, const struct group_record *record)
{
    uint32_t unused = min_u64(record->unused_inodes, geometry->inodes_per_group);
    return record->flags & EXT2_BG_INODE_UNINIT ? 0 : geometry->inodes_per_group - unused;
}

bool group_lies_in_volume(const struct geometry *geometry, const struct group_record *record)
{
    uint64_t end = geometry->block_count;
    return record->block_bitmap < end && record->inode_bitmap < end && record->inode_table < end &&
           record->inode_table + geometry->inode_table_blocks <= end;
}

bool group_block_count_is_possible(const struct geometry *geometry, uint32_t group,
                                   const struct group_record *record)
{
    return record->free_clusters <= group_cluster_count(geometry, group);
}

bool group_inode_counts_are_possible(const struct geometry *geometry,
                                     const struct group_record *record)
{
    return record->free_inodes <= geometry->inodes_per_group &&
           record->unused_inodes <= geometry->inodes_per_group;
}

const char *group_record_decode(const struct geometry *geometry, uint32_t group, const void *raw,
                                struct group_record *record)
{
    struct ext4_group_desc disk = {0};
    memcpy(&disk, raw, min_u64(sizeof(disk), geometry->descriptor_bytes));
    *record = (struct group_record){
        .block_bitmap = join_halves(disk.bg_block_bitmap, disk.bg_block_bitmap_hi),
        .inode_bitmap = join_halves(disk.bg_inode_bitmap, disk.bg_inode_bitmap_hi),
        .inode_table = join_halves(disk.bg_inode_table, disk.bg_inode_table_hi),
        .free_clusters = disk.bg_free_blocks_count | (uint32_t)disk.bg_free_blocks_count_hi << 16,
        .free_inodes = disk.bg_free_inodes_count | (uint32_t)disk.bg_free_inodes_count_hi << 16,
        .directories = disk.bg_used_dirs_count | (uint32_t)disk.bg_used_dirs_count_hi << 16,
    };
    /* "Uninitialised" may be believed only under a checksum. */
    if (geometry->has_group_checksums) {
        if (disk.bg_checksum != descriptor_checksum(geometry, group, raw))
            return BAD_CHECKSUM;
        record->flags = disk.bg_flags;
        record->unused_inodes = disk.bg_itable_unused | (uint32_t)disk.bg_itable_unused_hi << 16;
    }
    if (geometry->has_checksums) {
        record->block_bitmap_checksum =
            disk.bg_block_bitmap_csum_lo | (uint32_t)disk.bg_block_bitmap_csum_hi << 16;
        record->inode_bitmap_checksum =
            disk.bg_inode_bitmap_csum_lo | (uint32_t)disk.bg_inode_bitmap_csum_hi << 16;
    }
    if (group == 0 && (record->flags & (EXT2_BG_INODE_UNINIT | EXT2_BG_BLOCK_UNINIT)))
        return "the first group is marked uninitialised";
    return NULL;
}

void group_record_encode(const struct geometry *geometry, uint32_t group,
                         const struct group_record *record, void *raw)
{
    struct ext4_group_desc *disk = raw;
    disk->bg_free_blocks_count = record->free_clusters;
    disk->bg_free_inodes_count = record->free_inodes;
    disk->bg_used_dirs_count = record->directories;
    if (is_wide(geometry)) {
        disk->bg_free_blocks_count_hi = record->free_clusters >> 16;
        disk->bg_free_inodes_count_hi = record->free_inodes >> 16;
        disk->bg_used_dirs_count_hi = record->directories >> 16;
    }
    if (!geometry->has_group_checksums)
        return;
    disk->bg_flags = record->flags;
    disk->bg_itable_unused = record->unused_inodes;
    disk->bg_block_bitmap_csum_lo = record->block_bitmap_checksum;
    disk->bg_inode_bitmap_csum_lo = record->inode_bitmap_checksum;
    if (is_wide(geometry)) {
        disk->bg_itable_unused_hi = record->unused_inodes >> 16;
        disk->bg_block_bitmap_csum_hi = record->block_bitmap_checksum >> 16;
        disk->bg_inode_bitmap_csum_hi = record->inode_bitmap_checksum >> 16;
    }
    disk->bg_checksum = descriptor_checksum(geometry, group, raw);
}

uint32_t group_bitmap_checksum(const struct geometry *geometry, const uint8_t *bitmap,
                               uint32_t bits)
{
    if (!geometry->has_checksums)
        return 0;
    uint32_t sum = crc32c(geometry->checksum_seed, bitmap, bits / 8);
    return is_wide(geometry) ? sum : (uint16_t)sum;
}

uint32_t group_block_count(const struct geometry *geometry, uint32_t group)
{
    return min_u64(geometry->blocks_per_group,
                   geometry->block_count - group_first_block(geometry, group));
}

static bool is_power_of(uint32_t value, uint32_t base)
{
    while (value % base == 0)
        value /= base;
    return value == 1;
}

/* The blocks at the group's start up to the end of its superblock, if it has one. */
static uint32_t super_blocks(const struct geometry *geometry, uint32_t group)
{
    if (group == 0)
        return first_superblock_pblk(geometry) + 1 - geometry->first_data_block;
    if (geometry->has_sparse_super2)
        return group == geometry->backup_groups[0] || group == geometry->backup_groups[1];
    return !geometry->has_sparse_super || is_power_of(group, 3) || is_power_of(group, 5) ||
           is_power_of(group, 7);
}

static uint32_t descriptors_per_block(const struct geometry *geometry)
{
    return geometry->block_bytes / geometry->descriptor_bytes;
}

/* Under meta_bg a block of descriptors is in the first, second and last of the groups it covers. */
uint32_t group_backup_blocks(const struct geometry *geometry, uint32_t group)
{
    uint32_t per_block = descriptors_per_block(geometry);
    uint32_t blocks = super_blocks(geometry, group);
    if (group / per_block >= geometry->table_descriptor_blocks)
        return blocks + (group % per_block <= 1 || group % per_block == per_block - 1);
    return blocks
               ? blocks + geometry->table_descriptor_blocks + geometry->reserved_descriptor_blocks
               : 0;
}

uint64_t descriptor_block_pblk(const struct geometry *geometry, uint32_t index)
{
    if (index < geometry->table_descriptor_blocks)
        return superblock_pblk(geometry) + 1 + index;
    uint32_t group = index * descriptors_per_block(geometry);
    /* What took the first superblock may have taken the block beside it, which group 1 has too. */
    if (group == 0 && superblock_is_backup(geometry))
        group = 1;
    return group_first_block(geometry, group) + super_blocks(geometry, group);
}
