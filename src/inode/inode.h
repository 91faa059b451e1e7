/*
 * Inodes in memory: one object for each number, alive while it has references.
 *
 * `lock` guards the record, the size and the pages. Readers share it, and keep it while their I/O
 * is in flight, so nothing that they looked up can go stale. Writeback shares it too, and adds
 * `writeback_lock` to change the map and the size on disk.
 *
 * The last inode_put() of an unlinked inode deletes it: hold no handle then.
 */
#pragma once

#include "alloc/inodes.h"
#include "extent/map.h"
#include "format/inode_record.h"

#define INODE_STORE_CREDITS 1
/* The superblock or the predecessor, and the inode itself. */
#define ORPHAN_CREDITS 2
#define INODE_CREATE_CREDITS (INODE_ALLOC_CREDITS + INODE_STORE_CREDITS + ORPHAN_CREDITS)

enum inode_state {
    INODE_LOADING,
    INODE_LIVE,
    INODE_LEAVING,
    INODE_UNHASHED,
};

struct inode {
    struct inode_table *table;
    struct volume *volume;
    uint32_t ino;
    uint16_t type;         /* S_IFMT bits; never changes, so needs no lock */
    uint8_t state;         /* under the table's mutex */
    bool is_orphan;        /* under the volume's super_lock */
    bool has_stale_times;  /* newer here than in the record's buffer */
    bool lacks_capability; /* known to have no security.capability */
    bool was_emptied;      /* truncated to nothing since it was last closed */
    _Atomic uint64_t references;
    atomic_bool has_lost_setid; /* and the kernel has yet to be told */
    _Atomic uint32_t shown_to;  /* who has asked for the attributes since they last changed */
    atomic_uint opens;
    atomic_uint writers;
    _Atomic uint64_t users; /* lookups and opens, each of which holds a reference */
    LIST_ENTRY(inode) hash_link;
    TAILQ_ENTRY(inode) orphan_link;

    struct fiber_lock lock;
    struct fiber_lock writeback_lock;
    struct inode_record record;
    uint64_t size;
    struct block_map map;
    struct page_set pages;
    _Atomic uint64_t delayed_blocks;

    /* What fsync must wait for. */
    _Atomic tid_t sync_tid;
    _Atomic tid_t datasync_tid;
    _Atomic uint64_t flush_ticket;
    atomic_uint write_errors;
    atomic_uint reported_write_errors;

    /* Under the flusher's mutex. */
    uint64_t dirty_sequence; /* 0 when not queued */
    TAILQ_ENTRY(inode) dirty_link;
};

enum {
    SLOT_MUTEXES = 64
};

struct inode_table {
    struct volume *volume;
    pthread_mutex_t mutex;
    LIST_HEAD(inode_bucket, inode) * buckets;
    size_t bucket_count;
    size_t count;
    unsigned deletions; /* in progress */
    struct waitq changed;
    /* An inode that is loaded again has lost its own, and assumes these. */
    tid_t evicted_tid;
    uint64_t evicted_flush_ticket;

    bool ignores_acls;
    atomic_uint next_generation;
    TAILQ_HEAD(orphan_list, inode) orphans; /* in the order of the list on disk */
    struct fiber_lock xattr_block_lock;
    pthread_mutex_t slot_mutexes[SLOT_MUTEXES];
};

void inode_table_init(struct inode_table *table, struct volume *volume);
/* Every inode must be gone. */
void inode_table_destroy(struct inode_table *table);
/* References to all inodes in memory, in an array to free(). */
struct inode **inode_table_snapshot(struct inode_table *table, size_t *count);
/* True if any deletion was in progress. */
bool inode_table_wait_for_deletions(struct inode_table *table);

enum inode_access {
    INODE_BY_NAME,   /* a directory names it */
    INODE_ORPHANED,  /* it may have no links */
    INODE_OF_VOLUME, /* it may have a reserved number */
    INODE_OF_XATTR,  /* it holds the value of one */
};

int inode_get(struct inode_table *table, uint32_t ino, enum inode_access access,
              struct inode **inode);
void inode_hold(struct inode *inode);
void inode_put(struct inode *inode);
/* A new inode with no links. The caller stores it, and links it or makes it an orphan. */
int inode_create(struct handle *handle, struct inode_table *table, uint32_t parent_ino,
                 const struct inode_record *record, struct inode **inode);
/* The same for a replay, with Linux's number and generation. It may renew the handle. */
int inode_create_as(struct handle *handle, struct inode_table *table, uint32_t ino,
                    const struct inode_record *record, struct inode **inode);

/* Copies the record to its buffer. */
int inode_store(struct handle *handle, struct inode *inode);
/* Stores the inode if the handle changed anything, stops the handle, and returns the first error.
 */
int inode_store_and_stop(struct handle *handle, struct inode *inode, int result);
/* journal_renew() for a long operation on this inode. */
int inode_renew(struct handle *handle, struct inode *inode, unsigned credits);
/* Gives it an empty map, of the kind that the volume prefers. */
void inode_start_map(struct inode *inode);
int inode_damaged(struct inode *inode, const char *problem);
struct timespec inode_now(const struct inode *inode);
void inode_touch_contents(struct inode *inode);

/* An inode's bytes in the inode table, locked by a leaf mutex until inode_slot_close(). */
struct inode_slot {
    struct page *buffer;
    uint8_t *bytes;
};

int inode_slot_open(struct inode *inode, struct inode_slot *slot);
/* With a handle, the slot has changed: it is sealed and journalled. */
void inode_slot_close(struct handle *handle, struct inode *inode, struct inode_slot *slot);

/* Frees the blocks in [first, end), renewing the handle as it goes. The caller stores the inode. */
int inode_free_blocks(struct handle *handle, struct inode *inode, uint32_t first, uint32_t end);

/* Between the files of this folder. */
int inode_load(struct inode *inode, enum inode_access access);
int inode_format(struct handle *handle, struct inode *inode, bool is_block_unused);
int inode_clear_skipped(struct handle *handle, struct volume *volume,
                        const struct inode_grant *grant);
int inode_delete(struct inode *inode);
void inode_unhash(struct inode *inode);

static inline void inode_lock(struct inode *inode)
{
    lock_exclusive(&inode->lock, RANK_INODE);
}

static inline void inode_lock_shared(struct inode *inode)
{
    lock_shared(&inode->lock, RANK_INODE);
}

static inline void inode_unlock(struct inode *inode)
{
    unlock(&inode->lock, RANK_INODE);
}
