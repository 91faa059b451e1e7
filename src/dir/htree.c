/* Searching a hashed directory. */
#include "dir/internal.h"

unsigned htree_max_depth(const struct inode *dir)
{
    return HTREE_MAX_LEVELS - (dir->volume->geometry.has_large_dir ? 1 : 2);
}

int htree_open(struct inode *dir, struct htree_path *path)
{
    *path = (struct htree_path){.dir = dir};
    struct htree_level *root = path->levels;
    int err = dir_read(dir, 0, KIND_HTREE_ROOT, &root->buffer);
    if (err)
        return err;
    root->table = htree_table_of(root->buffer->data, true);
    path->depth = htree_root_info(root->buffer->data)->indirect_levels;
    path->hash_version = htree_root_info(root->buffer->data)->hash_version;
    return path->depth > htree_max_depth(dir) ? inode_damaged(dir, "htree too deep") : 0;
}

void htree_release(struct htree_path *path)
{
    for (unsigned i = 0; i < HTREE_MAX_LEVELS; i++)
        page_put(path->dir->volume->cache, path->levels[i].buffer);
}

uint32_t htree_hash(const struct htree_path *path, struct name name)
{
    return dir_hash(path->dir, path->hash_version, name).major;
}

/* Loads the node that the level above points to. */
static int enter(struct htree_path *path, struct htree_level *level)
{
    page_put(path->dir->volume->cache, level->buffer);
    int err = dir_read(path->dir, htree_child(level[-1].table, level[-1].index), KIND_HTREE_NODE,
                       &level->buffer);
    if (!err)
        level->table = htree_table_of(level->buffer->data, false);
    level->index = 0;
    return err;
}

int htree_seek(struct htree_path *path, uint32_t hash)
{
    for (unsigned i = 0; i <= path->depth; i++) {
        int err = i > 0 ? enter(path, &path->levels[i]) : 0;
        if (err)
            return err;
        path->levels[i].index = htree_search(path->levels[i].table, hash);
    }
    return 0;
}

int htree_read_leaf(struct htree_path *path, struct page **leaf)
{
    const struct htree_level *lowest = &path->levels[path->depth];
    return dir_read(path->dir, htree_child(lowest->table, lowest->index), KIND_DIR_LEAF, leaf);
}

/* The lowest level with an entry still to come, or -1. */
static int level_to_advance(const struct htree_path *path)
{
    int i = (int)path->depth;
    while (i >= 0 && path->levels[i].index + 1 == htree_size(path->levels[i].table)->count)
        i--;
    return i;
}

bool htree_next_key(const struct htree_path *path, uint32_t *key)
{
    int i = level_to_advance(path);
    if (i >= 0)
        *key = path->levels[i].table[path->levels[i].index + 1].hash;
    return i >= 0;
}

int htree_advance(struct htree_path *path)
{
    int i = level_to_advance(path);
    ASSERT(i >= 0);
    path->levels[i].index++;
    int err = 0;
    while (!err && ++i <= (int)path->depth)
        err = enter(path, &path->levels[i]);
    return err;
}

static int search_leaves(struct htree_path *path, struct name name, struct dir_spot *spot)
{
    uint32_t hash = htree_hash(path, name);
    int err = htree_seek(path, hash);
    while (!err && !(err = htree_read_leaf(path, &spot->buffer))) {
        spot->entry = dir_match(path->dir, spot->buffer, name);
        if (spot->entry)
            return 0;
        dir_spot_release(spot);
        uint32_t key;
        if (!htree_next_key(path, &key) || key != (hash | HASH_CONTINUES))
            return -ENOENT;
        err = htree_advance(path);
    }
    return err;
}

int htree_find(struct inode *dir, struct name name, struct dir_spot *spot)
{
    struct htree_path path;
    int err = htree_open(dir, &path);
    if (!err)
        err = search_leaves(&path, name, spot);
    htree_release(&path);
    return err;
}
