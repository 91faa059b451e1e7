/* Giving back an inode's blocks, and the inode itself. */
#include "inode/orphan.h"
#include "inode/xattr.h"

#define FINAL_CREDITS (XATTR_CREDITS + ORPHAN_CREDITS + INODE_ALLOC_CREDITS)

int inode_free_blocks(struct handle *handle, struct inode *inode, uint32_t first, uint32_t end)
{
    int err = 0;
    while (!err && first < end) {
        err = inode_renew(handle, inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_free(handle, &inode->map, &first, end, !S_ISREG(inode->type));
    }
    return err;
}

static int mark_deleted(struct handle *handle, struct inode *inode)
{
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    /* A smaller value would look like a link in the orphan list. */
    ((struct ext2_inode *)slot.bytes)->i_dtime =
        max_u64((uint32_t)wall_clock().tv_sec, inode->volume->geometry.inode_count);
    inode_slot_close(handle, inode, &slot);
    inode->record.disk_size = 0;
    return inode_store(handle, inode);
}

int inode_delete(struct inode *inode)
{
    struct handle handle;
    int err = journal_start(inode->volume->journal, MAP_STEP_CREDITS * 2, &handle);
    if (err)
        return err;
    if (inode->map.kind != MAP_NONE)
        err = inode_free_blocks(&handle, inode, 0, LBLK_END);
    if (!err)
        err = inode_renew(&handle, inode, FINAL_CREDITS);
    if (!err)
        err = xattr_release_block(&handle, inode);
    if (!err)
        err = orphan_remove(&handle, inode);
    if (!err)
        err = mark_deleted(&handle, inode);
    if (err)
        return inode_store_and_stop(&handle, inode, err);

    /* First, since the number can be handed out the moment that it is free. */
    inode_unhash(inode);
    return journal_stop(
        &handle, inode_number_free(&handle, inode->volume, inode->ino, S_ISDIR(inode->type)));
}
