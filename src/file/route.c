#include "file/route.h"

static size_t small_pages(const struct volume *volume)
{
    return SMALL_SYNC_BYTES >> volume->geometry.block_shift;
}

static struct dirty_survey survey(struct inode *inode)
{
    return pages_survey(inode->volume->cache, &inode->pages, small_pages(inode->volume) + 1);
}

bool file_has_backlog(struct inode *inode)
{
    return survey(inode).pages > small_pages(inode->volume);
}

bool sync_is_small(struct inode *inode, tid_t tid)
{
    struct volume *volume = inode->volume;
    struct dirty_survey dirty = survey(inode);
    if (dirty.pages > 0)
        return dirty.pages <= small_pages(volume);
    return !journal_is_committed(volume->journal, tid) ||
           !device_is_flushed(volume->device, inode->flush_ticket);
}

enum route route_choose(const struct flusher *flusher, struct inode *inode,
                        enum writeback_reason reason)
{
    if (flusher->policy.logs_all_data)
        return ROUTE_LOG;
    bool is_sync = reason == WRITEBACK_FOR_FSYNC || reason == WRITEBACK_FOR_FDATASYNC;
    if (!is_sync || !flusher->policy.syncs_in_one_write)
        return ROUTE_HOME;

    struct volume *volume = inode->volume;
    struct dirty_survey dirty = survey(inode);
    /* Earlier writes need a FLUSH in any case, which then covers these too. */
    if (dirty.pages > small_pages(volume) || dirty.has_writeback ||
        !device_is_flushed(volume->device, inode->flush_ticket))
        return ROUTE_HOME;

    bool needs_commit = reason == WRITEBACK_FOR_FSYNC || dirty.reserved.tree_blocks > 0 ||
                        inode->size != inode->record.disk_size;
    if (needs_commit)
        return ROUTE_LOG;
    return dirty.runs == 1 ? ROUTE_HOME_FUA : ROUTE_HOME;
}
