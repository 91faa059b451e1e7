/*
 * A file's block map. It works on a root and a checksum seed, and knows no inode.
 *
 * Each call takes the map's lock itself and may suspend. A change is one bounded step that leaves
 * the tree consistent, so a caller loops and may renew its handle in between. Changes can alter
 * the root and the block count even when they fail: store the inode either way.
 */
#pragma once

#include "alloc/blocks.h"
#include "format/extent_node.h"

/* The data's allocation, the inode, and at each level a node and its new sibling's allocation. */
#define MAP_STEP_CREDITS                                                                           \
    (BLOCK_ALLOC_CREDITS + 1 + (EXTENT_MAX_DEPTH + 1) * (2 + BLOCK_ALLOC_CREDITS))

/* How many more extents may be preloaded, over all files. */
typedef _Atomic int64_t preload_budget;

enum map_kind {
    MAP_NONE, /* the root holds something else, and the file is one hole */
    MAP_EXTENTS,
    MAP_INDIRECT, /* ext2's tables, which have no unwritten blocks */
};

struct block_map {
    struct volume *volume;
    enum map_kind kind; /* changes only while the owner excludes all but map_preload() */
    extent_node *root;
    uint64_t *block_count;
    uint32_t ino;
    uint32_t seed;
    struct fiber_lock lock;
    struct preloaded *preloaded;
    bool has_changed; /* since the owner last cleared this */
};

enum fill_kind {
    FILL_WRITTEN,   /* the caller is about to write the blocks */
    FILL_ALLOCATED, /* holes become unwritten */
    FILL_ZEROED,    /* everything becomes unwritten */
};

struct fill {
    enum fill_kind kind;
    uint32_t lblk;
    uint32_t count;
    uint32_t growing_room;
    enum space_class reach;
};

/* Makes it an empty map of that kind. */
void map_reset(struct block_map *map, enum map_kind kind);
const char *map_verify_root(const struct block_map *map);
struct block_format map_block_format(const struct block_map *map);

/* The run that starts at `lblk`, which must be below LBLK_END. */
int map_lookup(struct block_map *map, uint32_t lblk, struct extent *run);
uint64_t map_block_count(struct block_map *map);
uint64_t map_max_bytes(const struct block_map *map);
/* The most blocks of its own that the map is to expect to need for one more of data. */
unsigned map_growth_blocks(const struct block_map *map, uint32_t lblk);

/* Brings a first part of the range into the state asked for, and says which. */
int map_fill(struct handle *handle, struct block_map *map, const struct fill *fill,
             struct extent *done);
/* Frees a first part of [*lblk, end), and moves `*lblk` past it. */
int map_free(struct handle *handle, struct block_map *map, uint32_t *lblk, uint32_t end,
             bool holds_metadata);
/*
 * For a replay: maps a first part of `*rest` as it says, and moves it past that. The bitmaps hear
 * nothing of the data blocks.
 */
int map_place(struct handle *handle, struct block_map *map, struct extent *rest);

/*
 * Copies the whole map into memory, so that a lookup never waits; not if the budget is
 * too small, nor for indirect blocks, which would take a read for every few MiB.
 */
int map_preload(struct block_map *map, preload_budget *budget);
void map_unload(struct block_map *map);
