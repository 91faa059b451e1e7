/* The contents of regular files. Every call may suspend. */
#pragma once

#include "file/writeback.h"

#include <sys/uio.h>

#define MAX_READ_BYTES MIB

/* Receives a read's bytes, while their pages are pinned. */
typedef void read_sink(void *context, const struct iovec *pieces, size_t count);

/* These take the inode's lock themselves. `sink` is called once, and only on success. */
int file_read(struct flusher *flusher, struct inode *inode, uint64_t offset, size_t bytes,
              read_sink *sink, void *context);
/* SEEK_DATA or SEEK_HOLE. */
int file_seek(struct flusher *flusher, struct inode *inode, int whence, uint64_t *offset);
/* For directories too. Write errors are left for file_take_write_error(). */
int file_sync(struct flusher *flusher, struct inode *inode, bool data_only);

/* Each open file is told once of each failure, and one that nobody was told of awaits the next. */
unsigned file_write_error_cursor(struct inode *inode);
int file_take_write_error(struct inode *inode, atomic_uint *cursor);

/* The rest need the inode locked exclusively. */

struct file_write {
    uint64_t offset;
    const uint8_t *data;
    size_t bytes;
    enum space_class reach;
};

/* Copies into the cache and reserves space. Moves `write` past what it took, even on failure. */
int file_write(struct flusher *flusher, struct inode *inode, struct file_write *write);
int file_truncate(struct flusher *flusher, struct inode *inode, uint64_t size);
/* `mode` is that of fallocate(2). */
int file_allocate(struct flusher *flusher, struct inode *inode, int mode, uint64_t offset,
                  uint64_t bytes, enum space_class reach);

/* Zeroes [from, to), within one block, in the cache. Says if the disk may show other bytes. */
int file_zero_within_block(struct flusher *flusher, struct inode *inode, uint64_t from, uint64_t to,
                           bool *disk_is_stale);

/* inline.c. The first needs the lock only shared, and a range within the file. */
int file_read_inline(struct inode *inode, uint64_t offset, size_t bytes, read_sink *sink,
                     void *context);
int file_shrink_inline(struct inode *inode, uint64_t size);
/* Does nothing to a file that has a map. */
int file_end_inline(struct inode *inode, bool keeps_contents, enum space_class reach);
