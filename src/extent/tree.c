/*
 * Changing the extent tree. Room is made first, one split at a time, and each split leaves a sound
 * tree; so running out of space half way loses nothing.
 */
#include "extent/internal.h"

#include "format/inode_record.h"

enum {
    ROOT_ENTRIES = INODE_ROOT_BYTES / EXTENT_ENTRY_BYTES - 1,
    /* A split, or a change to one node and to those on another's path. */
    MOVE_CREDITS = EXTENT_MAX_DEPTH + 1,
};

struct edit {
    struct handle *handle;
    struct block_map *map;
    enum space_class space_class;
    struct tree_path path;
};

static void seal(struct edit *edit, struct page *buffer)
{
    edit->map->has_changed = edit->handle->has_changes = true;
    if (!buffer)
        return;
    struct block_format format = map_block_format(edit->map);
    extent_block_seal(&format, (extent_node *)buffer->data);
    journal_dirty(edit->handle, buffer);
}

static int new_node(struct edit *edit, unsigned depth, struct page **buffer)
{
    int err =
        map_block_allocate(edit->handle, edit->map, KIND_EXTENT_NODE, edit->space_class, buffer);
    if (!err)
        extent_node_init((extent_node *)(*buffer)->data, edit->map->volume->geometry.block_bytes,
                         depth);
    return err;
}

static int deepen(struct edit *edit)
{
    extent_node *root = edit->map->root;
    unsigned depth = root->eh_depth;
    if (depth == EXTENT_MAX_DEPTH)
        return -EFBIG;
    struct page *buffer;
    int err = new_node(edit, depth, &buffer);
    if (err)
        return err;
    extent_node *child = (extent_node *)buffer->data;
    extent_node_move_tail(root, 0, child);
    extent_node_init(root, INODE_ROOT_BYTES, depth + 1);
    extent_node_splice(root, 0, 0, 1);
    extent_index_set(root, 0, extent_node_key(child, 0), buffer->index);
    seal(edit, buffer);
    page_put(edit->map->volume->cache, buffer);
    return 0;
}

/* The parent has room. */
static int split(struct edit *edit, struct tree_level *level)
{
    struct page *buffer;
    int err = new_node(edit, level->node->eh_depth, &buffer);
    if (err)
        return err;
    /* A file that grows at its end would leave every halved node half empty. */
    unsigned entries = level->node->eh_entries;
    bool is_append = edit->path.limit == LBLK_END && level->index == (int)entries - 1;
    extent_node *sibling = (extent_node *)buffer->data;
    extent_node_move_tail(level->node, is_append ? entries - 1 : entries / 2, sibling);

    struct tree_level *parent = level - 1;
    extent_node_splice(parent->node, parent->index + 1, 0, 1);
    extent_index_set(parent->node, parent->index + 1, extent_node_key(sibling, 0), buffer->index);
    seal(edit, buffer);
    seal(edit, level->buffer);
    seal(edit, parent->buffer);
    page_put(edit->map->volume->cache, buffer);
    return 0;
}

/* Splits the node, or first makes the room above it that this takes. */
static int work_towards_split(struct edit *edit, struct tree_level *level)
{
    struct tree_level *root = edit->path.levels;
    while (level > root && level[-1].node->eh_entries == level[-1].node->eh_max)
        level--;
    return level == root ? deepen(edit) : split(edit, level);
}

/* After `level` changed: frees it if it is empty, and keeps each key equal to its child's first. */
static int settle_upwards(struct edit *edit, struct tree_level *level)
{
    /* Goes on after an error, since reads still use the tree once the journal has aborted. */
    int err = 0;
    for (; level > edit->path.levels; level--) {
        struct tree_level *parent = level - 1;
        if (level->node->eh_entries == 0) {
            extent_node_splice(parent->node, parent->index, 1, 0);
            int free_err = map_block_free(edit->handle, edit->map, level->buffer->index);
            err = err ? err : free_err;
            continue;
        }
        seal(edit, level->buffer);
        uint32_t key = extent_node_key(level->node, 0);
        if (key == extent_node_key(parent->node, parent->index))
            return err;
        extent_node_set_key(parent->node, parent->index, key);
    }
    if (level->node->eh_entries == 0)
        extent_node_init(level->node, INODE_ROOT_BYTES, 0);
    seal(edit, NULL);
    return err;
}

/* Pulls an only child into the root while it fits with room to spare. */
static int shorten(struct edit *edit)
{
    extent_node *root = edit->map->root;
    int err = 0;
    while (!err && root->eh_depth > 0 && root->eh_entries == 1) {
        struct page *buffer;
        err = tree_read_child(edit->map, root, 0, LBLK_END, &buffer);
        if (err)
            break;
        extent_node *child = (extent_node *)buffer->data;
        bool fits = child->eh_entries < ROOT_ENTRIES;
        if (fits) {
            extent_node_init(root, INODE_ROOT_BYTES, child->eh_depth);
            extent_node_move_tail(child, 0, root);
            seal(edit, NULL);
            err = map_block_free(edit->handle, edit->map, buffer->index);
        }
        page_put(edit->map->volume->cache, buffer);
        if (!fits)
            break;
    }
    return err;
}

/* -EAGAIN if it only made room, and the path is stale. */
static int try_apply(struct edit *edit, const struct extent *change)
{
    struct tree_level *leaf = &edit->path.levels[edit->path.depth];
    unsigned first = leaf->index > 0 ? leaf->index - 1 : 0;
    unsigned count = min_u64(leaf->index + 2, leaf->node->eh_entries) - first;
    struct extent before[EDIT_MAX_BEFORE];
    struct extent after[EDIT_MAX_AFTER];
    for (unsigned i = 0; i < count; i++)
        before[i] = extent_leaf_get(leaf->node, first + i);
    unsigned made = extents_overlay(before, count, change, true, after);

    if (leaf->node->eh_entries - count + made > leaf->node->eh_max) {
        int err = work_towards_split(edit, leaf);
        return err ? err : -EAGAIN;
    }
    extent_node_splice(leaf->node, first, count, made);
    for (unsigned i = 0; i < made; i++)
        extent_leaf_set(leaf->node, first + i, &after[i]);
    int err = settle_upwards(edit, leaf);
    return err || made >= count ? err : shorten(edit);
}

/* Moves all but the node's last entry to the node before it, if there is one with room. */
static int shift_to_left(struct edit *edit, struct tree_level *level, bool *has_shifted)
{
    uint32_t key = extent_node_key(level->node, 0);
    struct tree_path path;
    int err = tree_descend(edit->map, key - (key > 0), &path);
    if (err)
        return err;
    struct tree_level *left = &path.levels[level - edit->path.levels];
    unsigned count = level->node->eh_entries - 1;
    *has_shifted =
        left->node != level->node && left->node->eh_entries + count <= left->node->eh_max;
    if (*has_shifted) {
        extent_node_move_head(level->node, count, left->node);
        seal(edit, left->buffer);
        err = settle_upwards(edit, level);
    }
    tree_release(edit->map, &path);
    return err;
}

/* The path leads to the last leaf. -EAGAIN if it did some of the work, and the path is stale. */
static int try_isolate(struct edit *edit)
{
    struct tree_level *root = edit->path.levels;
    struct tree_level *leaf = root + edit->path.depth;
    if (leaf->node->eh_entries == 0 || extent_leaf_get(leaf->node, 0).state == EXTENT_WRITTEN)
        return 0;
    struct tree_level *level = leaf - 1;
    while (level > root && level->node->eh_entries == 1)
        level--;
    if (level == root)
        return 0;
    bool has_shifted;
    int err = shift_to_left(edit, level, &has_shifted);
    if (!err && !has_shifted)
        err = work_towards_split(edit, level);
    return err ? err : -EAGAIN;
}

/*
 * e2fsck 1.47.0 takes the root's last entry to end where the file does, if it starts before that,
 * and deletes the index entries below it that reach further. So a last leaf that may lie past the
 * end gets that entry to itself: one key then runs all the way down, which passes at any size.
 *
 * The tree is sound without this, so what cannot be done now is left for the next change.
 */
static void isolate_last_leaf(struct edit *edit, unsigned first_credits)
{
    /* No reservation covers these blocks. */
    if (edit->space_class == SPACE_PROMISED)
        edit->space_class = SPACE_POOL;
    int err = -EAGAIN;
    while (err == -EAGAIN && edit->map->root->eh_depth >= 2 &&
           first_credits - edit->handle->credits + MOVE_CREDITS <= MAP_NODE_CREDITS &&
           tree_descend(edit->map, LBLK_END - 1, &edit->path) == 0) {
        err = try_isolate(edit);
        tree_release(edit->map, &edit->path);
    }
}

int tree_apply(struct handle *handle, struct block_map *map, const struct extent *change,
               enum space_class space_class)
{
    struct edit edit = {.handle = handle, .map = map, .space_class = space_class};
    unsigned first_credits = handle->credits;
    int err;
    do {
        err = tree_descend(map, change->lblk, &edit.path);
        if (err)
            return err;
        err = try_apply(&edit, change);
        tree_release(map, &edit.path);
    } while (err == -EAGAIN);
    if (!err || err == -ENOSPC)
        isolate_last_leaf(&edit, first_credits);
    return err;
}
