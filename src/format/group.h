/* Block groups: where they lie, their descriptors, and their bitmaps' checksums. */
#pragma once

#include "format/superblock.h"

/* A descriptor with its halves joined. */
struct group_record {
    uint64_t block_bitmap;
    uint64_t inode_bitmap;
    uint64_t inode_table;
    uint32_t free_clusters;
    uint32_t free_inodes;
    uint32_t directories;
    uint32_t unused_inodes; /* at the end of the table, never yet written */
    uint32_t block_bitmap_checksum;
    uint32_t inode_bitmap_checksum;
    uint16_t flags;
};

/*
 * Gives the places and free counts even if it finds a problem. The next three functions check
 * those.
 */
const char *group_record_decode(const struct geometry *geometry, uint32_t group, const void *raw,
                                struct group_record *record);
uint32_t group_inodes_ever_used(const struct geometry *geometry, const struct group_record *record);
bool group_lies_in_volume(const struct geometry *geometry, const struct group_record *record);
bool group_block_count_is_possible(const struct geometry *geometry, uint32_t group,
                                   const struct group_record *record);
bool group_inode_counts_are_possible(const struct geometry *geometry,
                                     const struct group_record *record);
/* Stores the fields that can change, and seals. */
void group_record_encode(const struct geometry *geometry, uint32_t group,
                         const struct group_record *record, void *raw);

/* As wide as the descriptor keeps it; 0 on a volume without checksums. */
uint32_t group_bitmap_checksum(const struct geometry *geometry, const uint8_t *bitmap,
                               uint32_t bits);

uint32_t group_block_count(const struct geometry *geometry, uint32_t group);
/* The copy of superblock and descriptors at the group's start; 0 if it has none. */
uint32_t group_backup_blocks(const struct geometry *geometry, uint32_t group);

uint64_t descriptor_block_pblk(const struct geometry *geometry, uint32_t index);

static inline uint64_t group_first_block(const struct geometry *geometry, uint32_t group)
{
    return geometry->first_data_block + (uint64_t)group * geometry->blocks_per_group;
}

static inline uint32_t group_of_block(const struct geometry *geometry, uint64_t pblk)
{
    return (pblk - geometry->first_data_block) / geometry->blocks_per_group;
}

static inline uint32_t blocks_to_group_end(const struct geometry *geometry, uint64_t pblk)
{
    return group_first_block(geometry, group_of_block(geometry, pblk) + 1) - pblk;
}

/* A bit of a block bitmap stands for a *cluster*, which is one block except under bigalloc. */
static inline uint32_t blocks_per_cluster(const struct geometry *geometry)
{
    return 1U << geometry->cluster_shift;
}

static inline uint64_t clusters_for(const struct geometry *geometry, uint64_t blocks)
{
    return (blocks + blocks_per_cluster(geometry) - 1) >> geometry->cluster_shift;
}

/* For a block of the volume or of a file, whose clusters line up. */
static inline uint32_t offset_in_cluster(const struct geometry *geometry, uint64_t block)
{
    return block & (blocks_per_cluster(geometry) - 1);
}

static inline uint32_t group_cluster_count(const struct geometry *geometry, uint32_t group)
{
    return clusters_for(geometry, group_block_count(geometry, group));
}

static inline uint32_t group_of_inode(const struct geometry *geometry, uint32_t ino)
{
    return (ino - 1) / geometry->inodes_per_group;
}
