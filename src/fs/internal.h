/* What the files of this folder share. */
#pragma once

#include "dir/links.h"
#include "file/file.h"
#include "file/readahead.h"
#include "file/verity.h"
#include "fs/fs.h"
#include "fs/probe.h"
#include "inode/expand.h"
#include "inode/ghost.h"
#include "inode/orphan.h"
#include "inode/posix_acl.h"
#include "inode/quota.h"
#include "inode/xattr_values.h"
#include "sched/service.h"
#include "source/stamp.h"

#include <fcntl.h>

/* An inode, with what is known of the client's use of it. */
struct node {
    struct file_inode file;
    _Atomic uint64_t users;               /* lookups and opens, each of which holds a reference */
    _Atomic uint64_t times_good_until_ns; /* until then a write may keep the times; 0 once shown */
    _Atomic uint64_t client_listing;
    atomic_uint opens;
    _Atomic uint32_t client_tag;
    _Atomic uint32_t found_in; /* the directory that last led to it, for the log */
    struct client_cache client_cache;
    struct page_sums *page_sums; /* under the inode's lock */
    atomic_bool has_lost_setid;  /* and the client has yet to be told */
    atomic_bool has_wrong_pages; /* the client may hold pages that differ from the file for good */
    atomic_bool has_logged_refusal;
    atomic_bool is_bypassed; /* its layout has been asked for */
    atomic_bool is_listed;
    /* These two change under the inode's lock; see unseen_opens.c. */
    atomic_bool has_unseen_opens;
    bool has_unseen_writer;
};

static inline struct node *as_node(const struct inode *inode)
{
    return CONTAINER_OF(inode, struct node, file.inode);
}

struct fs_file {
    struct inode *inode;
    bool can_write;
    bool updates_atime;
    bool reads_ahead;
    bool was_opened_to_append;
    bool is_guarded; /* opened for writing while it was append-only */
    bool is_borrowed;
    bool is_uncached;
    atomic_uint writes_since_sync;
    atomic_bool syncs_each_write; /* its last fdatasync followed exactly one */
    int sync_flags;               /* O_SYNC or O_DSYNC, if it was opened so */
    bool dirties_client_pages;
    bool may_overwrite; /* with dirties_client_pages: even once the file is append-only */
    bool is_privileged; /* with dirties_client_pages: its opener may use the reserved blocks */
    struct readahead readahead;
    struct verity_tree *verity; /* NULL without one */
    atomic_uint error_cursor;
    LIST_ENTRY(fs_file) link;
};

/* The gate that changes pass, so that the volume can rest. */
struct rest {
    struct change_count *changes; /* in progress, for each worker */
    atomic_uint long_changes;     /* those of them that may take seconds */
    pthread_mutex_t mutex;
    struct waitq changed;
    /* These two change under the mutex. */
    atomic_bool is_shut; /* while the volume falls asleep or wakes */
    atomic_bool is_resting;
    atomic_bool has_lease;
    struct image_stamp stamp; /* as the last rest left the image */
};

struct bypass_state {
    struct fs_bypass *_Atomic hooks; /* or NULL */
    atomic_bool may_open_image;      /* since we neither hold a lease nor want one */
    atomic_bool bars_lease;          /* a reader has kept the image open past our patience */
    _Atomic uint64_t last_edit_ns;   /* of a change to more than an access time */
    _Atomic uint64_t may_rest_at_ns;
};

#define GUARDING_FLAGS (EXT2_IMMUTABLE_FL | EXT2_APPEND_FL)

struct guarded_search {
    _Atomic enum fs_opens outcome;
    atomic_bool is_running; /* whoever sets this may use the other two */
    uint32_t group;
    uint32_t slot;
};

enum {
    OPEN_FILE_SHARDS = 64,
    UNSEEN_STREAMS = 256,
};

/* Open files are listed only so that an unmount can close them. */
struct open_files {
    CACHE_ALIGNED pthread_mutex_t mutex;
    LIST_HEAD(, fs_file) list;
};

struct fs {
    struct fs_config config;
    struct device *device;
    struct cache *cache;
    struct journal *journal; /* also on a read-only mount, where the volume has none */
    struct volume volume;
    struct file_table files;
    struct inode *root;
    struct fiber_lock rename_lock;
    struct preload_budget preload_budget;
    struct bookmarks bookmarks;
    atomic_uint directory_fetchers;
    atomic_bool are_access_times_paused;

    struct open_files open_files[OPEN_FILE_SHARDS];
    struct readahead unseen_streams[UNSEEN_STREAMS];
    struct guarded_search guarded_search;
    atomic_bool has_given_up_opens;
    atomic_uint client_writers; /* see struct client_cache */
    struct bypass_state bypass;
    struct rest rest;
    atomic_uint unlinked_in_use; /* when a reproducible volume last ran out */
    struct mmp *mmp;             /* NULL unless we hold the volume against other hosts */

    struct service discarder; /* separate, since a discard may take a drive seconds */
    struct service housekeeper;
    atomic_bool housekeeper_is_awake;
    _Atomic uint64_t last_change_ns;
    struct fs_verdict as_found;     /* before any replay */
    struct image_stamp first_stamp; /* of an image that is mounted read-only */
    bool has_failed_to_become_writable;
    bool only_looks; /* set by fs_inspect(), which is no mount */
    bool was_valid;  /* by its superblock, before this mount */
    atomic_bool has_recorded_damage;
    atomic_bool has_recorded_abort;
};

/* rest.c. Hold no lock, and do not nest these. */
void rest_init(struct fs *fs);
/* Begins a change: wakes the volume, and keeps it from resting. -EROFS if it cannot be written. */
int fs_wake(struct fs *fs);
/* Ends the change, which on an image now survives a kill. Returns `result` or its own failure. */
int fs_end_change(struct fs *fs, int result);
/* The same for a change that need not survive a kill, such as that of an access time. */
int fs_end_minor_change(struct fs *fs);
/* For work that a resting volume does not need: false if it rests, else call fs_allow_rest(). */
bool fs_keep_awake(struct fs *fs);
void fs_allow_rest(struct fs *fs);
bool fs_is_kept_awake(struct fs *fs);
/* No change or rest begins until `work` has returned, which must begin none itself. */
int fs_run_alone(struct fs *fs, int (*work)(struct fs *fs));
/* Commits and checkpoints all that came before, and stays awake. */
void fs_settle(struct fs *fs);
/* fs_rest(), for a caller who has just settled the volume. */
int fs_rest_settled(struct fs *fs);

/* other_writers.c. Finding one aborts the journal, and the device takes no more writes. */
/* Before writes that have not just passed the gate. It may suspend; hold no handle. */
void other_writer_check(struct fs *fs);
/* With the gate shut: after the last write of a rest, and before the first of a wake. */
void other_writer_note_rest(struct fs *fs);
void other_writer_check_after_rest(struct fs *fs);
/* Only looks, while nothing changes. False for a block device. */
bool image_has_changed_since(struct fs *fs, const struct image_stamp *before);

/* mmp.c. These do nothing without the feature. */
/* Before the first write, and before reading anything that another host may change. Takes seconds.
 */
int mmp_claim(struct fs *fs, const struct fs_verdict *verdict, struct reason *refusal);
/* After the last write. */
void mmp_release(struct fs *fs);

/* writing.c. The journal must have nothing to replay. Reads may be going on during the start. */
int writing_start(struct fs *fs);
int writing_stop(struct fs *fs);

/* reconfigure.c: gives the lower layers their part of the changeable configuration. */
void configure_layers(struct fs *fs);

/* housekeeping.c */
void housekeeper_main(void *argument);
void housekeeper_alert(void *context);
/* Tells the housekeeper that there is something to commit. */
void fs_note_change(struct fs *fs);
/*
 * Each does nothing unless there is damage, or an abort, to record. Recording damage is a change;
 * recording an abort is for fs_rest().
 */
void fs_record_damage(struct fs *fs);
void fs_record_abort(struct fs *fs);
/* Unlocks a directory after a change, and commits if the mount or the directory asks for that. */
int end_directory_change(struct fs *fs, struct inode *dir, int result);

/* bypass.c */
/* Before the file's blocks can change: as a writer opens it, or with all of it locked. */
void bypass_withdraw(struct fs *fs, struct inode *inode);
/* Before an image's lease is taken. True if a reader may still have the image open. */
bool bypass_leave_image(struct fs *fs);
/* After that: as claim_lease(), but it can wait a while for those readers. May suspend. */
bool bypass_claim_lease(struct fs *fs, bool waits);
/* Once the lease has been dropped. */
void bypass_note_rest(struct fs *fs, bool is_resting);
/* The volume has spent the time since then on a rest or a wake, for the sake of readers. */
void bypass_charge(struct fs *fs, uint64_t began_ns);

/* reclaim.c */
/*
 * For a loop around an operation: true if it failed for lack of space, and some has been freed
 * since. Start `*tries` at 0, and hold no lock.
 */
bool fs_should_retry(struct fs *fs, int error, unsigned *tries);
/* Only under `discard`. */
void fs_discard_freed(struct fs *fs);
void discarder_main(void *argument);

/* reproducible.c */
/* Before the first change. */
void reproducible_start(struct fs *fs);
/* For fs_should_retry(). */
bool reproducible_make_room(struct fs *fs, unsigned tries);
/*
 * For pages that the client fetches, and may then store to and write back whenever it likes: they
 * get their blocks now. Hold no lock.
 */
void reproducible_prepare_for_stores(struct fs *fs, struct fs_file *file, uint64_t offset,
                                     size_t bytes);

/* nodes.c */
enum space_class caller_space_class(const struct fs *fs, const struct caller *caller);
bool caller_is_root(const struct caller *caller);
bool caller_in_group(const struct caller *caller, gid_t gid);
/* `name` may be NULL. */
int check_directory_change(const struct fs *fs, const struct inode *dir, const char *name);
/* With the directory locked: the inode that a name in it leads to, as a use. */
int child_get(struct inode *dir, uint32_t ino, struct inode **child);
/* Hold no lock. A reference, but not a use. */
int parent_get(struct inode *dir, struct inode **parent);
void use_inode(struct inode *inode);
/* The inode must not be locked. */
void fill_entry(struct inode *inode, struct fs_entry *entry);

/* paths.c: for messages. To free(); NULL if none is known. Hold no lock. */
char *fs_path_of(struct inode *inode);

/* links.c. Everything named is locked exclusively. */
int check_name_is_free(struct inode *dir, const char *name);
int check_can_add(const struct inode *dir, bool adds_subdirectory);
int check_can_remove(struct inode *dir, struct inode *victim);
/* -ENOTDIR, -EISDIR or -ENOTEMPTY, unless the victim can go as the kind that is meant. */
int check_victim_kind(struct inode *victim, bool means_directory);

/* create.c */
/* Before the handle, with `dir` locked. Gives the credits that node_begin() will need. */
int node_prepare(struct fs *fs, const struct caller *caller, struct inode *dir, unsigned *credits);
/* A new inode in `dir` that has no name yet. It may be set even on failure: call node_finish(). */
int node_begin(struct fs *fs, struct handle *handle, const struct caller *caller, struct inode *dir,
               const struct new_node *node, struct inode **inode);

/* projects.c. With the inodes locked. */
/* -EXDEV unless the inode may have a name in that directory. */
int check_project(const struct inode *dir, const struct inode *inode);

/* attributes.c */
/* With the inode locked exclusively, and no handle: bills it to the ids of `wanted` from now on. */
int transfer_quota(struct fs *fs, const struct caller *caller, struct inode *inode,
                   const struct inode_record *wanted);
/* With the inode locked exclusively: what a change of contents does to set-id and capabilities. */
int drop_privileges(struct fs *fs, const struct caller *caller, struct inode *inode);
/* With the inode locked: false if drop_privileges() is known to do nothing. */
bool may_have_privileges(const struct caller *caller, const struct inode *inode);
/* Hold no lock on the inode. */
bool atime_would_move(struct fs *fs, struct inode *inode);
void touch_atime(struct fs *fs, struct inode *inode);

/* write.c: for refused pages, whose writer was told long ago that they were written. */
void note_refused_pages(struct fs *fs, struct inode *inode, const struct file_write *pages,
                        int error);

/* tree_ahead.c */
void wait_for_directory_fetchers(struct fs *fs);

/* guarded_files.c: one more step of the search, while the volume is read-only. */
enum fs_opens guarded_files_search(struct fs *fs);

/* unseen_opens.c. Hold no lock. */
struct readahead *unseen_stream(struct fs *fs, const struct inode *inode, uint64_t offset);
/* Once the volume has become writable. */
void assume_unseen_writers(struct fs *fs);
/* After the inode's last use. */
void end_unseen_opens(struct fs *fs, struct inode *inode);

/* client_cache.c */
/* For a file that `dirties_client_pages`. The second needs the inode locked exclusively. */
void client_add_writer(struct fs *fs, const struct fs_file *file);
void client_remove_writer(struct fs *fs, const struct fs_file *file);
bool client_may_hide_data(const struct inode *inode);
void client_may_cache(struct inode *inode, uint64_t offset, uint64_t bytes);
/* For each end of a punch. The client keeps a page that is punched in parts. */
void client_may_keep_punched(struct inode *inode, uint64_t offset);

/* page_sums.c */
enum page_sums_purpose {
    SUMS_FOR_MTIME,     /* earlier stores must leave a time that is set now */
    SUMS_FOR_IMMUTABLE, /* later stores are forbidden */
};

struct page_verdict {
    bool keeps_times;
    bool is_forbidden;
};

/* Hold no lock. To free(); NULL if the client can have no dirty page. */
struct page_sums *page_sums_take(struct fs *fs, const struct caller *caller, struct inode *inode,
                                 enum page_sums_purpose purpose);
/* With the inode locked exclusively. The inode takes over `sums`. */
void page_sums_replace(struct inode *inode, struct page_sums *sums);
/* Hold no lock. Shortens `pages` to those that share the verdict. */
struct page_verdict page_sums_judge(struct inode *inode, struct file_write *pages);

/* append_only.c. The first needs the inode locked, and the others not. */
int append_only_check(const struct fs *fs, const struct fs_file *file, uint64_t offset, int flags);
/* The parts of a large direct append are sent together, and may overtake each other. */
void append_only_await_turn(const struct fs_file *file, uint64_t offset, int flags);
int append_only_check_pages(struct fs *fs, struct inode *inode, const struct file_write *pages);

/* features.c */
/* Fills in `read_only_features`. */
int check_features(const struct device *device, struct fs_verdict *verdict, bool is_backup,
                   struct reason *refusal);

/* probe.c */
/* Logs the device's path and `why`, and any backup superblock to try. Returns `error`. */
int refuse_volume(struct device *device, int error, const char *why);

/* superblock.c. These go past the journal. */
void superblock_note_error(const struct geometry *geometry, struct ext2_super_block *super);
int superblock_mark_mounted(struct fs *fs);
int superblock_mark_in_use(struct fs *fs);
int superblock_mark_clean(struct fs *fs);
int superblock_mark_failed(struct fs *fs);
/* For a mount that has not yet written. False too if it cannot be read. */
bool superblock_is_as_we_found_it(struct fs *fs);
/*
 * Between the replay and marking the volume as mounted: -ESTALE if another program has mounted or
 * checked the volume.
 */
int superblock_check_unvisited(struct fs *fs);
/* False if another program has written it. It aborts the journal if it cannot tell. */
bool superblock_is_as_we_left_it(struct fs *fs, bool was_resting);
