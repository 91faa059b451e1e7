#include "inode/expand.h"

#include "inode/xattr.h"

static bool may_move(const struct xattr *xattr)
{
    /* Inline data is of no use in a block. */
    return xattr->place == XATTR_IN_INODE && xattr->key.space != XATTR_SPACE_SYSTEM;
}

static bool fits_in_block(struct xattr_list *list, struct xattr *xattr, size_t block_bytes)
{
    xattr->place = XATTR_IN_BLOCK;
    bool fits = xattr_area_fits(list, XATTR_IN_BLOCK, block_bytes);
    xattr->place = XATTR_IN_INODE;
    return fits;
}

/* Assigns xattrs to the block, the smallest first, until the rest fit in `spare_bytes`. */
static int make_way(struct xattr_list *list, size_t spare_bytes, size_t block_bytes,
                    bool *touches_block)
{
    while (!xattr_area_fits(list, XATTR_IN_INODE, spare_bytes)) {
        struct xattr *smallest = NULL;
        for (struct xattr *xattr = list->items; xattr < list->items + list->count; xattr++)
            if (may_move(xattr) && fits_in_block(list, xattr, block_bytes) &&
                (!smallest || xattr->value_bytes < smallest->value_bytes))
                smallest = xattr;
        if (!smallest)
            return -ENOSPC;
        smallest->place = XATTR_IN_BLOCK;
        *touches_block = true;
    }
    return 0;
}

static int rewrite_slot(struct handle *handle, struct inode *inode, uint16_t extra_bytes,
                        struct xattr_list *list)
{
    const struct geometry *geometry = &inode->volume->geometry;
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    inode_slot_expand(geometry, slot.bytes, extra_bytes);
    size_t spare_bytes;
    uint8_t *spare = inode_slot_spare(geometry, slot.bytes, &spare_bytes);
    xattr_area_pack(list, XATTR_IN_INODE, spare, spare_bytes);
    inode->record.extra_bytes = extra_bytes;
    inode->record.birth = inode_slot_birth(geometry, slot.bytes);
    inode_slot_close(handle, inode, &slot);
    return 0;
}

static int expand_to(struct inode *inode, uint16_t extra_bytes, enum space_class space_class)
{
    struct volume *volume = inode->volume;
    const struct geometry *geometry = &volume->geometry;
    size_t spare_bytes = geometry->inode_bytes - EXT2_GOOD_OLD_INODE_SIZE - extra_bytes;
    /* In a replay of fast commits the bitmaps do not say yet which blocks are free. */
    size_t block_bytes = volume->is_replaying ? 0 : geometry->block_bytes;
    bool touches_block = false;
    struct xattr_set set;
    struct handle handle;
    int err = xattr_set_load(inode, &set);
    if (!err)
        err = make_way(&set.list, spare_bytes, block_bytes, &touches_block);
    if (!err)
        err = journal_start(volume->journal, xattr_credits(inode, 0), &handle);
    if (!err) {
        if (touches_block)
            err = xattr_store_block(&handle, inode, &set.list, space_class);
        if (!err)
            err = rewrite_slot(&handle, inode, extra_bytes, &set.list);
        err = inode_store_and_stop(&handle, inode, err);
    }
    xattr_set_free(&set);
    return err;
}

void inode_expand(struct inode *inode, enum space_class space_class)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint16_t present = inode->record.extra_bytes;
    if (present < geometry->wanted_extra_bytes &&
        expand_to(inode, geometry->wanted_extra_bytes, space_class) == -ENOSPC &&
        present < geometry->least_extra_bytes)
        expand_to(inode, geometry->least_extra_bytes, space_class);
}
