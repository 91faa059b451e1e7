/* A mounted volume as the ext4 layers see it: geometry, groups, free space, and damage. */
#pragma once

#include "base/log.h"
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
    KIND_QUOTA,
};

static inline uint64_t buffer_kind(enum block_kind kind, uint32_t owner)
{
    return join_halves(owner, kind);
}

struct block_range {
    uint64_t first;
    uint64_t end;
};

/* Its counts and positions are in clusters, and its ranges in blocks. */
struct group {
    pthread_mutex_t mutex; /* a leaf: load a bitmap first, then lock */
    struct group_record record;
    uint8_t *held; /* blocks that the bitmap shows free, but are disowned or await a commit */
    uint32_t held_count;
    uint8_t *held_inodes;          /* disowned inodes; NULL until there has been one */
    uint32_t cursor;               /* where the next search starts */
    uint32_t room_start;           /* of the growing room that the cursor has skipped */
    _Atomic uint32_t longest_free; /* an upper bound, to skip the group without loading it */
    struct block_range freed;      /* spans what was freed since the last discard; may be empty */
    struct block_range discarding; /* whoever allocates from it waits for `discard_ended` */
    struct waitq discard_ended;
    /* Set for good, under the mutex: a damaged bitmap, from which nothing more is allocated. */
    atomic_bool has_lost_blocks;
    atomic_bool has_lost_inodes;
};

/* Blocks that a worker has reserved ahead, and not yet promised to any page. */
struct worker_reserve {
    CACHE_ALIGNED pthread_mutex_t mutex; /* comes after the space's */
    struct reservation spare;
};

struct space {
    pthread_mutex_t mutex;
    uint64_t free_clusters; /* ready for use, so without the held ones */
    uint64_t held_clusters;
    uint64_t lost_clusters;      /* of `free_clusters`, the ones under a damaged bitmap */
    uint64_t pool_clusters;      /* kept back, so that extent trees can split on a full disk */
    struct reservation reserved; /* with the workers' spares; each block takes a cluster */
    struct worker_reserve *reserves;
    bool has_spares;
    struct held_range *held;
    size_t held_count;
    size_t held_capacity;
};

struct volume {
    struct geometry geometry;
    struct device *device;
    struct cache *cache;
    struct journal *_Atomic journal; /* NULL while the mount is read-only */
    bool is_replaying;               /* Linux's fast commits, into an overlay */

    struct page *super_buffer;
    struct ext2_super_block *super;
    struct fiber_lock super_lock; /* RANK_ORPHANS: for changes to the superblock */
    atomic_bool has_xattrs;       /* ext_attr and large_file, which can come at any time */
    atomic_bool has_large_file;
    struct page **descriptor_buffers;
    struct group *groups;
    struct space space;
    _Atomic uint32_t free_inodes;
    _Atomic uint32_t lost_inodes; /* of `free_inodes`, the ones under a damaged bitmap */
    _Atomic uint32_t top_directory_turn;
    /* For reproducible images. */
    struct quarantine *_Atomic quarantine; /* else NULL */
    bool has_fixed_clock;
    int64_t fixed_clock_s;

    struct block_range *system_zones; /* the filesystem's own blocks, sorted */
    size_t system_zone_count;
    size_t system_zone_capacity;

    /* Damage that opening found, and that rules out writing. Worded to follow the volume's name. */
    struct reason flaw;
    uint32_t miscounted_groups; /* with an impossible free count, and so not allocated from */
    bool needs_check; /* it had errors, or no journal and no clean unmount, before this mount */
    atomic_bool is_damaged;
    atomic_bool continues_after_damage; /* new changes are still taken then */
    atomic_bool aborts_on_data_error;
    void (*on_damage)(void *context);
    void *context;
};

/*
 * Loads the superblock and the descriptors. `flaw` explains -EUCLEAN. Close the volume even on
 * failure.
 */
int volume_open(struct volume *volume, struct cache *cache, const struct geometry *geometry);
void volume_close(struct volume *volume);

/* The time to store. */
static inline struct timespec volume_clock(const struct volume *volume)
{
    return volume->has_fixed_clock ? (struct timespec){.tv_sec = volume->fixed_clock_s}
                                   : wall_clock();
}

/* Logs the damage, with the place that `format` names, and returns -EUCLEAN or -EBADMSG. */
int volume_damaged(struct volume *volume, const char *problem, const char *format, ...)
    PRINTF_LIKE(3);
int volume_block_damaged(struct volume *volume, uint64_t pblk, uint64_t kind, const char *problem);
/* buffer_get(), with damage reported. */
int volume_read(struct volume *volume, uint64_t pblk, const struct buffer_type *type,
                struct page **buffer);

struct group_record group_snapshot(struct volume *volume, uint32_t number);
/* Decodes and verifies the descriptor. */
const char *group_load(const struct volume *volume, uint32_t number, struct group_record *record);
/* With the group's mutex held: copies its record to the descriptor, and returns that buffer. */
struct page *group_store(struct volume *volume, uint32_t number);

/* verify.c */
/* With no handle open. False, with the damage reported, if the buffer must not be written. */
bool volume_verify_outgoing(struct volume *volume, const struct page *buffer);
const char *indirect_pointers_verify(const struct volume *volume, const uint32_t *pointers,
                                     size_t count);

/* late_features.c. Each puts the feature into the handle's transaction, and needs no credits. */
void volume_need_xattrs(struct handle *handle, struct volume *volume);
void volume_need_file_size(struct handle *handle, struct volume *volume, uint64_t bytes);

/* system_zones.c. Adding one that overlaps another sets `flaw`. */
void system_zones_add_groups(struct volume *volume);
void system_zones_add_journal(struct volume *volume, const struct extent *extents, size_t count);
/* True if a file may own these blocks. */
bool blocks_are_ordinary(const struct volume *volume, uint64_t pblk, uint64_t count);
void system_zones_mark_in_bitmap(const struct volume *volume, uint32_t group, uint8_t *bitmap);
uint64_t system_zones_total_blocks(const struct volume *volume);
