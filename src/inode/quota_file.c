#include "inode/quota_file.h"

/* One of the file's own blocks, within a buffer. */
struct quota_block {
    uint32_t number;
    struct page *buffer;
    union {
        void *bytes;
        uint32_t *children;
        struct quota_leaf *leaf;
    };
};

static int read_any_block(struct quota_file *file, uint32_t number, struct quota_block *block)
{
    uint32_t block_bytes = file->inode->volume->geometry.block_bytes;
    uint64_t offset = (uint64_t)number * QUOTA_BLOCK_BYTES;
    struct buffer_type type = {.kind = buffer_kind(KIND_QUOTA, file->inode->ino)};
    *block = (struct quota_block){.number = number};
    int err = contents_read(file->inode, offset / block_bytes, &type, &block->buffer);
    if (!err)
        block->bytes = block->buffer->data + offset % block_bytes;
    return err;
}

/* For a number that the file itself gave. */
static int read_block(struct quota_file *file, uint32_t number, struct quota_block *block)
{
    *block = (struct quota_block){0};
    if (number > QUOTA_ROOT_BLOCK && number < file->header->blocks)
        return read_any_block(file, number, block);
    inode_damaged(file->inode, "a quota file points outside itself");
    return -EUCLEAN;
}

static void put_block(struct quota_file *file, struct quota_block *block)
{
    page_put(file->inode->volume->cache, block->buffer);
    block->buffer = NULL;
}

int quota_file_open(struct inode_table *table, enum quota_kind kind, struct quota_file *file)
{
    *file = (struct quota_file){0};
    uint32_t ino = quota_file_ino(table->volume->super, kind);
    int err = ino ? inode_get(table, ino, INODE_OF_VOLUME, &file->inode) : 0;
    if (err || !ino)
        return err;
    struct quota_block first;
    if (!S_ISREG(file->inode->type))
        return inode_damaged(file->inode, "it is no quota file");
    err = read_any_block(file, 0, &first);
    if (err)
        return err;
    file->header_buffer = first.buffer;
    const struct quota_header *header = file->header = first.bytes;
    bool is_sound = header->magic == quota_magic(kind) && header->version == QUOTA_VERSION &&
                    header->blocks > QUOTA_ROOT_BLOCK &&
                    header->blocks <= file->inode->size / QUOTA_BLOCK_BYTES;
    return is_sound ? 0 : inode_damaged(file->inode, "bad quota header");
}

void quota_file_close(struct quota_file *file)
{
    if (file->inode)
        page_put(file->inode->volume->cache, file->header_buffer);
    inode_put(file->inode);
}

static uint32_t *child_for(const struct quota_block *node, unsigned level, uint32_t id)
{
    return &node->children[id >> 8 * (QUOTA_TREE_LEVELS - 1 - level) & 0xff];
}

/* Follows the id's path as far as it goes. At QUOTA_TREE_LEVELS the block is its leaf. */
static int descend(struct quota_file *file, uint32_t id, struct quota_block *block, unsigned *level)
{
    int err = read_any_block(file, QUOTA_ROOT_BLOCK, block);
    for (*level = 0; !err && *level < QUOTA_TREE_LEVELS && *child_for(block, *level, id);
         ++*level) {
        uint32_t child = *child_for(block, *level, id);
        put_block(file, block);
        err = read_block(file, child, block);
    }
    return err;
}

static bool is_unused(const struct quota_entry *entry)
{
    return all_zero(entry, sizeof(*entry));
}

/* Linux's own way to tell the empty entry of id 0 from none. */
void quota_entry_keep_in_use(struct quota_entry *entry)
{
    if (is_unused(entry))
        entry->inode_grace_ends = 1;
}

int quota_file_find(struct quota_file *file, uint32_t id, struct quota_spot *spot)
{
    *spot = (struct quota_spot){0};
    struct quota_block block;
    unsigned level;
    int err = descend(file, id, &block, &level);
    if (!err && level == QUOTA_TREE_LEVELS) {
        for (unsigned i = 0; i < QUOTA_LEAF_ENTRIES; i++) {
            struct quota_entry *entry = &block.leaf->entries[i];
            if (entry->id == id && !is_unused(entry)) {
                *spot = (struct quota_spot){block.buffer, entry};
                return 0;
            }
        }
        err = inode_damaged(file->inode, "a quota leaf lacks an id that leads to it");
    }
    put_block(file, &block);
    return err;
}

static int append_block(struct handle *handle, struct quota_file *file, struct quota_block *block)
{
    struct inode *inode = file->inode;
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    uint64_t offset = (uint64_t)file->header->blocks * QUOTA_BLOCK_BYTES;
    *block = (struct quota_block){0};
    if (offset >= round_up(inode->size, block_bytes)) {
        struct page *buffer;
        int err =
            contents_add(handle, inode, offset / block_bytes, KIND_QUOTA, SPACE_POOL, &buffer);
        if (err)
            return err;
        journal_dirty(handle, buffer);
        page_put(inode->volume->cache, buffer);
    }
    inode->size = inode->record.disk_size = max_u64(inode->size, offset + QUOTA_BLOCK_BYTES);
    return read_any_block(file, file->header->blocks++, block);
}

/* Zeroed, and in the transaction. */
static int new_block(struct handle *handle, struct quota_file *file, struct quota_block *block)
{
    uint32_t free_block = file->header->first_free_block;
    int err = free_block ? read_block(file, free_block, block) : append_block(handle, file, block);
    if (err)
        return err;
    if (free_block)
        file->header->first_free_block = block->leaf->next;
    memset(block->bytes, 0, QUOTA_BLOCK_BYTES);
    journal_dirty(handle, block->buffer);
    journal_dirty(handle, file->header_buffer);
    return 0;
}

/* For the first leaf of the list. */
static int unlist_full_leaf(struct handle *handle, struct quota_file *file, struct quota_leaf *leaf)
{
    if (leaf->next) {
        struct quota_block next;
        int err = read_block(file, leaf->next, &next);
        if (err)
            return err;
        next.leaf->previous = 0;
        journal_dirty(handle, next.buffer);
        put_block(file, &next);
    }
    file->header->first_roomy_leaf = leaf->next;
    leaf->next = leaf->previous = 0;
    journal_dirty(handle, file->header_buffer);
    return 0;
}

/* Put the block whatever the result. */
static int add_to_leaf(struct handle *handle, struct quota_file *file, uint32_t id,
                       struct quota_block *block)
{
    uint32_t roomy = file->header->first_roomy_leaf;
    int err = roomy ? read_block(file, roomy, block) : new_block(handle, file, block);
    if (err)
        return err;
    file->header->first_roomy_leaf = block->number;
    struct quota_leaf *leaf = block->leaf;
    struct quota_entry *entry = leaf->entries;
    while (entry < leaf->entries + QUOTA_LEAF_ENTRIES && !is_unused(entry))
        entry++;
    if (entry == leaf->entries + QUOTA_LEAF_ENTRIES)
        return inode_damaged(file->inode, "a full quota leaf is listed as having room");
    entry->id = id;
    quota_entry_keep_in_use(entry);
    journal_dirty(handle, block->buffer);
    return ++leaf->entry_count < QUOTA_LEAF_ENTRIES ? 0 : unlist_full_leaf(handle, file, leaf);
}

/* From the top down, so that running out of space leaves a sound tree with an empty branch. */
int quota_file_add(struct handle *handle, struct quota_file *file, uint32_t id)
{
    struct quota_block node;
    unsigned level;
    int err = descend(file, id, &node, &level);
    for (; !err && level < QUOTA_TREE_LEVELS; level++) {
        struct quota_block child;
        err = level + 1 < QUOTA_TREE_LEVELS ? new_block(handle, file, &child)
                                            : add_to_leaf(handle, file, id, &child);
        if (!err) {
            *child_for(&node, level, id) = child.number;
            journal_dirty(handle, node.buffer);
        }
        put_block(file, &node);
        node = child;
    }
    put_block(file, &node);
    return err;
}
