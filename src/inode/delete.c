/* Giving back an inode's blocks, and an orphan itself. */
#include "inode/orphan.h"
#include "inode/xattr.h"

#define FINAL_CREDITS (XATTR_CREDITS + ORPHAN_CREDITS + INODE_ALLOC_CREDITS)

int inode_free_blocks(struct handle *handle, struct inode *inode, uint32_t *first, uint32_t end)
{
    int err = 0;
    for (unsigned step = 0; !err && *first < end && step < STEPS_PER_TURN; step++) {
        err = inode_renew(handle, inode, MAP_STEP_CREDITS);
        if (!err)
            err = map_free(handle, &inode->map, first, end, inode_holds_metadata(inode));
    }
    return err;
}

static int free_all_blocks(struct inode *inode)
{
    int err = 0;
    for (uint32_t next = 0; !err && next < LBLK_END; fiber_yield()) {
        struct handle handle;
        err = journal_start(inode->volume->journal, MAP_STEP_CREDITS * 2, &handle);
        if (!err)
            err = inode_store_and_stop(&handle, inode,
                                       inode_free_blocks(&handle, inode, &next, LBLK_END));
    }
    return err;
}

int inode_delete(struct inode *inode)
{
    struct handle handle;
    int err = inode->map.kind == MAP_NONE ? 0 : free_all_blocks(inode);
    if (!err)
        err = xattr_remove_value_inodes(inode);
    if (!err)
        err = journal_start(inode->volume->journal, FINAL_CREDITS + INODE_STORE_CREDITS, &handle);
    if (err)
        return err;
    err = xattr_release_block(&handle, inode);
    if (!err)
        err = orphan_remove(&handle, inode);
    if (!err)
        err = inode_mark_deleted(&handle, inode);
    if (err)
        return inode_store_and_stop(&handle, inode, err);

    /* First, since the number can be handed out the moment that it is free. */
    inode_unhash(inode);
    return journal_stop(
        &handle, inode_number_free(&handle, inode->volume, inode->ino, S_ISDIR(inode->type)));
}
