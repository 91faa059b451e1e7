/*
 * Inodes in memory: one object for each number, alive while it has references.
 *
 * `lock` guards the record and the size. The layers above keep their own fields behind an inode, in
 * the same allocation: see `object_bytes`.
 *
 * The last inode_put() of an unlinked inode deletes it: hold no handle then.
 */
#pragma once

#include "alloc/inodes.h"
#include "extent/map.h"
#include "format/inode_record.h"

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
    uint8_t state;         /* under its shard's mutex */
    bool is_orphan;        /* changes under the volume's super_lock */
    bool is_unlinked;      /* and so in the table's count */
    bool is_being_made;    /* until it has a name, or is a ghost */
    bool has_stale_times;  /* newer here than in the record's buffer */
    bool lacks_capability; /* known to have no security.capability */
    _Atomic uint64_t references;
    LIST_ENTRY(inode) hash_link;
    TAILQ_ENTRY(inode) orphan_link;

    struct fiber_lock lock;
    struct inode_record record;
    uint64_t size;
    struct block_map map;
    struct page_set pages;

    /* The transactions and the FLUSH that make its changes durable. */
    _Atomic tid_t sync_tid;
    _Atomic tid_t datasync_tid;
    _Atomic uint64_t flush_ticket;
};

enum {
    SLOT_MUTEXES = 64,
    RECENT_VALUES = 1024,
    INODE_SHARD_BITS = 6,
    INODE_SHARDS = 1 << INODE_SHARD_BITS,
    /* A long operation lets others in after so many changes to a map. */
    STEPS_PER_TURN = 64,
};

/* See xattr_values.h. */
struct xattr_values {
    struct fiber_lock lock;
    _Atomic uint32_t recent[RECENT_VALUES]; /* inode numbers by checksum, for sharing */
    pthread_mutex_t mutex;
    struct inode **dead; /* references to those that await deletion */
    _Atomic size_t dead_count;
    size_t dead_capacity;
};

struct inode_table {
    struct volume *volume;
    size_t object_bytes; /* of the zeroed object that begins with each inode */
    struct inode_shard *shards;
    _Atomic size_t count;
    atomic_uint deletions;      /* in progress */
    atomic_uint unlinked_count; /* of those that are in memory */

    bool ignores_acls;
    bool has_16bit_ids;
    _Atomic uint32_t max_dir_kib; /* 0 for no limit */
    atomic_uint next_generation;
    _Atomic uint64_t last_unlink_ns;        /* of a file's last name */
    TAILQ_HEAD(orphan_list, inode) orphans; /* in the order of the list on disk */
    struct fiber_lock xattr_block_lock;
    struct fiber_lock numbers_lock; /* shared while a number is handed out */
    struct xattr_values values;
    struct quota *_Atomic quota; /* NULL unless usage is being kept */
    pthread_mutex_t slot_mutexes[SLOT_MUTEXES];
};

void inode_table_init(struct inode_table *table, struct volume *volume, size_t object_bytes);
/* Every inode must be gone. */
void inode_table_destroy(struct inode_table *table);
/* Shows one shard's inodes, with its mutex held. Any thread may call it. */
void inode_table_visit(struct inode_table *table, unsigned shard_number,
                       void (*visit)(struct inode *inode, void *context), void *context);
/* References to all inodes in memory, in an array to free(). */
struct inode **inode_table_snapshot(struct inode_table *table, size_t *count);
/* True if any deletion was in progress. */
bool inode_table_wait_for_deletions(struct inode_table *table);

enum inode_access {
    INODE_BY_NAME,   /* a directory names it */
    INODE_BY_HANDLE, /* it may be no file any more, which is no damage */
    INODE_ORPHANED,  /* it may have no links */
    INODE_OF_VOLUME, /* it may have a reserved number */
    INODE_OF_XATTR,  /* it holds an xattr's value */
};

int inode_get(struct inode_table *table, uint32_t ino, enum inode_access access,
              struct inode **inode);
/* For a number that may be stale, though within the volume: -ESTALE if no file has it. */
int inode_get_if_used(struct inode_table *table, uint32_t ino, struct inode **inode);
/* A reference if it is in memory, else NULL. */
struct inode *inode_find(struct inode_table *table, uint32_t ino);
/* The same without a reference, for a caller who knows that another is held. */
struct inode *inode_peek(struct inode_table *table, uint32_t ino);
void inode_hold(struct inode *inode);
void inode_put(struct inode *inode);
/* A new inode with no links. The caller stores it, and links it or makes it a ghost. */
int inode_create(struct handle *handle, struct inode_table *table, uint32_t parent_ino,
                 const struct inode_record *record, struct inode **inode);
/* The same for a replay, with Linux's number and generation. It may renew the handle. */
int inode_create_as(struct handle *handle, struct inode_table *table, uint32_t ino,
                    const struct inode_record *record, struct inode **inode);

/* Copies the record to its buffer, unless it is a ghost's. */
int inode_store(struct handle *handle, struct inode *inode);
/* With no change in progress: true if its slot shows another file, owner, size or map. */
bool inode_differs_from_slot(struct inode *inode);
/* Stores the inode if the handle changed anything, stops the handle, and returns the first error.
 */
int inode_store_and_stop(struct handle *handle, struct inode *inode, int result);
/* journal_renew() for a long operation on this inode. */
int inode_renew(struct handle *handle, struct inode *inode, unsigned credits);
/* Gives the inode an empty map, of the kind that the volume prefers. */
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

/*
 * Frees blocks in [*first, end) for one turn, renewing the handle as it goes, and moves `*first`
 * past them. The caller stores the inode.
 */
int inode_free_blocks(struct handle *handle, struct inode *inode, uint32_t *first, uint32_t end);

/* Between the files of this folder. */
int inode_load(struct inode *inode, enum inode_access access);
/* What the quota files count the inode as. */
int inode_read_slot(struct inode *inode, struct inode_record *record);
uint32_t inode_storable_id(const struct inode_table *table, uint32_t id);
int inode_format(struct handle *handle, struct inode *inode, bool is_block_unused);
int inode_clear_skipped(struct handle *handle, struct volume *volume,
                        const struct inode_grant *grant);
int inode_set_deletion_time(struct handle *handle, struct inode *inode, uint32_t value);
/* Makes its slot that of a deleted inode, and leaves the record as it is. */
int inode_mark_deleted(struct handle *handle, struct inode *inode);
int inode_delete(struct inode *inode);
void inode_unhash(struct inode *inode);

/* True if the inode has any of the flags. */
static inline bool has_flags(const struct inode *inode, uint32_t flags)
{
    return inode->record.flags & flags;
}

/* True if its blocks go through the journal, like a directory's. */
static inline bool inode_holds_metadata(const struct inode *inode)
{
    return !S_ISREG(inode->type) || has_flags(inode, EXT4_EA_INODE_FL);
}

/* See ghost.h. */
static inline bool inode_is_ghost(const struct inode *inode)
{
    return inode->map.is_disowned;
}

/* For asserts: true if the inode needs no lock, since nobody else can reach it. */
static inline bool inode_is_private(const struct inode *inode)
{
    return inode->volume->is_replaying || inode->is_being_made || inode->state == INODE_LEAVING ||
           lock_is_held_exclusively(&inode->table->values.lock);
}

#define ASSERT_INODE_LOCKED(inode)                                                                 \
    DEBUG_ASSERT(lock_is_held(&(inode)->lock) || inode_is_private(inode))
#define ASSERT_INODE_EXCLUSIVE(inode)                                                              \
    DEBUG_ASSERT(lock_is_held_exclusively(&(inode)->lock) || inode_is_private(inode))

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
