#include "inode/inline.h"

static struct xattr_key data_key(void)
{
    return (struct xattr_key){XATTR_SPACE_SYSTEM, name_of("data")};
}

int inline_read(struct inode *inode, struct page **contents)
{
    struct cache *cache = inode->volume->cache;
    uint8_t *rest = NULL;
    size_t rest_bytes = 0;
    *contents = NULL;
    int err = xattr_get(inode, data_key(), &rest, &rest_bytes);
    if (err == -ENODATA || rest_bytes > cache->page_bytes - INODE_ROOT_BYTES ||
        (S_ISDIR(inode->type) && !err && inode->size != INODE_ROOT_BYTES + rest_bytes))
        err = inode_damaged(inode, "bad inline data");
    if (!err) {
        *contents = page_alloc(cache);
        uint8_t *data = memset((*contents)->data, 0, cache->page_bytes);
        memcpy(mempcpy(data, inode->record.root, INODE_ROOT_BYTES), rest, rest_bytes);
    }
    free(rest);
    return err;
}

int inline_write(struct handle *handle, struct inode *inode, const uint8_t *contents, size_t bytes)
{
    uint8_t *old_rest = NULL;
    struct xattr_change rest = {
        .key = data_key(), .value = contents + INODE_ROOT_BYTES, .space_class = SPACE_POOL};
    inode->map.has_changed = handle->has_changes = true;
    int err = xattr_get(inode, rest.key, &old_rest, &rest.bytes);
    free(old_rest);
    if (err)
        return err;
    rest.bytes = min_u64(rest.bytes, max_u64(bytes, INODE_ROOT_BYTES) - INODE_ROOT_BYTES);
    memcpy(inode->record.root, contents, INODE_ROOT_BYTES);
    return xattr_apply(handle, inode, &rest);
}

int inline_end(struct handle *handle, struct inode *inode, enum space_class space_class,
               uint64_t *pblk)
{
    struct inode_record before = inode->record;
    inode_start_map(inode);
    struct extent done = {0};
    int err = pblk ? map_fill(handle, &inode->map,
                              &(struct fill){FILL_WRITTEN, 0, 1, 0, space_class}, &done)
                   : 0;
    if (err) {
        map_reset(&inode->map, MAP_NONE);
        memcpy(inode->record.root, before.root, sizeof(before.root));
        inode->record.flags = before.flags;
        return err;
    }
    if (pblk)
        *pblk = done.pblk;
    inode->map.has_changed = handle->has_changes = true;
    return xattr_apply(handle, inode,
                       &(struct xattr_change){.key = data_key(), .space_class = SPACE_POOL});
}
