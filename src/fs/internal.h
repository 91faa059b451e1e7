/* What the files of this folder share. */
#pragma once

#include "file/readahead.h"
#include "fs/fs.h"
#include "inode/orphan.h"
#include "inode/posix_acl.h"

struct fs_file {
    struct inode *inode;
    bool can_write;
    bool updates_atime;
    bool reads_ahead;
    struct readahead readahead;
    atomic_uint error_cursor;
    LIST_ENTRY(fs_file) link;
    /* Changed under the mutex of the passes. */
    bool has_pass;
    struct fs_pass pass;
    unsigned pass_reads; /* in progress */
};

struct passes {
    pthread_mutex_t mutex;
    struct fs_file **files; /* by number; NULL where that is free */
    size_t count;
    size_t capacity;
    size_t *free_numbers;
    size_t free_count;
    size_t free_capacity;
    struct waitq read_ended;
};

struct fs {
    struct fs_config config;
    struct device *device;
    struct cache *cache;
    struct journal *journal; /* also on a read-only mount, where the volume has none */
    struct volume volume;
    struct inode_table inodes;
    struct flusher flusher;
    struct inode *root;
    struct fiber_lock rename_lock;
    preload_budget preload_budget;
    _Atomic uint64_t last_unlink_ns;

    pthread_mutex_t files_mutex;
    LIST_HEAD(, fs_file) files;
    struct passes passes;

    struct chore discarder; /* of its own, since a drive may take seconds over it */
    struct chore housekeeper;
    atomic_bool housekeeper_is_awake;
    _Atomic uint64_t changes;
    bool only_looks; /* at the journal, and is no mount */
    bool was_valid;  /* by its superblock, before this mount */
    bool has_recorded_damage;
    bool has_recorded_abort;
};

/* housekeeping.c */
void housekeeper_main(void *argument);
void housekeeper_alert(void *context);
/* Tells the housekeeper that there is something to commit. */
void fs_note_change(struct fs *fs);
void fs_record_errors(struct fs *fs);
/* Unlocks a directory after a change, and commits if the mount or the directory asks for that. */
int end_directory_change(struct fs *fs, struct inode *dir, int result);

/* passes.c */
/* Waits for the reads that are using it. */
void pass_revoke(struct fs *fs, struct fs_file *file);
void passes_destroy(struct passes *passes);

/* reclaim.c */
/*
 * For a loop around an operation: true if it failed for lack of space, and some has been freed
 * since. Start `*tries` at 0, and hold no lock.
 */
bool fs_should_retry(struct fs *fs, int error, unsigned *tries);
/* Only under `discard`. */
void fs_discard_freed(struct fs *fs);
void discarder_main(void *argument);

/* nodes.c */
enum space_class caller_reach(const struct fs *fs, const struct caller *caller);
bool caller_is_root(const struct caller *caller);
bool caller_in_group(const struct caller *caller, gid_t gid);
/* `name` may be NULL. */
int check_directory_change(const struct fs *fs, const struct inode *dir, const char *name);
/* With the directory locked: the inode that a name in it leads to, as a use. */
int child_get(struct inode *dir, uint32_t ino, struct inode **child);
void use_inode(struct inode *inode);
/* The inode must not be locked. */
void fill_entry(struct inode *inode, struct fs_entry *entry);

/* links.c. Everything named is locked exclusively. */
int check_name_is_free(struct inode *dir, const char *name);
int check_can_add(const struct inode *dir, bool adds_subdirectory);
int check_can_remove(struct inode *dir, struct inode *victim);
/* -ENOTDIR, -EISDIR or -ENOTEMPTY, unless the victim can go as the kind that is meant. */
int check_victim_kind(struct inode *victim, bool means_directory);
void count_subdirectory(struct inode *dir, int change);
/* Takes one name from the inode and stores it. Its last makes it an orphan. */
int drop_link(struct fs *fs, struct handle *handle, struct inode *inode);

/* create.c */
#define NODE_CREDITS (INODE_CREATE_CREDITS + CONTENTS_ADD_CREDITS + 2 * XATTR_CREDITS)
/* A new inode in `dir` that has no name yet. It may be set even on failure: call node_finish(). */
int node_begin(struct fs *fs, struct handle *handle, const struct caller *caller, struct inode *dir,
               const struct new_node *node, struct inode **inode);
/* Stores it, as an orphan unless it got a name. Returns `result` or its own failure. */
int node_finish(struct handle *handle, struct inode *inode, bool has_name, int result);

/* flags.c: true if it has any of them. */
bool has_flags(const struct inode *inode, uint32_t flags);

/* attributes.c */
/* With the inode locked exclusively: what a change of contents does to set-id and capabilities. */
int drop_privileges(struct fs *fs, const struct caller *caller, struct inode *inode);
/* Hold no lock on the inode. */
void touch_atime(struct fs *fs, struct inode *inode);

/* features.c */
/* Fills in `read_only_features`. */
int check_features(const struct device *device, struct fs_verdict *verdict);

/* superblock.c */
void superblock_update_counts(struct fs *fs);
/* These go past the journal. */
void superblock_note_error(const struct geometry *geometry, struct ext2_super_block *super);
int superblock_mark_mounted(struct fs *fs);
int superblock_mark_clean(struct fs *fs);
int superblock_mark_failed(struct fs *fs);
