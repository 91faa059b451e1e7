/*
 * A file's block map. It works on a root and a checksum seed, and knows no inode.
 *
 * Each call takes the map's lock itself and may suspend. A change is one bounded step that leaves
 * the tree consistent, so a caller loops and may renew its handle in between. Changes can alter
 * the root and the block count even when they fail: store the inode either way.
 */
#pragma once

#include "alloc/blocks.h"
#include "alloc/quota_limits.h"
#include "format/extent_node.h"

/* At each level, a node and its new sibling's allocation. */
#define MAP_NODE_CREDITS ((EXTENT_MAX_DEPTH + 1) * (2 + BLOCK_ALLOC_CREDITS))
#define INODE_STORE_CREDITS (1 + QUOTA_CREDITS)
/* With the data's allocation and the inode. */
#define MAP_STEP_CREDITS (MAP_NODE_CREDITS + BLOCK_ALLOC_CREDITS + INODE_STORE_CREDITS)

/* The memory that all preloaded maps share. Those of closed files give way when it runs out. */
struct preload_budget {
    _Atomic int64_t bytes_left;
    pthread_mutex_t mutex;
    TAILQ_HEAD(, preloaded) closed; /* the longest closed first */
    _Atomic size_t closed_count;
};

enum map_kind {
    MAP_NONE, /* the root holds something else, and the file is one hole */
    MAP_EXTENTS,
    MAP_INDIRECT, /* ext2's tables, which have no unwritten blocks */
};

struct block_map {
    struct volume *volume;
    enum map_kind kind; /* changes only while the owner excludes all but map_open() */
    extent_node *root;
    uint64_t *block_count;
    struct quota_payers *payers; /* NULL where no limits are enforced */
    uint32_t ino;
    uint32_t seed;
    struct fiber_lock lock;
    struct preload_budget *budget; /* NULL unless it is to be preloaded */
    struct preloaded *preloaded;
    uint64_t last_pblk; /* of the latest run that it was given, or 0 */
    bool is_open;
    bool has_changed;        /* since the owner last cleared this */
    atomic_bool is_disowned; /* and so are all of its blocks; see blocks_disown() */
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
    enum space_class space_class;
};

/* Within one group. */
struct map_range {
    uint64_t pblk;
    uint32_t count;
    bool holds_metadata;
};

struct map_blocks {
    struct map_range *ranges; /* to free() */
    size_t count;
    size_t capacity;
    uint64_t total;
};

/* By their place on the volume. */
void map_blocks_sort(struct map_blocks *blocks);

/* Makes it an empty map of that kind. */
void map_reset(struct block_map *map, enum map_kind kind);
/* Goes back to a root from before map_reset(), whose blocks must have been kept. */
void map_restore(struct block_map *map, const uint8_t *root, uint64_t block_count);
const char *map_verify_root(const struct block_map *map);
struct block_format map_block_format(const struct block_map *map);

/* The run that starts at `lblk`, which must be below LBLK_END. */
int map_lookup(struct block_map *map, uint32_t lblk, struct extent *run);
uint64_t map_block_count(struct block_map *map);
/* Changes the owner's count of blocks, and its quota, by whole clusters. */
void map_charge(struct block_map *map, int64_t blocks);
uint64_t map_max_bytes(const struct block_map *map);
/* The most blocks that the map itself is expected to need for one more block of data. */
unsigned map_growth_blocks(const struct block_map *map, uint32_t lblk);

/* Zero `*blocks` first. -EUCLEAN if there are more than the map's count says. */
int map_list_blocks(struct block_map *map, bool holds_metadata, struct map_blocks *blocks);

/*
 * blocks_allocate() and blocks_free(), for any block of the map's owner, who is charged for them.
 * They take no lock.
 */
int map_allocate_range(struct handle *handle, struct block_map *map,
                       const struct block_request *request, struct block_range *given);
int map_free_range(struct handle *handle, struct block_map *map, uint64_t pblk, uint32_t count);

/* Brings a first part of the range into the state asked for, and sets `done` to it. */
int map_fill(struct handle *handle, struct block_map *map, const struct fill *fill,
             struct extent *done);
/* Frees a first part of [*lblk, end), and moves `*lblk` past it. */
int map_free(struct handle *handle, struct block_map *map, uint32_t *lblk, uint32_t end,
             bool holds_metadata);
/*
 * For blocks that are already chosen: maps a first part of `*rest` as it says, and moves it past
 * that. The bitmaps hear nothing of the data blocks.
 */
int map_place(struct handle *handle, struct block_map *map, struct extent *rest);

/* clusters.c: for bigalloc, where a file maps single blocks but owns whole clusters. */
/*
 * Shortens a hole to blocks that need new clusters, or to *implied* ones, whose cluster the file
 * has already. For those it sets `pblk`.
 */
int map_fit_hole(struct block_map *map, struct extent *hole, bool *is_implied);
/* Where an earlier block of its cluster puts that block; 0 if none is mapped. */
int map_earlier_in_cluster(struct block_map *map, uint32_t lblk, uint64_t *pblk);
/* The clusters in which a mapped run has the file's first block. The range may be empty. */
int map_clusters_begun(struct block_map *map, const struct extent *run, struct block_range *own);

void preload_budget_init(struct preload_budget *budget, uint64_t bytes);
/*
 * Keeps the extents in memory from here on, so that lookups need not read the tree again: the first
 * few thousand at once, and the others as they are needed. Not indirect blocks, which take a read
 * for every few MiB.
 */
void map_open(struct block_map *map, struct preload_budget *budget);
/* The preloaded extents stay until another file needs their memory. */
void map_close(struct block_map *map);
void map_unload(struct block_map *map);
