/*
 * Locks on ranges of a file's blocks, granted in order of arrival. They are kept in a table that is
 * sharded by file and offset, so those who work on different parts of one file do not meet.
 *
 * Holding a range shares the file's contents lock. Taking that lock exclusively locks every range,
 * which is needed to shrink the file or take its blocks away.
 */
#pragma once

#include "file/state.h"

enum range_mode {
    RANGE_SHARED,
    RANGE_EXCLUSIVE,
};

/* The part of a range that lies in one shard. */
struct range_part {
    struct range_shard *shard;
    const struct inode *inode;
    uint64_t first;
    uint64_t end;
    enum range_mode mode;
    TAILQ_ENTRY(range_part) link;
};

struct range_lock {
    struct inode *inode;
    struct range_part parts[2];
    unsigned part_count; /* 0 for the whole file */
};

/* To free(). */
struct range_shard *range_shards_create(void);

/*
 * Locks the blocks that the bytes touch. For more than MAX_READ_BYTES it may lock the whole file.
 */
void range_lock(struct range_lock *lock, struct inode *inode, uint64_t offset, uint64_t bytes,
                enum range_mode mode);
void range_lock_whole(struct range_lock *lock, struct inode *inode);
void range_unlock(struct range_lock *lock);

#define ASSERT_RANGE_LOCKED(inode) DEBUG_ASSERT(lock_is_held(&as_file(inode)->contents_lock))
#define ASSERT_WHOLE_FILE_LOCKED(inode)                                                            \
    DEBUG_ASSERT(lock_is_held_exclusively(&as_file(inode)->contents_lock))
