/* A mounted volume as the ext4 layers see it: geometry, groups, free space, and damage. */
#pragma once

#include "format/group.h"
#include "journal/journal.h"

/* The high half of a buffer's kind; the low half is its owner, an inode or a group. */
enum block_kind {
    KIND_SUPERBLOCK = 1,
    KIND_DESCRIPTORS,
    KIND_BLOCK_BITMAP,
    KIND_INODE_BITMAP,
    KIND_INODE_TABLE,
    KIND_EXTENT_NODE,
    KIND_INDIRECT,
    KIND_DOUBLE_INDIRECT,
    KIND_TRIPLE_INDIRECT,
    KIND_DIR_LEAF,
    KIND_HTREE_ROOT,
    KIND_HTREE_NODE,
    KIND_SYMLINK,
    KIND_XATTRS,
    KIND_XATTR_VALUE,
    KIND_ORPHAN_FILE,
};

static inline uint64_t buffer_kind(enum block_kind kind, uint32_t owner)
{
    return join_halves(owner, kind);
}

struct block_range {
    uint64_t first;
    uint64_t end;
};

struct group {
    pthread_mutex_t mutex; /* a leaf: load a bitmap first, then lock */
    struct group_record record;
    uint8_t *held; /* blocks that the bitmap shows free, but whose free has not committed */
    uint32_t held_count;
    uint32_t cursor;               /* where the next search starts */
    _Atomic uint32_t longest_free; /* an upper bound, to skip the group without loading it */
    struct block_range freed;      /* spans what was freed since the last discard; may be empty */
    struct block_range discarding; /* whoever allocates from it waits for `discard_ended` */
    struct waitq discard_ended;
    /* Set for good, under the mutex: a damaged bitmap, from which nothing more is allocated. */
    atomic_bool has_lost_blocks;
    atomic_bool has_lost_inodes;
};

struct space {
    pthread_mutex_t mutex;
    uint64_t free_blocks; /* ready for use, so without the held ones */
    uint64_t held_blocks;
    uint64_t lost_blocks; /* of `free_blocks`, the ones under a damaged bitmap */
    uint64_t pool_blocks; /* kept back, so that extent trees can split on a full disk */
    struct reservation reserved;
    struct held_range *held;
    size_t held_count;
    size_t held_capacity;
};

struct volume {
    struct geometry geometry;
    struct device *device;
    struct cache *cache;
    struct journal *journal; /* NULL on a read-only mount */
    bool is_replaying;       /* Linux's fast commits, into an overlay */

    struct page *super_buffer;
    struct ext2_super_block *super;
    struct fiber_lock super_lock; /* RANK_ORPHANS: for changes to the superblock */
    struct page **descriptor_buffers;
    struct group *groups;
    struct space space;
    _Atomic uint32_t free_inodes;
    _Atomic uint32_t lost_inodes; /* of those, the ones under a damaged bitmap */
    _Atomic uint32_t top_directory_turn;

    struct block_range *zones; /* the filesystem's own blocks, sorted */
    size_t zone_count;
    size_t zone_capacity;

    bool needs_check; /* it had errors, or no journal and no clean unmount, before this mount */
    atomic_bool is_damaged;
    bool continues_after_damage; /* new changes are still taken then */
    void (*on_damage)(void *context);
    void *context;
};

/* Loads the superblock and the descriptors, and logs why it cannot. Close it either way. */
int volume_open(struct volume *volume, struct cache *cache, const struct geometry *geometry);
void volume_close(struct volume *volume);

/* Logs the damage, with the place that `format` names, and returns -EUCLEAN or -EBADMSG. */
int volume_damaged(struct volume *volume, const char *problem, const char *format, ...)
    PRINTF_LIKE(3);
/* buffer_get(), with damage reported. */
int volume_read(struct volume *volume, uint64_t pblk, const struct buffer_type *type,
                struct page **buffer);

struct group_record group_snapshot(struct volume *volume, uint32_t number);
/* With the group's mutex held: copies its record to the descriptor, and returns that buffer. */
struct page *group_store(struct volume *volume, uint32_t number);

/* zones.c */
int zones_add_groups(struct volume *volume);
int zones_add_journal(struct volume *volume, const struct extent *extents, size_t count);
/* True if a file may own these blocks. */
bool blocks_are_ordinary(const struct volume *volume, uint64_t pblk, uint64_t count);
void zones_mark_in_bitmap(const struct volume *volume, uint32_t group, uint8_t *bitmap);
uint64_t zones_total_blocks(const struct volume *volume);
