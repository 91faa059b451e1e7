/* Reading the extent tree. */
#include "extent/internal.h"

#include "format/inode_record.h"

struct block_format map_block_format(const struct block_map *map)
{
    const struct geometry *geometry = &map->volume->geometry;
    return (struct block_format){.block_bytes = geometry->block_bytes,
                                 .seed = map->seed,
                                 .has_checksums = geometry->has_checksums};
}

static const char *verify_targets(const struct volume *volume, const extent_node *node)
{
    for (unsigned i = 0; i < node->eh_entries; i++) {
        struct extent target =
            node->eh_depth == 0 ? extent_leaf_get(node, i)
                                : (struct extent){.pblk = extent_index_child(node, i), .length = 1};
        if (!blocks_are_ordinary(volume, target.pblk, target.length))
            return "an extent lies outside the volume, or on its metadata";
    }
    return NULL;
}

const char *tree_verify_root(const struct block_map *map)
{
    const char *problem = extent_node_verify(map->root, INODE_ROOT_BYTES);
    return problem ? problem : verify_targets(map->volume, map->root);
}

static const char *verify_block(const void *context, uint64_t pblk UNUSED, uint8_t *block)
{
    const struct block_map *map = context;
    struct block_format format = map_block_format(map);
    const char *problem = extent_block_verify(&format, (extent_node *)block);
    return problem ? problem : verify_targets(map->volume, (extent_node *)block);
}

static bool ends_by(const extent_node *node, uint32_t limit)
{
    if (node->eh_entries == 0)
        return true;
    if (node->eh_depth > 0)
        return extent_node_key(node, node->eh_entries - 1) < limit;
    struct extent last = extent_leaf_get(node, node->eh_entries - 1);
    return extent_end(&last) <= limit;
}

int tree_read_child(struct block_map *map, const extent_node *parent, unsigned index,
                    uint32_t limit, struct page **child)
{
    struct buffer_type type = {
        .kind = buffer_kind(KIND_EXTENT_NODE, map->ino), .verify = verify_block, .context = map};
    uint64_t pblk = extent_index_child(parent, index);
    int err = volume_read(map->volume, pblk, &type, child);
    if (err)
        return err;
    const extent_node *node = (extent_node *)(*child)->data;
    if (node->eh_depth + 1 == parent->eh_depth && ends_by(node, limit) &&
        (node->eh_entries == 0 || extent_node_key(node, 0) >= extent_node_key(parent, index)))
        return 0;
    page_put(map->volume->cache, *child);
    *child = NULL;
    volume_damaged(map->volume, "it does not fit its parent",
                   "block %" PRIu64 " of the extent tree of inode %" PRIu32, pblk, map->ino);
    return -EUCLEAN;
}

int tree_descend(struct block_map *map, uint32_t lblk, struct tree_path *path)
{
    *path = (struct tree_path){.depth = map->root->eh_depth, .limit = LBLK_END};
    struct tree_level *level = path->levels;
    level->node = map->root;
    for (;; level++) {
        level->index = extent_node_search(level->node, lblk);
        if (level->node->eh_depth == 0)
            return 0;
        level->index += level->index < 0;
        if (level->index > 0)
            path->first = extent_node_key(level->node, level->index);
        if (level->index + 1 < level->node->eh_entries)
            path->limit = extent_node_key(level->node, level->index + 1);
        int err = tree_read_child(map, level->node, level->index, path->limit, &level[1].buffer);
        if (err) {
            tree_release(map, path);
            return err;
        }
        level[1].node = (extent_node *)level[1].buffer->data;
    }
}

void tree_release(struct block_map *map, struct tree_path *path)
{
    for (unsigned i = 1; i <= path->depth; i++)
        page_put(map->volume->cache, path->levels[i].buffer);
}

int tree_lookup(struct block_map *map, uint32_t lblk, struct extent *run)
{
    struct tree_path path;
    int err = tree_descend(map, lblk, &path);
    if (err)
        return err;
    const struct tree_level *leaf = &path.levels[path.depth];
    bool has_previous = leaf->index >= 0;
    bool has_next = leaf->index + 1 < leaf->node->eh_entries;
    struct extent previous =
        has_previous ? extent_leaf_get(leaf->node, leaf->index) : (struct extent){0};
    struct extent next =
        has_next ? extent_leaf_get(leaf->node, leaf->index + 1) : (struct extent){0};
    *run =
        extents_run_at(lblk, has_previous ? &previous : NULL, has_next ? &next : NULL, path.limit);
    tree_release(map, &path);
    return 0;
}

static int list_leaf(struct block_map *map, const extent_node *leaf, bool holds_metadata,
                     struct map_blocks *blocks)
{
    int err = 0;
    for (unsigned i = 0; !err && i < leaf->eh_entries; i++) {
        struct extent extent = extent_leaf_get(leaf, i);
        err = map_blocks_add(map, blocks,
                             (struct map_range){extent.pblk, extent.length, holds_metadata});
    }
    return err;
}

int tree_list(struct block_map *map, bool holds_metadata, struct map_blocks *blocks)
{
    uint64_t listed[EXTENT_MAX_DEPTH + 1] = {0}; /* the last node at each level */
    struct tree_path path = {0};
    int err = 0;
    while (!err && path.limit < LBLK_END) {
        err = tree_descend(map, path.limit, &path);
        if (err)
            break;
        for (unsigned i = 1; !err && i <= path.depth; i++) {
            uint64_t pblk = path.levels[i].buffer->index;
            if (pblk != listed[i])
                err = map_blocks_add(map, blocks, (struct map_range){pblk, 1, true});
            listed[i] = pblk;
        }
        if (!err)
            err = list_leaf(map, path.levels[path.depth].node, holds_metadata, blocks);
        tree_release(map, &path);
    }
    return err;
}
