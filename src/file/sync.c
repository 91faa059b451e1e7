/* fsync, and the reporting of writes that failed behind the writer's back. */
#include "file/file.h"

int file_sync(struct inode *inode, bool data_only)
{
    struct volume *volume = inode->volume;
    writeback_range(inode, 0, LBLK_END, data_only ? WRITEBACK_FOR_FDATASYNC : WRITEBACK_FOR_FSYNC);

    /* No lock is held from here on. The commit's log blocks go out while the data is in flight. */
    int err = journal_commit(volume->journal, data_only ? inode->datasync_tid : inode->sync_tid);
    pages_wait_writeback(&inode->pages, 0, LBLK_END);
    /* Sends nothing if a FLUSH has followed the last write in place, or that had FUA. */
    if (!err)
        err = in_flight_flush(volume, inode->flush_ticket);
    return !err && journal_is_aborted(volume->journal) ? -EIO : err;
}

unsigned file_write_error_cursor(struct inode *inode)
{
    return as_file(inode)->reported_write_errors;
}

int file_take_write_error(struct inode *inode, atomic_uint *cursor)
{
    unsigned errors = as_file(inode)->write_errors;
    if (atomic_exchange(cursor, errors) == errors)
        return 0;
    as_file(inode)->reported_write_errors = errors;
    return -EIO;
}
