/*
 * A quota file, in the vfsv1 format. It is made of 1 KiB *blocks*: a header, then a tree that takes
 * one byte of an id at each of four levels, and leaves that hold the entries in no order.
 */
#pragma once

#include "format/ext4.h"

enum quota_kind {
    QUOTA_OF_USERS,
    QUOTA_OF_GROUPS,
    QUOTA_OF_PROJECTS,
    QUOTA_KINDS,
};

enum {
    QUOTA_BLOCK_BYTES = 1024,
    QUOTA_VERSION = 1,
    QUOTA_ROOT_BLOCK = 1,
    QUOTA_TREE_LEVELS = 4,
    QUOTA_LEAF_ENTRIES = 14,
};

struct quota_header {
    uint32_t magic;
    uint32_t version;
    uint32_t space_grace_s;
    uint32_t inode_grace_s;
    uint32_t flags;
    uint32_t blocks;
    uint32_t first_free_block;
    uint32_t first_roomy_leaf;
};

/* All zeros while it is unused. A limit of 0 is none. */
struct quota_entry {
    uint32_t id;
    uint32_t padding;
    uint64_t inode_hard_limit;
    uint64_t inode_soft_limit;
    uint64_t inodes;
    uint64_t hard_limit_kib;
    uint64_t soft_limit_kib;
    uint64_t bytes;
    uint64_t space_grace_ends; /* 0 while the usage is within the soft limit */
    uint64_t inode_grace_ends;
};

/* Leaves with room make a list. Free blocks make another, by `next` alone. */
struct quota_leaf {
    uint32_t next;
    uint32_t previous;
    uint16_t entry_count;
    uint16_t padding[3];
    struct quota_entry entries[QUOTA_LEAF_ENTRIES];
};

_Static_assert(sizeof(struct quota_leaf) == QUOTA_BLOCK_BYTES, "as on disk");

static inline uint32_t quota_magic(enum quota_kind kind)
{
    static const uint32_t magics[QUOTA_KINDS] = {0xd9c01f11, 0xd9c01927, 0xd9c03f14};
    return magics[kind];
}

/* 0 if the volume keeps no usage of that kind. */
static inline uint32_t quota_file_ino(const struct ext2_super_block *super, enum quota_kind kind)
{
    const uint32_t numbers[QUOTA_KINDS] = {super->s_usr_quota_inum, super->s_grp_quota_inum,
                                           super->s_prj_quota_inum};
    return super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_QUOTA ? numbers[kind] : 0;
}
