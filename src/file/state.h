/*
 * What this layer keeps for each inode, and for the volume.
 *
 * A file has three locks above its map's, in this order:
 * 1. `contents_lock`, with the ranges under it (range_lock.h). Reads and writes keep theirs while
 *    the device works, so nothing that they looked up can go stale.
 * 2. The inode's lock. A write has it exclusively while it dirties pages and moves the size.
 * 3. `writeback_lock`. Writeback shares the inode's lock, and adds this to change the map and the
 *    size on disk.
 */
#pragma once

#include "inode/inode.h"

struct file_inode {
    struct inode inode;
    struct fiber_lock contents_lock;
    struct fiber_lock writeback_lock;
    _Atomic uint64_t delayed_blocks; /* promised to dirty pages; whole clusters */
    atomic_uint writers;             /* files that are open for writing */
    atomic_uint write_errors;
    atomic_uint reported_write_errors;
    bool was_emptied; /* truncated to nothing since it was last closed */

    /* Changed under the inode's lock and that queue's mutex. */
    struct flusher_queue *dirty_queue; /* NULL when not queued */
    uint64_t dirty_sequence;
    TAILQ_ENTRY(file_inode) dirty_link;
};

struct data_policy {
    bool logs_all_data;
    bool syncs_in_one_write;
    bool writes_through;    /* for a standing record, or a reproducible image */
    bool places_each_block; /* by itself, and leaves no room to grow into */
    /* A standing record must hold all the data that it exposes, and needs no other ordering. */
    bool logs_new_data;
};

struct file_table {
    struct inode_table inodes;
    struct data_policy policy;
    struct range_shard *range_shards;
    struct uncached_writes *uncached_writes;
    struct in_flight *in_flight;
    struct flusher_queue *flusher_queues; /* one for each worker; NULL until writing starts */
    atomic_bool has_lost_data;
};

/* `object_bytes` is the size of whatever begins with a file_inode. */
void file_table_init(struct file_table *files, struct volume *volume, size_t object_bytes);
void file_table_destroy(struct file_table *files);

static inline struct file_inode *as_file(const struct inode *inode)
{
    return CONTAINER_OF(inode, struct file_inode, inode);
}

static inline struct file_table *files_of(const struct inode *inode)
{
    return CONTAINER_OF(inode->table, struct file_table, inodes);
}

/* Gives back what was promised to pages that are no longer dirty. */
void file_release_space(struct inode *inode, struct reservation reserved);
