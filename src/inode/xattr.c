#include "inode/xattr.h"

#include "inode/contents.h"

#include <linux/limits.h>
#include <sys/xattr.h>

static const char *verify_block(const void *context, uint64_t pblk, uint8_t *block)
{
    return xattr_block_verify(context, pblk, block);
}

static uint64_t block_kind(const struct volume *volume, uint64_t pblk)
{
    return buffer_kind(KIND_XATTRS, group_of_block(&volume->geometry, pblk));
}

/* Whoever looks at a block's bytes holds the table's xattr_block_lock: it may be shared. */
static int read_block(struct inode *inode, struct page **buffer)
{
    struct volume *volume = inode->volume;
    uint64_t pblk = inode->record.xattr_pblk;
    struct buffer_type type = {
        .kind = block_kind(volume, pblk), .verify = verify_block, .context = &volume->geometry};
    return volume_read(volume, pblk, &type, buffer);
}

static int copy_block(struct inode *inode, uint8_t *copy)
{
    struct page *buffer;
    int err = read_block(inode, &buffer);
    if (err)
        return err;
    lock_shared(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    memcpy(copy, buffer->data, inode->volume->geometry.block_bytes);
    unlock(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    page_put(inode->volume->cache, buffer);
    return 0;
}

int xattr_set_load(struct inode *inode, struct xattr_set *set)
{
    const struct geometry *geometry = &inode->volume->geometry;
    *set = (struct xattr_set){.bytes = must_alloc(geometry->inode_bytes + geometry->block_bytes)};
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    const uint8_t *spare = inode_slot_spare(geometry, slot.bytes, &set->spare_bytes);
    memcpy(set->bytes, spare, set->spare_bytes);
    inode_slot_close(NULL, inode, &slot);

    const char *problem =
        xattr_area_parse(geometry, set->bytes, set->spare_bytes, XATTR_IN_INODE, &set->list);
    if (problem)
        return inode_damaged(inode, problem);
    if (!inode->record.xattr_pblk)
        return 0;
    uint8_t *copy = set->bytes + geometry->inode_bytes;
    err = copy_block(inode, copy);
    if (!err)
        xattr_area_parse(geometry, copy, geometry->block_bytes, XATTR_IN_BLOCK, &set->list);
    return err;
}

void xattr_set_free(struct xattr_set *set)
{
    free(set->list.items);
    free(set->bytes);
}

static int copy_blocks(struct inode *holder, uint8_t *value)
{
    struct cache *cache = holder->volume->cache;
    struct buffer_type type = {.kind = buffer_kind(KIND_XATTR_VALUE, holder->ino)};
    for (size_t at = 0; at < holder->size; at += cache->page_bytes) {
        struct page *buffer;
        int err = contents_read(holder, at / cache->page_bytes, &type, &buffer);
        if (err)
            return err;
        memcpy(value + at, buffer->data, min_u64(holder->size - at, cache->page_bytes));
        page_put(cache, buffer);
    }
    return 0;
}

/* Such volumes are read-only, so the value's inode needs no lock. */
static int read_from_inode(struct inode *inode, const struct xattr *xattr, uint8_t *value)
{
    struct inode *holder;
    int err = inode_get(inode->table, xattr->value_ino, INODE_OF_XATTR, &holder);
    if (err)
        return err;
    bool fits = holder->size == xattr->value_bytes && (holder->record.flags & EXT4_EA_INODE_FL);
    err = fits ? copy_blocks(holder, value) : inode_damaged(inode, "bad xattr value");
    inode_put(holder);
    return err;
}

static int copy_value(struct inode *inode, const struct xattr *xattr, uint8_t **value)
{
    if (xattr->value_bytes > XATTR_SIZE_MAX)
        return -E2BIG;
    uint8_t *copy = must_alloc(xattr->value_bytes);
    int err = xattr->value_ino ? read_from_inode(inode, xattr, copy) : 0;
    if (err)
        free(copy);
    else
        *value = xattr->value_ino ? copy : memcpy(copy, xattr->value, xattr->value_bytes);
    return err;
}

int xattr_get(struct inode *inode, struct xattr_key key, uint8_t **value, size_t *bytes)
{
    struct xattr_set set;
    int err = xattr_set_load(inode, &set);
    const struct xattr *found = err ? NULL : xattr_list_find(&set.list, key);
    if (!err)
        err = found ? copy_value(inode, found, value) : -ENODATA;
    if (!err)
        *bytes = found->value_bytes;
    xattr_set_free(&set);
    return err;
}

static void seal_block(struct handle *handle, struct volume *volume, struct page *buffer)
{
    xattr_block_seal(&volume->geometry, buffer->index, buffer->data);
    journal_dirty(handle, buffer);
}

int xattr_release_block(struct handle *handle, struct inode *inode)
{
    struct volume *volume = inode->volume;
    if (!inode->record.xattr_pblk)
        return 0;
    struct page *buffer;
    int err = read_block(inode, &buffer);
    if (err)
        return err;
    lock_exclusive(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    uint32_t *references = xattr_block_references(buffer->data);
    if (*references > 1) {
        --*references;
        seal_block(handle, volume, buffer);
    } else if (!(err = map_free_range(handle, &inode->map, buffer->index, 1))) {
        journal_forget(handle, buffer->index);
    }
    unlock(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    page_put(volume->cache, buffer);
    if (!err) {
        inode->record.xattr_pblk = 0;
        map_charge(&inode->map, -1);
    }
    return err;
}

/* We never make a block shared, so one that is ours alone stays so. */
static int read_unshared_block(struct inode *inode, struct page **buffer)
{
    *buffer = NULL;
    int err = inode->record.xattr_pblk ? read_block(inode, buffer) : 0;
    if (!*buffer)
        return err;
    lock_shared(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    bool is_shared = *xattr_block_references((*buffer)->data) > 1;
    unlock(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    if (is_shared) {
        page_put(inode->volume->cache, *buffer);
        *buffer = NULL;
    }
    return 0;
}

static int replace_block(struct handle *handle, struct inode *inode, enum space_class space_class,
                         struct page **buffer)
{
    struct volume *volume = inode->volume;
    struct block_request request = {.group = group_of_inode(&volume->geometry, inode->ino),
                                    .count = 1,
                                    .space_class = space_class};
    struct block_range given;
    int err = map_allocate_range(handle, &inode->map, &request, &given);
    if (!err)
        err = xattr_release_block(handle, inode);
    if (err)
        return err;
    inode->record.xattr_pblk = given.first;
    map_charge(&inode->map, 1);
    *buffer = buffer_create(volume->cache, given.first, block_kind(volume, given.first));
    return 0;
}

int xattr_unshare_block(struct handle *handle, struct inode *inode)
{
    struct cache *cache = inode->volume->cache;
    struct page *own;
    int err = read_unshared_block(inode, &own);
    if (!err && !own && inode->record.xattr_pblk) {
        struct page *copy = page_alloc(cache);
        err = copy_block(inode, copy->data);
        if (!err)
            err = replace_block(handle, inode, SPACE_POOL, &own);
        if (!err) {
            *xattr_block_references(memcpy(own->data, copy->data, cache->page_bytes)) = 1;
            seal_block(handle, inode->volume, own);
        }
        page_put(cache, copy);
    }
    page_put(cache, own);
    return err;
}

int xattr_store_block(struct handle *handle, struct inode *inode, struct xattr_list *list,
                      enum space_class space_class)
{
    bool is_needed = !xattr_area_fits(list, XATTR_IN_BLOCK, 0);
    if (!is_needed)
        return xattr_release_block(handle, inode);
    struct page *buffer;
    int err = read_unshared_block(inode, &buffer);
    if (!err && !buffer)
        err = replace_block(handle, inode, space_class, &buffer);
    if (err)
        return err;
    volume_need_xattrs(handle, inode->volume);
    xattr_area_pack(list, XATTR_IN_BLOCK, buffer->data, inode->volume->geometry.block_bytes);
    seal_block(handle, inode->volume, buffer);
    page_put(inode->volume->cache, buffer);
    return 0;
}

static int store_in_inode(struct handle *handle, struct inode *inode, struct xattr_list *list)
{
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    size_t bytes;
    uint8_t *spare = inode_slot_spare(&inode->volume->geometry, slot.bytes, &bytes);
    xattr_area_pack(list, XATTR_IN_INODE, spare, bytes);
    inode_slot_close(handle, inode, &slot);
    return 0;
}

/* Changes the list, and says whether the block is affected. */
static int edit_set(struct xattr_set *set, const struct xattr_change *change, uint32_t block_bytes,
                    bool *touches_block)
{
    struct xattr_list *list = &set->list;
    struct xattr *old = xattr_list_find(list, change->key);
    if (old && (change->flags & XATTR_CREATE))
        return -EEXIST;
    if (!old && (change->flags & XATTR_REPLACE))
        return -ENODATA;
    *touches_block = old && old->place == XATTR_IN_BLOCK;
    if (old)
        *old = list->items[--list->count];
    if (!change->value)
        return 0;

    xattr_list_add(list,
                   &(struct xattr){change->key, change->value, change->bytes, XATTR_IN_INODE, 0});
    if (xattr_area_fits(list, XATTR_IN_INODE, set->spare_bytes))
        return 0;
    list->items[list->count - 1].place = XATTR_IN_BLOCK;
    *touches_block = true;
    return xattr_area_fits(list, XATTR_IN_BLOCK, block_bytes) ? 0 : -ENOSPC;
}

int xattr_apply(struct handle *handle, struct inode *inode, const struct xattr_change *change)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    const struct geometry *geometry = &inode->volume->geometry;
    struct xattr_set set;
    bool touches_block = false;
    int err = xattr_set_load(inode, &set);
    if (!err)
        err = edit_set(&set, change, geometry->block_bytes, &touches_block);
    /* The block first: it is the part that can run out of space. */
    if (!err && touches_block)
        err = xattr_store_block(handle, inode, &set.list, change->space_class);
    if (!err)
        err = store_in_inode(handle, inode, &set.list);
    if (!err && change->value)
        volume_need_xattrs(handle, inode->volume);
    xattr_set_free(&set);
    if (change->key.space == XATTR_SPACE_SECURITY)
        inode->lacks_capability = false;
    return err;
}
