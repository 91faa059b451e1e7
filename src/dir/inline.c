/* Inline directories: the parent's number, then entries in the root, and more in the xattr. */
#include "dir/internal.h"

#define PARENT_BYTES sizeof(uint32_t)

static struct block_format area_format(const struct inode *dir, uint32_t bytes)
{
    return (struct block_format){.block_bytes = bytes,
                                 .has_encrypted_names = dir_block_format(dir).has_encrypted_names};
}

/* Entries keep their distance from the start, since a listing may resume by offset. */
static bool copy_area(struct inode *dir, const struct page *stored, uint32_t from, uint32_t end,
                      struct page *leaf)
{
    struct block_format format = dir_block_format(dir);
    struct block_format of_area = area_format(dir, end - from);
    uint32_t offset = dir_entry_bytes(1) + dir_entry_bytes(2) + from - PARENT_BYTES;
    return from == end ||
           (!dir_leaf_verify(&of_area, stored->data + from) &&
            dir_leaf_append(&format, leaf->data, offset, stored->data + from, end - from));
}

int dir_read_inline(struct inode *dir, struct page **leaf)
{
    struct cache *cache = dir->volume->cache;
    struct page *stored;
    *leaf = NULL;
    int err = inline_read(dir, &stored);
    if (err)
        return err;
    struct block_format format = dir_block_format(dir);
    struct page *made = page_alloc(cache);
    uint32_t parent_ino = *(uint32_t *)stored->data;
    dir_leaf_init(&format, made->data);
    dir_leaf_insert(&format, made->data, name_of("."), dir->ino, dir_entry_type(dir, S_IFDIR));
    dir_leaf_insert(&format, made->data, name_of(".."), parent_ino, dir_entry_type(dir, S_IFDIR));
    bool is_sound = copy_area(dir, stored, PARENT_BYTES, INODE_ROOT_BYTES, made) &&
                    copy_area(dir, stored, INODE_ROOT_BYTES, dir->size, made);
    page_put(cache, stored);
    if (!is_sound) {
        page_put(cache, made);
        inode_damaged(dir, "bad inline entries");
        return -EUCLEAN;
    }
    *leaf = made;
    return 0;
}

/* False if the name is not in this area. */
static bool edit_area(struct inode *dir, uint8_t *area, uint32_t bytes, const dir_entry *wanted)
{
    struct block_format format = area_format(dir, bytes);
    dir_entry *entry = dir_leaf_find(&format, area, dir_entry_name(wanted));
    if (entry && wanted->inode == 0) {
        dir_leaf_remove(area, entry);
    } else if (entry) {
        entry->inode = wanted->inode;
        entry->file_type = wanted->file_type;
    }
    return entry;
}

int dir_edit_inline(struct handle *handle, struct inode *dir, const dir_entry *wanted)
{
    struct page *stored;
    handle->has_changes = true; /* the caller may count on it */
    int err = inline_read(dir, &stored);
    if (err)
        return err;
    uint8_t *data = stored->data;
    if (name_equals(dir_entry_name(wanted), name_of("..")))
        memcpy(data, &wanted->inode, PARENT_BYTES);
    else if (!edit_area(dir, data + PARENT_BYTES, INODE_ROOT_BYTES - PARENT_BYTES, wanted))
        edit_area(dir, data + INODE_ROOT_BYTES, dir->size - INODE_ROOT_BYTES, wanted);
    err = inline_write(handle, dir, data, dir->size);
    page_put(dir->volume->cache, stored);
    return err;
}

static int move_to_block(struct handle *handle, struct inode *dir, const struct page *contents,
                         enum space_class space_class)
{
    struct cache *cache = dir->volume->cache;
    uint64_t pblk;
    int err = inline_end(handle, dir, space_class, &pblk);
    if (err)
        return err;
    struct page *leaf = buffer_create(cache, pblk, buffer_kind(KIND_DIR_LEAF, dir->ino));
    memcpy(leaf->data, contents->data, cache->page_bytes);
    dir_dirty(handle, dir, leaf);
    page_put(cache, leaf);
    dir->size = dir->record.disk_size = cache->page_bytes;
    return 0;
}

int dir_prepare_change(struct inode *dir, enum space_class space_class)
{
    if (!inode_is_inline(dir))
        return 0;
    struct page *contents;
    struct handle handle;
    int err = dir_read_inline(dir, &contents);
    if (!err)
        err = journal_start(dir->volume->journal, INLINE_END_CREDITS, &handle);
    if (!err)
        err =
            inode_store_and_stop(&handle, dir, move_to_block(&handle, dir, contents, space_class));
    page_put(dir->volume->cache, contents);
    return err;
}
