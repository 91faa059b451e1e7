/* The index blocks of a hashed directory, and the hash of a name. */
#pragma once

#include "format/dir_leaf.h"
#include "format/superblock.h"

enum {
    HTREE_MAX_LEVELS = 3, /* one fewer without large_dir */
    /* Set in an index key when the leaf before it ends with names of the same hash. */
    HASH_CONTINUES = 1,
};

struct name_hash {
    uint32_t major; /* even */
    uint32_t minor;
};

struct name_hash hash_name(const struct geometry *geometry, uint8_t version, bool folds_case,
                           struct name name);
bool name_is_unicode(struct name name);
bool name_equals_but_for_case(struct name a, struct name b);

/* The table in an index block. Entry 0 has no hash: its place holds the limit and the count. */
typedef struct ext2_dx_entry htree_table;

htree_table *htree_table_of(uint8_t *block, bool is_root);
struct ext2_dx_root_info *htree_root_info(uint8_t *block);
dir_entry *htree_root_parent(uint8_t *block);

static inline struct ext2_dx_countlimit *htree_size(htree_table *table)
{
    return (struct ext2_dx_countlimit *)table;
}

static inline uint32_t htree_child(const htree_table *table, unsigned index)
{
    return table[index].block & EXT4_DX_BLOCK_MASK;
}

/* A root with one leaf, at block 1. */
void htree_root_init(const struct block_format *format, uint8_t *block, uint32_t ino,
                     uint32_t parent_ino, uint8_t dir_type, uint8_t hash_version);
/* A node with `count` entries copied from `entries`. */
void htree_node_init(const struct block_format *format, uint8_t *block, const htree_table *entries,
                     unsigned count);
const char *htree_verify(const struct block_format *format, uint8_t *block, bool is_root);
void htree_seal(const struct block_format *format, uint8_t *block, bool is_root);

/* The last entry whose hash is at most `hash`. */
unsigned htree_search(htree_table *table, uint32_t hash);
void htree_insert(htree_table *table, unsigned index, uint32_t hash, uint32_t lblk);
