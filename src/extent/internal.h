/* What the files behind a block map share. Callers hold the map's lock. */
#pragma once

#include "extent/map.h"

enum {
    /* An edit looks at the extent that it hits and its two neighbours, and can cut one in three. */
    EDIT_MAX_BEFORE = 3,
    EDIT_MAX_AFTER = EDIT_MAX_BEFORE + 2,
};

/* edit.c: lays `change` over sorted extents, and merges those that then adjoin. */
unsigned extents_overlay(const struct extent *before, unsigned count, const struct extent *change,
                         bool for_disk, struct extent *after);
/*
 * The run at `lblk`, given the extents on either side, which may be NULL. For a hole, `pblk` is the
 * block that would keep the file in line, or 0.
 */
struct extent extents_run_at(uint32_t lblk, const struct extent *previous,
                             const struct extent *next, uint32_t limit);

struct tree_level {
    struct page *buffer; /* NULL for the root */
    extent_node *node;
    int index; /* the entry followed; in a leaf -1 if all lie further on */
};

struct tree_path {
    struct tree_level levels[EXTENT_MAX_DEPTH + 1]; /* from the root down */
    unsigned depth;
    uint32_t first; /* of the blocks that would lie in this leaf */
    uint32_t limit; /* where the next leaf begins */
};

/* path.c */
const char *tree_verify_root(const struct block_map *map);
int tree_descend(struct block_map *map, uint32_t lblk, struct tree_path *path);
int tree_read_child(struct block_map *map, const extent_node *parent, unsigned index,
                    uint32_t limit, struct page **child);
void tree_release(struct block_map *map, struct tree_path *path);
int tree_lookup(struct block_map *map, uint32_t lblk, struct extent *run);
int tree_list(struct block_map *map, bool holds_metadata, struct map_blocks *blocks);

/* tree.c: `change` lies within one run of the tree. */
int tree_apply(struct handle *handle, struct block_map *map, const struct extent *change,
               enum space_class space_class);

/* indirect.c: the same for indirect blocks. A run ends where its table does. */
const char *indirect_verify_root(const struct block_map *map);
int indirect_lookup(struct block_map *map, uint32_t lblk, struct extent *run);
int indirect_list(struct block_map *map, bool holds_metadata, struct map_blocks *blocks);
/* Laying a hole over a hole frees the empty tables on the way to it. */
int indirect_apply(struct handle *handle, struct block_map *map, const struct extent *change,
                   enum space_class space_class);
uint64_t indirect_max_blocks(const struct geometry *geometry);
/* Keeps an allocation for `lblk` within one table, and in line with the block before. */
void indirect_shape_request(struct block_map *map, uint32_t lblk, struct block_request *request);
/* How many tables lie on the way to that block. */
unsigned indirect_depth(const struct geometry *geometry, uint32_t lblk);

/* map.c: the blocks that hold a map. A new one is zeroed. */
int map_block_allocate(struct handle *handle, struct block_map *map, enum block_kind kind,
                       enum space_class space_class, struct page **buffer);
int map_block_free(struct handle *handle, struct block_map *map, uint64_t pblk);

/* Past any preloaded extents. */
int map_lookup_locked(struct block_map *map, uint32_t lblk, struct extent *run);

/* clusters.c */
enum cluster_claim {
    CLUSTERS_UNSHARED, /* no block outside the run is mapped in them */
    CLUSTERS_BEGUN,    /* no block before the run is */
};

/* As map_fit_hole(). */
int cluster_fit_hole(struct block_map *map, struct extent *hole, bool *is_implied);
/* Those of the run's clusters. The range may be empty. */
int cluster_find_own(struct block_map *map, const struct extent *run, enum cluster_claim claim,
                     struct block_range *own);
/* Makes the list one of whole clusters, each of them once. */
void cluster_round_list(const struct geometry *geometry, struct map_blocks *blocks);

/* list.c */
int map_blocks_add(struct block_map *map, struct map_blocks *blocks, struct map_range range);

/* preload.c */
/* False if that block's part of the map is not in memory. */
bool preloaded_lookup(struct block_map *map, uint32_t lblk, struct extent *run);
bool preloaded_can_grow(const struct block_map *map);
/* Copies the leaf that has `lblk`. Returns where the next begins, or LBLK_END to stop. */
uint32_t preloaded_add_leaf(struct block_map *map, uint32_t lblk);
void preloaded_apply(struct block_map *map, const struct extent *change);
void preloaded_discard(struct block_map *map);
