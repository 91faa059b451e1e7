/* Finding, adding and removing names; here for directories without an index. */
#include "dir/internal.h"

static int find_linear(struct inode *dir, struct name name, struct dir_spot *spot)
{
    for (uint32_t lblk = 0;; lblk++) {
        int err = dir_read_next_leaf(dir, &lblk, &spot->buffer);
        if (err || !spot->buffer)
            return err ? err : -ENOENT;
        spot->entry = dir_match(dir, spot->buffer, name);
        if (spot->entry)
            return 0;
        dir_spot_release(spot);
    }
}

int dir_find(struct inode *dir, struct name name, struct dir_spot *spot)
{
    ASSERT_INODE_LOCKED(dir);
    *spot = (struct dir_spot){.dir = dir};
    bool is_parent = name_equals(name, name_of(".."));
    if (!is_parent && has_flags(dir, EXT4_ENCRYPT_FL))
        return dir_find_locked(dir, name, spot);
    if (!dir_accepts_name(dir, name))
        return -EINVAL;
    if (!dir_is_indexed(dir)) {
        int err = find_linear(dir, name, spot);
        return err == -ENOENT && is_parent ? inode_damaged(dir, "it has no \"..\"") : err;
    }
    if (!is_parent)
        return htree_find(dir, name, spot);
    int err = dir_read(dir, 0, KIND_HTREE_ROOT, &spot->buffer);
    if (!err)
        spot->entry = htree_root_parent(spot->buffer->data);
    return err;
}

void dir_spot_release(struct dir_spot *spot)
{
    if (spot->buffer)
        page_put(spot->dir->volume->cache, spot->buffer);
    spot->buffer = NULL;
}

int dir_lookup(struct inode *dir, struct name name, uint32_t *ino)
{
    struct dir_spot spot;
    int err = dir_find(dir, name, &spot);
    if (!err)
        *ino = spot.entry->inode;
    dir_spot_release(&spot);
    return err;
}

static int add_in_new_block(struct handle *handle, struct inode *dir, const struct new_entry *entry)
{
    uint32_t lblk;
    struct page *leaf;
    int err = dir_grow(handle, dir, KIND_DIR_LEAF, entry->space_class, &lblk, &leaf);
    if (err)
        return err;
    struct block_format format = dir_block_format(dir);
    dir_leaf_init(&format, leaf->data);
    err = dir_insert(handle, dir, leaf, entry);
    page_put(dir->volume->cache, leaf);
    return err;
}

static int add_linear(struct handle *handle, struct inode *dir, const struct new_entry *entry)
{
    /* On a volume without dir_index, this insert would leave an old index wrong. */
    dir->record.flags &= ~EXT2_INDEX_FL;
    bool may_index = dir->volume->geometry.has_dir_index && dir_block_count(dir) == 1;
    for (uint32_t lblk = 0;; lblk++) {
        struct page *leaf;
        int err = dir_read_next_leaf(dir, &lblk, &leaf);
        if (err || !leaf)
            return err ? err : add_in_new_block(handle, dir, entry);
        bool is_full = dir_insert(handle, dir, leaf, entry) != 0;
        if (is_full && may_index)
            err = htree_create(handle, dir, leaf, entry->space_class);
        page_put(dir->volume->cache, leaf);
        if (err || !is_full)
            return err;
        if (may_index)
            return htree_add(handle, dir, entry);
    }
}

int dir_add(struct handle *handle, struct inode *dir, struct name name, const struct inode *target,
            enum space_class space_class)
{
    ASSERT_INODE_EXCLUSIVE(dir);
    struct new_entry entry = {name, target->ino, dir_entry_type(dir, target->type), space_class};
    return dir_is_indexed(dir) ? htree_add(handle, dir, &entry) : add_linear(handle, dir, &entry);
}

int dir_remove(struct handle *handle, struct dir_spot *spot)
{
    ASSERT_INODE_EXCLUSIVE(spot->dir);
    if (inode_is_inline(spot->dir)) {
        spot->entry->inode = 0;
        return dir_edit_inline(handle, spot->dir, spot->entry);
    }
    dir_leaf_remove(spot->buffer->data, spot->entry);
    dir_dirty(handle, spot->dir, spot->buffer);
    return 0;
}

int dir_repoint(struct handle *handle, struct dir_spot *spot, const struct inode *target)
{
    ASSERT_INODE_EXCLUSIVE(spot->dir);
    spot->entry->inode = target->ino;
    spot->entry->file_type = dir_entry_type(spot->dir, target->type);
    if (inode_is_inline(spot->dir))
        return dir_edit_inline(handle, spot->dir, spot->entry);
    dir_dirty(handle, spot->dir, spot->buffer);
    return 0;
}

int dir_format(struct handle *handle, struct inode *dir, uint32_t parent_ino,
               enum space_class space_class)
{
    uint8_t type = dir_entry_type(dir, S_IFDIR);
    int err = add_in_new_block(handle, dir,
                               &(struct new_entry){name_of("."), dir->ino, type, space_class});
    if (err)
        return err;
    return add_linear(handle, dir,
                      &(struct new_entry){name_of(".."), parent_ino, type, space_class});
}
