/* Finding the structures of a sound volume, and adding the states that e2fsprogs cannot make. */
#include "base.h"

#include "format/dir_leaf.h"
#include "format/extent_node.h"
#include "format/group.h"
#include "format/htree_node.h"
#include "format/inode_record.h"
#include "format/quota.h"
#include "format/xattr_area.h"

#include <ext2fs/ext2_ext_attr.h>
#include <stdarg.h>
#include <stdio.h>

/* Of a long row of like things only the first are regions, or they would draw most patches. */
enum {
    LISTED_ENTRIES = 6,
    LISTED_LEAVES = 3,
    LISTED_NAME_BYTES = 12,
    MAX_INODES = 128,
};

struct survey {
    struct base *base;
    struct block_format format;
    /* The inodes found so far. Each is visited in turn, and a directory adds to them. */
    struct found {
        uint32_t ino;
        char path[32];
    } found[MAX_INODES];
    size_t count;
};

struct region *base_add_region(struct base *base, unsigned structures, const void *start,
                               size_t bytes, const char *format, ...)
{
    base->regions = grow_array(base->regions, &base->region_capacity, base->region_count + 1,
                               sizeof(*base->regions));
    struct region *region = &base->regions[base->region_count++];
    *region = (struct region){
        .structures = structures, .at = (const uint8_t *)start - base->image.bytes, .bytes = bytes};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(region->name, sizeof(region->name), format, arguments);
    va_end(arguments);
    return region;
}

const struct region *base_find_region(const struct base *base, const char *name)
{
    for (size_t i = 0; i < base->region_count; i++)
        if (strcmp(base->regions[i].name, name) == 0)
            return &base->regions[i];
    return NULL;
}

static void *block_at(const struct base *base, uint64_t pblk)
{
    return base->image.bytes + pblk * base->geometry.block_bytes;
}

static struct ext2_super_block *super_of(const struct base *base)
{
    return (void *)(base->image.bytes + SUPERBLOCK_AT);
}

static struct ext4_group_desc *descriptor_of(const struct base *base, size_t group)
{
    uint8_t *table = block_at(base, superblock_pblk(&base->geometry) + 1);
    return (void *)(table + group * base->geometry.descriptor_bytes);
}

static struct ext2_inode_large *slot_of(const struct base *base, uint32_t ino)
{
    const struct geometry *geometry = &base->geometry;
    uint8_t *table =
        block_at(base, descriptor_of(base, group_of_inode(geometry, ino))->bg_inode_table);
    return (void *)(table + (ino - 1) % geometry->inodes_per_group * geometry->inode_bytes);
}

uint8_t *base_file_block(const struct base *base, uint32_t ino, uint32_t lblk)
{
    const extent_node *node = (void *)slot_of(base, ino)->i_block;
    while (node->eh_depth > 0)
        node = block_at(base, extent_index_child(node, extent_node_search(node, lblk)));
    struct extent extent = extent_leaf_get(node, extent_node_search(node, lblk));
    return block_at(base, extent.pblk + lblk - extent.lblk);
}

static void survey_groups(struct base *base)
{
    const struct geometry *geometry = &base->geometry;
    for (uint32_t group = 0; group < geometry->group_count; group++) {
        struct ext4_group_desc *raw = descriptor_of(base, group);
        raw->bg_checksum = raw->bg_block_bitmap_csum_lo = raw->bg_inode_bitmap_csum_lo = 0;
        if (geometry->has_64bit)
            raw->bg_block_bitmap_csum_hi = raw->bg_inode_bitmap_csum_hi = 0;
        base_add_region(base, DESCRIPTORS, raw, geometry->descriptor_bytes, "group:%u", group);
        if (!(raw->bg_flags & EXT2_BG_BLOCK_UNINIT))
            base_add_region(base, DESCRIPTORS, block_at(base, raw->bg_block_bitmap),
                            group_cluster_count(geometry, group) / 8, "block-bitmap:%u", group)
                ->free_count_at = (uint8_t *)&raw->bg_free_blocks_count - base->image.bytes;
        if (!(raw->bg_flags & EXT2_BG_INODE_UNINIT))
            base_add_region(base, DESCRIPTORS, block_at(base, raw->bg_inode_bitmap),
                            geometry->inodes_per_group / 8, "inode-bitmap:%u", group)
                ->free_count_at = (uint8_t *)&raw->bg_free_inodes_count - base->image.bytes;
    }
}

static void note_inode(struct survey *survey, uint32_t ino, const char *path)
{
    for (size_t i = 0; i < survey->count; i++)
        if (survey->found[i].ino == ino)
            return;
    ASSERT(survey->count < MAX_INODES);
    struct found *found = &survey->found[survey->count++];
    found->ino = ino;
    snprintf(found->path, sizeof(found->path), "%.31s", path);
}

/* Nodes are numbered from the root, 0, level by level. */
static void survey_extents(struct survey *survey, const struct found *file, unsigned structures)
{
    struct base *base = survey->base;
    extent_node *nodes[16] = {(void *)slot_of(base, file->ino)->i_block};
    for (size_t next = 0, count = 1; next < count; next++) {
        extent_node *node = nodes[next];
        if (next > 0)
            extent_block_seal(&survey->format, node);
        size_t listed = min_u64(node->eh_entries + 1, next > 0 ? LISTED_ENTRIES : node->eh_max);
        base_add_region(base, structures, node, (1 + listed) * EXTENT_ENTRY_BYTES, "extents:%s:%zu",
                        file->path, next);
        if (node->eh_entries > listed)
            base_add_region(base, structures, node + node->eh_entries, EXTENT_ENTRY_BYTES,
                            "last-extent:%s:%zu", file->path, next);
        for (unsigned i = 0; node->eh_depth > 0 && i < node->eh_entries; i++) {
            ASSERT(count < ARRAY_LEN(nodes));
            nodes[count++] = block_at(base, extent_index_child(node, i));
        }
    }
}

static void survey_leaf(struct survey *survey, const struct found *dir, uint8_t *block)
{
    for (dir_entry *entry = NULL; (entry = dir_leaf_next(&survey->format, block, entry));) {
        char path[64];
        snprintf(path, sizeof(path), "%s/%.*s", dir->ino == EXT2_ROOT_INO ? "" : dir->path,
                 (int)min_u64(entry->name_len, LISTED_NAME_BYTES), entry->name);
        note_inode(survey, entry->inode, path);
        if (entry->name_len < LISTED_NAME_BYTES || (uint8_t *)entry < block + KIB)
            base_add_region(survey->base, DIRECTORIES, entry, dir_entry_bytes(1), "entry:%s", path);
    }
}

static void survey_directory(struct survey *survey, const struct found *dir)
{
    struct base *base = survey->base;
    const struct ext2_inode_large *slot = slot_of(base, dir->ino);
    bool is_indexed = slot->i_flags & EXT2_INDEX_FL;
    for (uint32_t lblk = 0; lblk < slot->i_size / survey->format.block_bytes; lblk++) {
        uint8_t *block = base_file_block(base, dir->ino, lblk);
        bool is_root = lblk == 0;
        if (is_indexed &&
            (is_root || ((dir_entry *)block)->rec_len == survey->format.block_bytes) &&
            (is_root || ((dir_entry *)block)->inode == 0)) {
            htree_seal(&survey->format, block, is_root);
            htree_table *table = htree_table_of(block, is_root);
            base_add_region(base, DIRECTORIES, block, (uint8_t *)&table[LISTED_ENTRIES] - block,
                            "index:%s:%u", dir->path, lblk);
            continue;
        }
        dir_leaf_seal(&survey->format, block);
        if (lblk < LISTED_LEAVES + (uint32_t)is_indexed)
            survey_leaf(survey, dir, block);
    }
}

static void survey_xattrs(struct base *base, const struct found *file)
{
    struct ext2_inode_large *slot = slot_of(base, file->ino);
    size_t bytes;
    uint8_t *spare = inode_slot_spare(&base->geometry, (uint8_t *)slot, &bytes);
    if (*(uint32_t *)spare != EXT2_EXT_ATTR_MAGIC && !slot->i_file_acl)
        return;
    base_add_region(base, XATTRS, &slot->i_extra_isize, 4, "extra-size:%s", file->path);
    base_add_region(base, XATTRS, &slot->i_file_acl, 4, "xattr-pointer:%s", file->path);
    base_add_region(base, XATTRS, spare, bytes, "xattrs:%s", file->path);
    if (!slot->i_file_acl)
        return;
    uint8_t *block = block_at(base, slot->i_file_acl);
    xattr_block_seal(&base->geometry, slot->i_file_acl, block);
    base_add_region(base, XATTRS, block, 96, "xattr-block:%s", file->path);
    base_add_region(base, XATTRS, block + base->geometry.block_bytes - 32, 32, "xattr-value:%s",
                    file->path);
}

static void survey_inode(struct survey *survey, const struct found *file)
{
    struct base *base = survey->base;
    struct ext2_inode_large *slot = slot_of(base, file->ino);
    size_t first_region = base->region_count;
    unsigned also = file->ino == EXT2_JOURNAL_INO ? JOURNAL : 0;
    inode_slot_seal(&base->geometry, file->ino, (uint8_t *)slot);
    base_add_region(base, INODES | also, slot, offsetof(struct ext2_inode_large, i_block),
                    "inode:%s", file->path);
    base_add_region(base, INODES, &slot->i_generation, 32, "inode-end:%s", file->path);
    base_add_region(base, INODES | (S_ISDIR(slot->i_mode) ? DIRECTORIES : EXTENTS), &slot->i_size,
                    4, "size:%s", file->path);
    if (slot->i_flags & EXT4_EXTENTS_FL)
        survey_extents(survey, file, EXTENTS | also);
    else
        base_add_region(base, INODES, slot->i_block, 8, "body:%s", file->path);
    if (S_ISDIR(slot->i_mode))
        survey_directory(survey, file);
    survey_xattrs(base, file);
    for (size_t i = first_region; i < base->region_count; i++)
        base->regions[i].ino = file->ino;
}

uint32_t base_ino(const struct base *base, const char *region_name)
{
    const struct region *region = base_find_region(base, region_name);
    ASSERT(region);
    return region->ino;
}

static uint32_t unlink_in_root(struct survey *survey, const char *name)
{
    uint8_t *block = base_file_block(survey->base, EXT2_ROOT_INO, 0);
    dir_entry *entry = dir_leaf_find(&survey->format, block, name_of(name));
    ASSERT(entry);
    uint32_t ino = entry->inode;
    entry->inode = 0;
    slot_of(survey->base, ino)->i_links_count = 0;
    return ino;
}

/* One that is unlinked, one that is being truncated, and one in the orphan file if there is one. */
static void add_orphans(struct survey *survey)
{
    struct base *base = survey->base;
    struct ext2_super_block *super = super_of(base);
    super->s_last_orphan = unlink_in_root(survey, "doomed");
    slot_of(base, super->s_last_orphan)->i_dtime = base_ino(base, "inode:/a/file");
    slot_of(base, base_ino(base, "inode:/a/file"))->i_size = 100;

    uint32_t ino = super->s_orphan_file_inum;
    if (!ino)
        return;
    uint32_t block_bytes = base->geometry.block_bytes;
    for (uint32_t lblk = 0; lblk < slot_of(base, ino)->i_size / block_bytes; lblk++)
        memset(base_file_block(base, ino, lblk) + block_bytes - 4, 0, 4);
    super->s_feature_ro_compat |= EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT;
    uint8_t *block = base_file_block(base, ino, 0);
    *(uint32_t *)block = unlink_in_root(survey, "listed");
    base_add_region(base, INODES, block, 16, "orphan-block");
    base_add_region(base, INODES, block + block_bytes - 8, 8, "orphan-block-tail");
}

static void share_xattr_block(struct base *base)
{
    struct ext2_inode_large *sharer = slot_of(base, base_ino(base, "inode:/sharer"));
    sharer->i_file_acl = slot_of(base, base_ino(base, "inode:/xattrs"))->i_file_acl;
    sharer->i_blocks += (base->geometry.block_bytes << base->geometry.cluster_shift) / 512;
    ++*xattr_block_references(block_at(base, sharer->i_file_acl));
}

static void survey_superblock(struct base *base)
{
    struct ext2_super_block *super = super_of(base);
    super->s_checksum = 0;
    ASSERT(!superblock_parse(super, &base->geometry));
    base_add_region(base, SUPERBLOCK, super, SUPERBLOCK_BYTES, "super");
    /* Again, the parts that matter most. */
    base_add_region(base, SUPERBLOCK, super, 44, "super-sizes");
    base_add_region(base, SUPERBLOCK, &super->s_rev_level, 28, "super-features");
    base_add_region(base, SUPERBLOCK, &super->s_reserved_gdt_blocks, 2, "super-reserve");
    base_add_region(base, SUPERBLOCK, &super->s_journal_inum, 32, "super-journal");
    base_add_region(base, SUPERBLOCK, &super->s_blocks_count_hi, 40, "super-high");
    base_add_region(base, SUPERBLOCK | INODES, &super->s_last_orphan, 4, "super-orphan");
    base_add_region(base, SUPERBLOCK, &super->s_orphan_file_inum, 4, "super-orphan-file");
}

void base_survey(struct base *base)
{
    survey_superblock(base);
    survey_groups(base);
    struct survey survey = {
        .base = base,
        .format = {.block_bytes = base->geometry.block_bytes,
                   .has_checksums = base->geometry.has_checksums},
    };
    note_inode(&survey, EXT2_ROOT_INO, "/");
    note_inode(&survey, EXT2_JOURNAL_INO, "journal");
    if (super_of(base)->s_orphan_file_inum)
        note_inode(&survey, super_of(base)->s_orphan_file_inum, "orphan-file");
    for (uint32_t ino = 1; ino <= base->geometry.inode_count; ino++) {
        struct ext2_inode_large *slot = slot_of(base, ino);
        if (slot->i_flags & EXT4_EA_INODE_FL) {
            slot->i_atime = 0; /* its checksum */
            note_inode(&survey, ino, "value-inode");
        }
    }
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        if (quota_file_ino(super_of(base), kind))
            note_inode(&survey, quota_file_ino(super_of(base), kind), "quota-file");
    for (size_t i = 0; i < survey.count; i++)
        survey_inode(&survey, &survey.found[i]);
    add_orphans(&survey);
    share_xattr_block(base);
}
