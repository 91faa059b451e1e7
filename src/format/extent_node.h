/* One node of an extent tree: the root in the inode, or a block. */
#pragma once

#include "format/ext4.h"

enum {
    EXTENT_MAX_DEPTH = 5,
    EXTENT_ENTRY_BYTES = 12, /* the header, an extent and an index entry alike */
    EXTENT_MAX_WRITTEN = 32768,
    EXTENT_MAX_UNWRITTEN = 32767,
};

/* One past the last block that a file can have. */
#define LBLK_END UINT32_MAX

enum extent_state {
    EXTENT_HOLE,
    EXTENT_UNWRITTEN, /* allocated, but reads as zeros */
    EXTENT_WRITTEN,
};

struct extent {
    uint32_t lblk;
    uint32_t length;
    uint64_t pblk;
    enum extent_state state;
};

static inline uint32_t extent_end(const struct extent *extent)
{
    return extent->lblk + extent->length;
}

/* The most blocks that one entry of a tree can hold. A run in memory may be longer. */
static inline uint32_t extent_max_length(enum extent_state state)
{
    return state == EXTENT_WRITTEN ? EXTENT_MAX_WRITTEN : EXTENT_MAX_UNWRITTEN;
}

/* Drops its first `count` blocks. */
static inline void extent_skip(struct extent *extent, uint32_t count)
{
    extent->lblk += count;
    extent->pblk += extent->state == EXTENT_HOLE ? 0 : count;
    extent->length -= count;
}

typedef struct ext3_extent_header extent_node;

void extent_node_init(extent_node *node, size_t node_bytes, unsigned depth);
/* Checks structure and order. Whether the blocks it names may be used is the caller's to check. */
const char *extent_node_verify(const extent_node *node, size_t node_bytes);
const char *extent_block_verify(const struct block_format *format, const extent_node *node);
void extent_block_seal(const struct block_format *format, extent_node *node);

/* The first block of entry `index`, at any depth. */
uint32_t extent_node_key(const extent_node *node, unsigned index);
void extent_node_set_key(extent_node *node, unsigned index, uint32_t lblk);
/* The last entry whose key is at most `lblk`, or -1. */
int extent_node_search(const extent_node *node, uint32_t lblk);

struct extent extent_leaf_get(const extent_node *leaf, unsigned index);
void extent_leaf_set(extent_node *leaf, unsigned index, const struct extent *extent);
uint64_t extent_index_child(const extent_node *node, unsigned index);
void extent_index_set(extent_node *node, unsigned index, uint32_t lblk, uint64_t child_pblk);

/* Replaces `removed` entries at `index` with `added` ones, for the caller to fill. */
void extent_node_splice(extent_node *node, unsigned index, unsigned removed, unsigned added);
/* Moves the entries from `index` on into the empty node `to`. */
void extent_node_move_tail(extent_node *from, unsigned index, extent_node *to);
/* Moves the first `count` entries to the end of `to`. */
void extent_node_move_head(extent_node *from, unsigned count, extent_node *to);
