/* Reading, adding and sealing a directory's blocks. */
#include "dir/internal.h"

#define MAX_DIR_BYTES (2 * GIB)
/* An index entry has 28 bits for a block. */
#define MAX_LARGE_DIR_BYTES (256 * GIB)

struct block_format dir_block_format(const struct inode *dir)
{
    struct block_format format = map_block_format(&dir->map);
    format.has_encrypted_names = dir->record.flags & EXT4_ENCRYPT_FL;
    return format;
}

bool dir_is_indexed(const struct inode *dir)
{
    return dir->volume->geometry.has_dir_index && (dir->record.flags & EXT2_INDEX_FL) &&
           !inode_is_inline(dir);
}

uint32_t dir_block_count(const struct inode *dir)
{
    return inode_is_inline(dir) ? 1 : dir->size >> dir->volume->geometry.block_shift;
}

struct expected_block {
    struct block_format format;
    enum block_kind kind;
};

static const char *verify(const void *context, uint64_t pblk UNUSED, uint8_t *block)
{
    const struct expected_block *expected = context;
    if (expected->kind == KIND_DIR_LEAF)
        return dir_leaf_verify(&expected->format, block);
    return htree_verify(&expected->format, block, expected->kind == KIND_HTREE_ROOT);
}

int dir_read(struct inode *dir, uint32_t lblk, enum block_kind kind, struct page **buffer)
{
    if (inode_is_inline(dir))
        return dir_read_inline(dir, buffer);
    struct buffer_type type = {
        .kind = buffer_kind(kind, dir->ino),
        .verify = verify,
        .context = &(struct expected_block){dir_block_format(dir), kind},
    };
    return contents_read(dir, lblk, &type, buffer);
}

/* 0 if it has none, or that cannot be told. */
static uint64_t pblk_of(struct inode *dir, uint32_t lblk)
{
    struct extent run;
    bool exists = lblk < dir_block_count(dir) && map_lookup(&dir->map, lblk, &run) == 0 &&
                  run.state == EXTENT_WRITTEN;
    return exists ? run.pblk : 0;
}

void dir_fetch_leaves(struct inode *dir, const htree_table *table, uint32_t first, uint32_t end)
{
    struct cache *cache = dir->volume->cache;
    uint64_t pblks[MAX_BUFFERS_AHEAD];
    size_t count = 0;
    for (uint32_t i = first; i < end && count < buffers_worth_fetching(cache); i++) {
        uint64_t pblk = pblk_of(dir, table ? htree_child(table, i) : i);
        if (pblk == 0 || (count == 0 && buffer_is_cached(cache, pblk)))
            break;
        pblks[count++] = pblk;
    }
    struct buffer_type type = {
        .kind = buffer_kind(KIND_DIR_LEAF, dir->ino),
        .verify = verify,
        .context = &(struct expected_block){dir_block_format(dir), KIND_DIR_LEAF},
    };
    if (count > 0)
        buffers_fetch(cache, pblks, count, &type);
}

void dir_fetch_ahead(struct inode *dir)
{
    if (!dir_is_indexed(dir))
        dir_fetch_leaves(dir, NULL, 0, dir_block_count(dir));
}

int dir_read_next_leaf(struct inode *dir, uint32_t *lblk, struct page **buffer)
{
    *buffer = NULL;
    struct extent run;
    for (; *lblk < dir_block_count(dir); *lblk += run.length) {
        int err = map_lookup(&dir->map, *lblk, &run);
        if (err)
            return err;
        if (run.state == EXTENT_WRITTEN || inode_is_inline(dir))
            return dir_read(dir, *lblk, KIND_DIR_LEAF, buffer);
    }
    return 0;
}

int dir_grow(struct handle *handle, struct inode *dir, enum block_kind kind,
             enum space_class space_class, uint32_t *lblk, struct page **buffer)
{
    uint64_t new_size = dir->size + dir->volume->geometry.block_bytes;
    if (new_size >= (dir->volume->geometry.has_large_dir ? MAX_LARGE_DIR_BYTES : MAX_DIR_BYTES) ||
        new_size > map_max_bytes(&dir->map))
        return -ENOSPC;
    uint32_t limit_kib = dir->table->max_dir_kib;
    if (limit_kib && dir->size / KIB >= limit_kib)
        return -ENOSPC;
    *lblk = dir_block_count(dir);
    int err = contents_add(handle, dir, *lblk, kind, space_class, buffer);
    if (!err)
        dir->size = dir->record.disk_size = new_size;
    return err;
}

void dir_dirty(struct handle *handle, struct inode *dir, struct page *buffer)
{
    struct block_format format = dir_block_format(dir);
    if (buffer->kind == buffer_kind(KIND_DIR_LEAF, dir->ino))
        dir_leaf_seal(&format, buffer->data);
    else
        htree_seal(&format, buffer->data, buffer->kind == buffer_kind(KIND_HTREE_ROOT, dir->ino));
    journal_dirty(handle, buffer);
}

int dir_insert(struct handle *handle, struct inode *dir, struct page *leaf,
               const struct new_entry *entry)
{
    struct block_format format = dir_block_format(dir);
    if (!dir_leaf_insert(&format, leaf->data, entry->name, entry->ino, entry->type))
        return -ENOSPC;
    dir_dirty(handle, dir, leaf);
    return 0;
}
