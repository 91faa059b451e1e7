#include "inode/contents.h"

#include "format/locked_name.h"
#include "inode/inline.h"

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
                 enum space_class space_class, struct page **buffer)
{
    struct fill fill = {FILL_WRITTEN, lblk, 1, min_u64(lblk, MAX_GROWING_ROOM), space_class};
    struct extent done;
    int err = map_fill(handle, &inode->map, &fill, &done);
    if (!err)
        *buffer = buffer_create(inode->volume->cache, done.pblk, buffer_kind(kind, inode->ino));
    return err;
}

int symlink_write(struct handle *handle, struct inode *inode, const char *target,
                  enum space_class space_class)
{
    if (inode->map.kind == MAP_NONE) {
        memcpy(inode->record.root, target, inode->size);
        return 0;
    }
    struct page *buffer;
    int err = contents_add(handle, inode, 0, KIND_SYMLINK, space_class, &buffer);
    if (err)
        return err;
    memcpy(buffer->data, target, inode->size);
    journal_dirty(handle, buffer);
    page_put(inode->volume->cache, buffer);
    return 0;
}

/* An encrypted target is stored after its 16-bit length. */
static struct name encrypted_target(struct name stored)
{
    size_t room = stored.length - min_u64(stored.length, sizeof(uint16_t));
    return (struct name){stored.text + sizeof(uint16_t),
                         min_u64(*(const uint16_t *)stored.text, room)};
}

int symlink_read(struct inode *inode, char **target)
{
    if (inode->size == 0 || inode->size >= inode->volume->geometry.block_bytes)
        return inode_damaged(inode, "bad symlink length");
    struct page *buffer = NULL;
    if (inode_is_inline(inode)) {
        int err = inline_read(inode, &buffer);
        if (err)
            return err;
    } else if (inode->map.kind != MAP_NONE) {
        struct buffer_type type = {.kind = buffer_kind(KIND_SYMLINK, inode->ino)};
        int err = contents_read(inode, 0, &type, &buffer);
        if (err)
            return err;
    }
    struct name stored = {(char *)(buffer ? buffer->data : inode->record.root), inode->size};
    char text[EXT2_NAME_LEN];
    if (inode->record.flags & EXT4_ENCRYPT_FL)
        stored = locked_name_encode(encrypted_target(stored), (struct name_hash){0}, text);
    *target = memcpy(must_zalloc(stored.length + 1), stored.text, stored.length);
    page_put(inode->volume->cache, buffer);
    return 0;
}
