#include "dir/links.h"

#include "inode/expand.h"

/* An indexed directory with too many subdirectories to count. */
#define LINKS_UNCOUNTED 1

void count_subdirectory(struct inode *dir, int change)
{
    ASSERT_INODE_EXCLUSIVE(dir);
    uint16_t *links = &dir->record.links;
    if (change > 0 && *links != LINKS_UNCOUNTED)
        *links = *links < EXT2_LINK_MAX ? *links + 1 : LINKS_UNCOUNTED;
    if (change < 0 && *links > 2)
        --*links;
}

void survey_if_last_link(struct inode *inode, struct holdings *holdings)
{
    if (S_ISDIR(inode->type) || inode->record.links == 1)
        holdings_survey(inode, holdings);
}

int drop_link(struct handle *handle, struct inode *inode, const struct holdings *holdings)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    inode->record.links = S_ISDIR(inode->type) ? 0 : inode->record.links - 1;
    inode->record.ctime = inode_now(inode);
    int err = inode_store(handle, inode);
    if (err || inode->record.links > 0)
        return err;
    inode->table->last_unlink_ns = monotonic_ns();
    return ghost_make(handle, inode, holdings);
}

int remove_link(struct dir_spot *spot, struct inode *victim)
{
    struct inode *dir = spot->dir;
    inode_expand(dir, SPACE_USER);
    inode_expand(victim, SPACE_USER);
    struct holdings holdings = {0};
    survey_if_last_link(victim, &holdings);
    struct handle handle;
    int err = journal_start(dir->volume->journal,
                            DIR_EDIT_CREDITS + holdings.credits + 2 * INODE_STORE_CREDITS, &handle);
    if (!err && (err = dir_remove(&handle, spot))) {
        journal_stop(&handle, err);
    } else if (!err) {
        count_subdirectory(dir, -S_ISDIR(victim->type));
        inode_touch_contents(dir);
        err = inode_store_and_stop(&handle, dir, drop_link(&handle, victim, &holdings));
    }
    holdings_free(&holdings);
    return err;
}

int node_finish(struct handle *handle, struct inode *inode, bool has_name, int result)
{
    if (!inode)
        return result;
    if (has_name)
        inode->record.links = S_ISDIR(inode->type) ? 2 : 1;
    int err = inode_store(handle, inode);
    if (!err && !has_name) {
        /* This needs no credits: the handle has just taken all that the inode holds. */
        struct holdings holdings;
        holdings_survey(inode, &holdings);
        err = ghost_make(handle, inode, &holdings);
        holdings_free(&holdings);
    }
    inode->is_being_made = false;
    return err ? err : result;
}
