/* The contents of regular files. Every call may suspend. state.h has the locks. */
#pragma once

#include "file/client_cache.h"
#include "file/flusher.h"
#include "file/range_lock.h"

struct verity_tree;

struct file_read {
    uint64_t offset;
    size_t bytes;
    read_sink *sink; /* called once, and only on success */
    void *context;
    struct client_cache *client; /* the cache that will keep the bytes, or NULL */
    uint8_t *direct_buffer;      /* for O_DIRECT, or NULL: page-aligned, with room for `bytes` */
    const struct verity_tree *verity; /* what the bytes must match, or NULL */
};

/* These take their locks themselves. */
int file_read(struct inode *inode, const struct file_read *request);
/* SEEK_DATA or SEEK_HOLE. A hole that the client may have stored to counts as data. */
int file_seek(struct inode *inode, const struct client_cache *client, int whence, uint64_t *offset);

struct file_run {
    bool is_data;
    uint64_t bytes;
};

/* Shortens `run->bytes` to a stretch that is all data or all hole, and lies within the file. */
int file_measure_run(struct inode *inode, uint64_t offset, struct file_run *run);
/* For directories too. Write errors are left for file_take_write_error(). */
int file_sync(struct inode *inode, bool data_only);

/*
 * Each open file is told once of each failure, and a failure that nobody was told of goes to the
 * next file that is opened.
 */
unsigned file_write_error_cursor(struct inode *inode);
int file_take_write_error(struct inode *inode, atomic_uint *cursor);

/* write.c: the steps of a write, in order. */

struct file_write {
    uint64_t offset;
    const uint8_t *data;
    size_t bytes;
    enum space_class space_class;
    bool is_direct;
    bool ignores_quota; /* its writer has been told that it succeeded */
};

static inline void file_write_advance(struct file_write *write, size_t bytes)
{
    write->offset += bytes;
    write->data += bytes;
    write->bytes -= bytes;
}

/* Locks the write's range. Returns a lower bound on the file's size while that lock is held. */
uint64_t file_lock_for_write(struct range_lock *lock, struct inode *inode,
                             const struct file_write *write);
/* Does the waiting for the device, so that the next step holds up nobody. */
void file_prepare_write(struct inode *inode, const struct file_write *write, uint64_t size);
/*
 * With the inode locked exclusively: dirties pages and reserves space. Moves `write` past what it
 * took, even on failure. A direct write's pages are the caller's own memory where that is aligned.
 */
int file_write(struct inode *inode, struct file_write *write);
/* Returns once those bytes are on the device or in the journal. A direct write must call it. */
void file_write_through(struct inode *inode, uint64_t from, uint64_t to,
                        enum writeback_reason reason);

/* overwrite.c: a direct write that changes no metadata and meets no page. Its range is locked. */

enum {
    MAX_OVERWRITTEN_RUNS = 8
};

struct overwrite {
    struct extent runs[MAX_OVERWRITTEN_RUNS];
    unsigned count;
};

/* False if the write must take the steps of write.c instead. */
bool file_plan_overwrite(struct inode *inode, const struct file_write *write, uint64_t size,
                         struct overwrite *plan);
/* Moves `write` to its end. A failure is recorded as that of any write is. */
void file_overwrite(struct inode *inode, struct file_write *write, const struct overwrite *plan,
                    enum writeback_reason reason);

/*
 * resize.c. These need range_lock_whole(), and the inode locked exclusively. They may drop the
 * inode's lock for a while.
 */
int file_truncate(struct inode *inode, uint64_t size);
/* `mode` is that of fallocate(2). */
int file_allocate(struct inode *inode, int mode, uint64_t offset, uint64_t bytes,
                  enum space_class space_class);

/* Between the files of this folder. */

/* With its range locked: a reference to the block's page, or NULL if it is a hole. */
int file_load_page(struct inode *inode, uint32_t lblk, struct page **page);
/* Zeroes [from, to), within one block, in the cache. Says if the disk may show other bytes. */
int file_zero_within_block(struct inode *inode, uint64_t from, uint64_t to, bool *disk_is_stale);
/* inline.c. A read needs a locked range within the file; the other two, the locks of resize.c. */
int file_read_inline(struct inode *inode, uint64_t offset, size_t bytes, read_sink *sink,
                     void *context);
int file_shrink_inline(struct inode *inode, uint64_t size);
/* Does nothing to a file that has a map. */
int file_end_inline(struct inode *inode, bool keeps_contents, enum space_class space_class);
