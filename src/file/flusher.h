/*
 * The flusher: writeback that nobody has asked for, and the limit on dirty data. Each worker has a
 * queue of inodes and writes them back. A queued inode has a reference, so its dirty pages keep it
 * in memory.
 */
#pragma once

#include "file/writeback.h"

/* Reads may already be using `files`. */
void flusher_start(struct file_table *files, struct data_policy policy);
/* Ends the writing in the background. */
void flusher_pause(struct file_table *files);
/* After flusher_pause(): discards whatever could not be written. */
void flusher_stop(struct file_table *files);

/* With the inode locked exclusively, after dirtying its pages or times. */
void flusher_queue(struct inode *inode);
/*
 * The number of pages, dirty or in flight, at which every writer waits. It follows the cache's size
 * and the drive's speed.
 */
size_t flusher_dirty_limit(const struct file_table *files);
/* Before a write to the inode: waits while too much is dirty. Hold no lock. */
void flusher_throttle(struct inode *inode);
/* Makes durable everything that was written or changed before the call. Hold no lock. */
int flusher_sync_all(struct file_table *files);
/*
 * Forgets the pages of an inode that nobody can reach any more. Hold a reference, and the inode's
 * lock exclusively.
 */
void flusher_discard(struct inode *inode);
