/*
 * Adding to a hashed directory. As in the extent tree, room is made one split at a time, and each
 * leaves a sound index.
 */
#include "dir/internal.h"

struct hashed_entry {
    dir_entry *entry;
    uint32_t hash;
};

/* A leaf's entries, in a copy of it, so that the leaf can be rewritten from them. */
struct leaf_copy {
    uint8_t *copy;
    dir_entry **entries;
    size_t count;
    uint32_t bytes;
};

static void leaf_copy_take(struct inode *dir, const struct page *leaf, struct leaf_copy *contents)
{
    struct block_format format = dir_block_format(dir);
    *contents = (struct leaf_copy){
        .copy = memcpy(must_alloc(format.block_bytes), leaf->data, format.block_bytes),
        .entries = must_alloc(format.block_bytes / dir_entry_bytes(1) * sizeof(dir_entry *)),
    };
    for (dir_entry *entry = NULL; (entry = dir_leaf_next(&format, contents->copy, entry));) {
        contents->entries[contents->count++] = entry;
        contents->bytes += dir_entry_bytes(entry->name_len);
    }
}

static void leaf_copy_free(struct leaf_copy *contents)
{
    free(contents->entries);
    free(contents->copy);
}

static void rewrite_leaf(struct handle *handle, struct inode *dir, struct page *leaf,
                         dir_entry *const *entries, size_t count)
{
    struct block_format format = dir_block_format(dir);
    dir_leaf_pack(&format, leaf->data, entries, count);
    dir_dirty(handle, dir, leaf);
}

int htree_create(struct handle *handle, struct inode *dir, struct page *first,
                 enum space_class space_class)
{
    struct leaf_copy contents;
    leaf_copy_take(dir, first, &contents);
    dir_entry **entries = contents.entries;
    uint32_t lblk;
    struct page *leaf;
    int err;
    if (contents.count < 2 || !name_equals(dir_entry_name(entries[0]), name_of(".")) ||
        !name_equals(dir_entry_name(entries[1]), name_of(".."))) {
        err = inode_damaged(dir, "it does not begin with \".\" and \"..\"");
    } else if (!(err = dir_grow(handle, dir, KIND_DIR_LEAF, space_class, &lblk, &leaf))) {
        rewrite_leaf(handle, dir, leaf, entries + 2, contents.count - 2);
        page_put(dir->volume->cache, leaf);

        struct block_format format = dir_block_format(dir);
        htree_root_init(&format, first->data, dir->ino, entries[1]->inode,
                        dir_entry_type(dir, S_IFDIR), dir->volume->geometry.default_hash);
        first->kind = buffer_kind(KIND_HTREE_ROOT, dir->ino);
        dir_dirty(handle, dir, first);
        dir->record.flags |= EXT2_INDEX_FL;
    }
    leaf_copy_free(&contents);
    return err;
}

static bool is_full(const struct htree_level *level)
{
    return htree_size(level->table)->count == htree_size(level->table)->limit;
}

/* Moves a full level's upper half to a sibling; or, for the root, everything to a child. */
static int split_index(struct handle *handle, struct htree_path *path, enum space_class space_class)
{
    struct inode *dir = path->dir;
    struct htree_level *root = path->levels;
    struct htree_level *level = &path->levels[path->depth];
    while (level != root && is_full(level - 1))
        level--;
    if (level == root && path->depth == htree_max_depth(dir))
        return -ENOSPC;
    uint32_t lblk;
    struct page *node;
    int err = dir_grow(handle, dir, KIND_HTREE_NODE, space_class, &lblk, &node);
    if (err)
        return err;

    struct block_format format = dir_block_format(dir);
    struct ext2_dx_countlimit *size = htree_size(level->table);
    unsigned kept = level == root ? 0 : size->count / 2;
    htree_node_init(&format, node->data, level->table + kept, size->count - kept);
    if (level == root) {
        size->count = 1;
        root->table[0].block = lblk;
        htree_root_info(root->buffer->data)->indirect_levels++;
    } else {
        size->count = kept;
        htree_insert(level[-1].table, level[-1].index + 1, level->table[kept].hash, lblk);
        dir_dirty(handle, dir, level[-1].buffer);
    }
    dir_dirty(handle, dir, level->buffer);
    dir_dirty(handle, dir, node);
    page_put(dir->volume->cache, node);
    return 0;
}

static int compare_hashes(const void *a, const void *b)
{
    return compare_u64(((const struct hashed_entry *)a)->hash,
                       ((const struct hashed_entry *)b)->hash);
}

/* Sorts the entries by hash. Returns how many make the lower half, and the key of the rest. */
static size_t halve(const struct htree_path *path, struct leaf_copy *contents, uint32_t *key)
{
    struct hashed_entry *sorted = must_alloc(contents->count * sizeof(*sorted));
    for (size_t i = 0; i < contents->count; i++) {
        dir_entry *entry = contents->entries[i];
        sorted[i] = (struct hashed_entry){entry, htree_hash(path, dir_entry_name(entry))};
    }
    qsort(sorted, contents->count, sizeof(*sorted), compare_hashes);
    for (size_t i = 0; i < contents->count; i++)
        contents->entries[i] = sorted[i].entry;

    /* The entry across the middle goes where most of it lies, so either half fits any name. */
    size_t lower = 1;
    uint32_t lower_bytes = dir_entry_bytes(sorted[0].entry->name_len);
    for (; lower + 1 < contents->count; lower++) {
        uint32_t bytes = dir_entry_bytes(sorted[lower].entry->name_len);
        if (lower_bytes + bytes / 2 > contents->bytes / 2)
            break;
        lower_bytes += bytes;
    }
    *key = sorted[lower].hash | (sorted[lower].hash == sorted[lower - 1].hash ? HASH_CONTINUES : 0);
    free(sorted);
    return lower;
}

/* A damaged index can lead to names of other hashes. Their key must not put it out of order. */
static uint32_t key_in_order(const struct htree_path *path, uint32_t key)
{
    uint32_t least = 0;
    for (const struct htree_level *level = path->levels; level <= path->levels + path->depth;
         level++)
        least = level->index > 0 ? level->table[level->index].hash : least;
    uint32_t most;
    if (!htree_next_key(path, &most))
        most = UINT32_MAX;
    if (key < (least & ~HASH_CONTINUES) || key > (most | HASH_CONTINUES))
        inode_damaged(path->dir, "its index does not match its names");
    return min_u64(max_u64(key, least), most);
}

static int split_leaf(struct handle *handle, struct htree_path *path, struct page *leaf,
                      struct leaf_copy *contents, enum space_class space_class)
{
    struct inode *dir = path->dir;
    uint32_t lblk;
    struct page *sibling;
    int err = dir_grow(handle, dir, KIND_DIR_LEAF, space_class, &lblk, &sibling);
    if (err)
        return err;
    uint32_t key;
    size_t lower = halve(path, contents, &key);
    rewrite_leaf(handle, dir, leaf, contents->entries, lower);
    rewrite_leaf(handle, dir, sibling, contents->entries + lower, contents->count - lower);
    page_put(dir->volume->cache, sibling);

    struct htree_level *level = &path->levels[path->depth];
    htree_insert(level->table, level->index + 1, key_in_order(path, key), lblk);
    dir_dirty(handle, dir, level->buffer);
    return 0;
}

static int make_some_room(struct handle *handle, struct htree_path *path, struct page *leaf,
                          const struct new_entry *entry)
{
    struct block_format format = dir_block_format(path->dir);
    struct leaf_copy contents;
    leaf_copy_take(path->dir, leaf, &contents);
    int err = 0;
    if (contents.bytes + dir_entry_bytes(entry->name.length) <= dir_leaf_capacity(&format))
        rewrite_leaf(handle, path->dir, leaf, contents.entries, contents.count);
    else if (is_full(&path->levels[path->depth]))
        err = split_index(handle, path, entry->space_class);
    else
        err = split_leaf(handle, path, leaf, &contents, entry->space_class);
    leaf_copy_free(&contents);
    return err;
}

int htree_add(struct handle *handle, struct inode *dir, const struct new_entry *entry)
{
    /* A split at each level, one of a leaf, and the insert; only a damaged index can need more. */
    for (unsigned step = 0; step < HTREE_MAX_LEVELS + 2; step++) {
        struct htree_path path;
        struct page *leaf = NULL;
        int err = htree_open(dir, &path);
        if (!err)
            err = htree_seek(&path, htree_hash(&path, entry->name));
        if (!err)
            err = htree_read_leaf(&path, &leaf);
        bool is_added = !err && dir_insert(handle, dir, leaf, entry) == 0;
        if (!err && !is_added)
            err = make_some_room(handle, &path, leaf, entry);
        page_put(dir->volume->cache, leaf);
        htree_release(&path);
        if (err || is_added)
            return err;
    }
    return inode_damaged(dir, "its index does not match its names");
}
