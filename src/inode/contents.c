#include "inode/contents.h"

enum {
    MAX_GROWING_ROOM = 256
};

int contents_read(struct inode *inode, uint32_t lblk, const struct buffer_type *type,
                  struct page **buffer)
{
    *buffer = NULL;
    struct extent run = {.state = EXTENT_HOLE};
    bool is_inside = (uint64_t)lblk << inode->volume->geometry.block_shift < inode->size;
    int err = is_inside ? map_lookup(&inode->map, lblk, &run) : 0;
    if (err)
        return err;
    if (run.state != EXTENT_WRITTEN)
        return inode_damaged(inode, "a block that it needs is missing");
    return volume_read(inode->volume, run.pblk, type, buffer);
}

int contents_add(struct handle *handle, struct inode *inode, uint32_t lblk, enum block_kind kind,
                 enum space_class reach, struct page **buffer)
{
    struct fill fill = {FILL_WRITTEN, lblk, 1, min_u64(lblk, MAX_GROWING_ROOM), reach};
    struct extent done;
    int err = map_fill(handle, &inode->map, &fill, &done);
    if (!err)
        *buffer = buffer_create(inode->volume->cache, done.pblk, buffer_kind(kind, inode->ino));
    return err;
}

int symlink_write(struct handle *handle, struct inode *inode, const char *target,
                  enum space_class reach)
{
    if (!inode->has_map) {
        memcpy(inode->record.root, target, inode->size);
        return 0;
    }
    struct page *buffer;
    int err = contents_add(handle, inode, 0, KIND_SYMLINK, reach, &buffer);
    if (err)
        return err;
    memcpy(buffer->data, target, inode->size);
    journal_dirty(handle, buffer);
    page_put(inode->volume->cache, buffer);
    return 0;
}

int symlink_read(struct inode *inode, char **target)
{
    if (inode->size == 0 || inode->size >= inode->volume->geometry.block_bytes)
        return inode_damaged(inode, "bad symlink length");
    struct page *buffer = NULL;
    if (inode->has_map) {
        struct buffer_type type = {.kind = buffer_kind(KIND_SYMLINK, inode->ino)};
        int err = contents_read(inode, 0, &type, &buffer);
        if (err)
            return err;
    }
    *target = memcpy(must_zalloc(inode->size + 1), buffer ? buffer->data : inode->record.root,
                     inode->size);
    page_put(inode->volume->cache, buffer);
    return 0;
}
