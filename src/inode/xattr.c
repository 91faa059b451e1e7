#include "inode/xattr.h"

#include "inode/xattr_values.h"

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

static int copy_value(struct inode *inode, const struct xattr *xattr, uint8_t **value)
{
    if (xattr->value_bytes > XATTR_SIZE_MAX)
        return -E2BIG;
    uint8_t *copy = must_alloc(xattr->value_bytes);
    int err = xattr->value_ino ? xattr_value_read(inode, xattr, copy) : 0;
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

int xattr_leave_shared_block(struct handle *handle, struct inode *inode, bool *has_left)
{
    struct page *buffer;
    int err = read_block(inode, &buffer);
    if (err)
        return err;
    lock_exclusive(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    uint32_t *references = xattr_block_references(buffer->data);
    *has_left = *references > 1;
    if (*has_left) {
        --*references;
        seal_block(handle, inode->volume, buffer);
        map_charge(&inode->map, -(int64_t)blocks_per_cluster(&inode->volume->geometry));
        inode->record.xattr_pblk = 0;
    }
    unlock(&inode->table->xattr_block_lock, RANK_XATTR_BLOCK);
    page_put(inode->volume->cache, buffer);
    return 0;
}

static int free_own_block(struct handle *handle, struct inode *inode)
{
    int err = map_free_range(handle, &inode->map, inode->record.xattr_pblk, 1);
    if (!err) {
        journal_forget(handle, inode->record.xattr_pblk);
        inode->record.xattr_pblk = 0;
    }
    return err;
}

static int add_block_references(struct handle *handle, struct inode *inode,
                                const struct xattr_list *list, int change)
{
    int err = 0;
    for (size_t i = 0; !err && i < list->count; i++)
        if (xattr_block_names_inode(&list->items[i]))
            err = xattr_value_add_references(handle, inode, &list->items[i], change);
    return err;
}

/* The inode keeps its references to the block's values, which are new ones if the block stays. */
int xattr_release_block(struct handle *handle, struct inode *inode)
{
    if (!inode->record.xattr_pblk)
        return 0;
    struct xattr_set set = {0};
    bool is_kept = false;
    int err = inode->volume->geometry.has_xattr_inodes ? xattr_set_load(inode, &set) : 0;
    /* First, since the block's other inodes may let go of it at any moment. */
    if (!err)
        err = add_block_references(handle, inode, &set.list, 1);
    if (!err)
        err = xattr_leave_shared_block(handle, inode, &is_kept);
    if (!err && !is_kept)
        err = free_own_block(handle, inode);
    if (!err && !is_kept)
        err = add_block_references(handle, inode, &set.list, -1);
    xattr_set_free(&set);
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

/* The new entry is the last. False if there is no room for it. */
static bool find_place(struct xattr_set *set, uint32_t block_bytes)
{
    struct xattr *added = &set->list.items[set->list.count - 1];
    added->place = XATTR_IN_INODE;
    if (xattr_area_fits(&set->list, XATTR_IN_INODE, set->spare_bytes))
        return true;
    added->place = XATTR_IN_BLOCK;
    return xattr_area_fits(&set->list, XATTR_IN_BLOCK, block_bytes);
}

static int add_to_set(struct handle *handle, struct inode *inode, struct xattr_set *set,
                      const struct xattr_change *change, struct xattr *added)
{
    const struct geometry *geometry = &inode->volume->geometry;
    xattr_list_add(
        &set->list,
        &(struct xattr){.key = change->key, .value = change->value, .value_bytes = change->bytes});
    struct xattr *entry = &set->list.items[set->list.count - 1];
    int err = find_place(set, geometry->block_bytes) ? 0 : -ENOSPC;
    if (err && geometry->has_xattr_inodes && change->bytes > 0) {
        entry->value_ino = UINT32_MAX; /* any will do for measuring */
        if (find_place(set, geometry->block_bytes))
            err = xattr_value_store(handle, inode, entry, change->space_class);
    }
    if (!err)
        *added = *entry;
    return err;
}

static int take_from_set(struct xattr_set *set, const struct xattr_change *change,
                         struct xattr *taken)
{
    struct xattr *old = xattr_list_find(&set->list, change->key);
    if (!old)
        return change->flags & XATTR_REPLACE ? -ENODATA : 0;
    if (change->flags & XATTR_CREATE)
        return -EEXIST;
    *taken = *old;
    *old = set->list.items[--set->list.count];
    return 0;
}

int xattr_apply(struct handle *handle, struct inode *inode, const struct xattr_change *change)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    struct xattr_set set;
    struct xattr old = {.place = XATTR_IN_INODE};
    struct xattr added = {.place = XATTR_IN_INODE};
    int err = xattr_set_load(inode, &set);
    if (!err)
        err = take_from_set(&set, change, &old);
    if (!err && change->value)
        err = add_to_set(handle, inode, &set, change, &added);
    /* The block first: it is the part that can run out of space. */
    if (!err && (old.place == XATTR_IN_BLOCK || added.place == XATTR_IN_BLOCK))
        err = xattr_store_block(handle, inode, &set.list, change->space_class);
    if (!err)
        err = store_in_inode(handle, inode, &set.list);
    if (!err && change->value)
        volume_need_xattrs(handle, inode->volume);
    const struct xattr *unused = err ? &added : &old;
    int remove_err = unused->value_ino ? xattr_value_remove(handle, inode, unused) : 0;
    xattr_set_free(&set);
    if (change->key.space == XATTR_SPACE_SECURITY)
        inode->lacks_capability = false;
    return remove_err ? remove_err : err;
}
