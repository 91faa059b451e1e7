/*
 * The filesystem's one API, free of FUSE. Calls come from fibers and return 0 or a negative errno.
 *
 * The *client* is whoever uses this API: under FUSE, the kernel. Permission bits are the caller's
 * to check, as the kernel does for a FUSE mount. Every fs_entry that a call returns is a use of its
 * inode, to be given back with fs_forget().
 */
#pragma once

#include "base/log.h"
#include "base/shared_types.h"

#include <sys/stat.h>
#include <sys/statvfs.h>

struct device;
struct fs;
struct fs_file;
struct inode;

enum atime_mode {
    ATIME_RELATIVE,
    ATIME_NEVER,
    ATIME_STRICT,
};

/* What damaged metadata leads to. An aborted journal always ends all changes. */
enum error_policy {
    ERRORS_REMOUNT_RO,
    ERRORS_CONTINUE,
    ERRORS_PANIC, /* after an abort too: record the error, and end the process */
};

enum data_mode {
    DATA_ORDERED,
    DATA_JOURNAL,
};

#define DEFAULT_COMMIT_INTERVAL_S 5

/* A remount can change the fields that are atomic. */
struct fs_config {
    struct cache_config cache;
    enum commit_mode commit_mode;
    enum data_mode data_mode;
    atomic_uint commit_interval_s; /* 0, for tests: commit only when asked or full */
    _Atomic enum error_policy errors;
    atomic_bool aborts_on_data_error; /* even if the write was over a file's old data */
    _Atomic enum atime_mode atime;
    atomic_bool skips_directory_atime;
    atomic_bool syncs_directories;
    atomic_bool counts_overhead; /* in the size that statfs gives */
    atomic_bool discards;
    atomic_bool inherits_group;    /* a new file gets its directory's, set-gid or not */
    _Atomic uint32_t reserved_uid; /* who may take the reserved blocks, besides root */
    _Atomic uint32_t reserved_gid; /* 0 for no group */
    _Atomic uint32_t max_dir_kib;  /* 0 for no limit */
    unsigned enforced_quotas;      /* a bit for each quota_kind */
    bool is_reproducible;          /* see reproducible.c; the clock then stands at `epoch_s` */
    int64_t epoch_s;
    bool preload;
    bool skips_replay; /* the device must then be read-only, if there is anything to replay */
    bool ignores_acls;
    bool has_16bit_ids;
    bool shares_reserved_blocks;    /* with every user */
    bool client_forwards_syncs;     /* so an idle volume need not hurry to commit */
    bool client_has_uncached_files; /* which leave its cache true for the other open files */
    bool client_owns_times;         /* the kernel's writeback cache sets mtime and ctime itself */
};

struct fs_config fs_default_config(void);
void fs_config_take_changeable(struct fs_config *config, const struct fs_config *wanted);

struct caller {
    uid_t uid;
    gid_t gid;
    mode_t umask;
    bool acts_as_root;    /* though what it makes is its own */
    bool drops_setid;     /* changing the contents clears the file's set-id bits */
    bool is_page_cache;   /* it passes on a write that was accepted earlier */
    bool keeps_times;     /* with is_page_cache: a time was set after the write */
    bool is_unprivileged; /* with is_page_cache: no writer may use the reserved blocks */
    /* Reads from the client's page cache: 0 bytes if that lacks the page. May be NULL. */
    ssize_t (*peek)(const struct caller *caller, struct inode *inode, uint64_t offset, void *buffer,
                    size_t bytes);
    bool (*has_group)(const struct caller *caller, gid_t gid); /* supplementary; may be NULL */
    void *context;
};

struct fs_entry {
    struct inode *inode;
    uint32_t generation;
};

/* Mounting. The device says whether the mount is read-only. These log why they fail. */

int fs_mount(struct device *device, const struct fs_config *config, struct fs **mounted);
/*
 * Makes a read-only mount like any writable one, unless it is that already. Other calls may go on,
 * but not a second fs_make_writable(). It logs only a failure of the device. Claiming the source
 * can take seconds, so `is_wanted` is asked after that: if it says no, the result is -ECANCELED,
 * with no refusal.
 */
int fs_make_writable(struct fs *fs, bool (*is_wanted)(void *context), void *context,
                     struct reason *refusal);
/* Any thread may call these two, one at a time. The second takes only the changeable fields. */
int fs_can_reconfigure(const struct fs *fs, const struct fs_config *wanted, struct reason *refusal);
void fs_reconfigure(struct fs *fs, const struct fs_config *wanted);
/* No call may be in progress. Ends every use and open file, and frees `fs` even on failure. */
int fs_unmount(struct fs *fs);

struct inode *fs_root(struct fs *fs);
/* True on a read-only mount, and after damage or a failure of the device. */
bool fs_is_read_only(const struct fs *fs);
/* True if any write has failed since the mount. fs_unmount() then fails too. */
bool fs_has_lost_data(const struct fs *fs);
int fs_sync(struct fs *fs);
/* Syncs, and leaves the volume as an unmount would until its next change. */
int fs_rest(struct fs *fs);
/* Only syncs during a truncation or an allocation, since a rest would make all changes wait. */
int fs_rest_unless_busy(struct fs *fs);
/* For while the client shows the volume as read-only, so that reads do not wake the volume. */
void fs_pause_access_times(struct fs *fs, bool are_paused);
void fs_statfs(struct fs *fs, struct statvfs *report);
/* Discards the free runs in the range that are long enough. */
int fs_trim(struct fs *fs, uint64_t first_byte, uint64_t bytes, uint64_t least_bytes,
            uint64_t *trimmed_bytes);

/* Inodes that are in use. None of these suspends, and any thread may call them. */

/* NULL unless the inode is in memory. This does not count as a use. */
struct inode *fs_inode_by_number(struct fs *fs, uint64_t ino);
uint32_t fs_inode_number(const struct inode *inode);
mode_t fs_inode_type(const struct inode *inode);
uint32_t fs_inode_generation(const struct inode *inode);
bool fs_inode_has_writers(const struct inode *inode);
/* True, once, after a write has cleared its set-id bits. */
bool fs_take_lost_setid(struct inode *inode);
/* Values for the client to keep, for as long as the inode is in use. They start at 0. */
_Atomic uint32_t *fs_client_tag(struct inode *inode);
_Atomic uint64_t *fs_client_listing(struct inode *inode);

enum {
    FS_INODE_PARTS = 64
};

struct unused_inodes {
    uint64_t most_cached_bytes; /* skip files of which the client may cache more than this */
    uint64_t *numbers;          /* to free() */
    size_t count;
    size_t capacity;
};

size_t fs_inodes_in_memory(const struct fs *fs);
/* True while the client should forget some inodes. */
bool fs_has_too_many_inodes(const struct fs *fs);
/* Adds the inodes in that part of the table that are looked up by the client, but not open. */
void fs_list_unused_inodes(struct fs *fs, unsigned part, struct unused_inodes *found);

/* Names. */

struct new_node {
    const char *name; /* NULL for a file without one, as O_TMPFILE makes */
    mode_t mode;
    dev_t device;
    const char *target; /* of a symlink */
};

struct rename {
    struct inode *from_dir;
    const char *from_name;
    struct inode *to_dir;
    const char *to_name;
    unsigned flags; /* of renameat2() */
};

int fs_lookup(struct inode *dir, const char *name, struct fs_entry *entry);
/* For file handles: -ESTALE unless a file with a name has that number. The generation is not
 * checked. */
int fs_lookup_number(struct fs *fs, uint64_t ino, struct fs_entry *entry);
int fs_lookup_parent(struct inode *dir, struct fs_entry *entry);
/*
 * False under casefold, where a change to one name also changes its other spellings. That goes for
 * every directory, since a rename takes a cached name with it.
 */
bool fs_names_can_be_cached(const struct fs *fs);
void fs_forget(struct fs *fs, struct inode *inode, uint64_t uses);
int fs_create(struct fs *fs, const struct caller *caller, struct inode *dir,
              const struct new_node *node, struct fs_entry *entry);
int fs_link(struct fs *fs, const struct caller *caller, struct inode *inode, struct inode *dir,
            const char *name, struct fs_entry *entry);
int fs_unlink(struct fs *fs, struct inode *dir, const char *name);
int fs_rmdir(struct fs *fs, struct inode *dir, const char *name);
int fs_rename(struct fs *fs, const struct caller *caller, const struct rename *rename);
int fs_readlink(struct fs *fs, struct inode *inode, char **target);

int fs_readdir(struct fs *fs, struct inode *dir, uint64_t cookie, dir_visitor *visit,
               void *context);
/* For a visitor of fs_readdir(): as fs_lookup() of an item other than "." and "..". */
int fs_readdir_entry(struct inode *dir, const struct dir_item *item, struct fs_entry *entry);

/* Starts to fetch those that are directories, on another fiber. */
void fs_expect_listings(struct fs *fs, struct inode *const *inodes, size_t count);

/* Attributes. */

enum attribute {
    SET_MODE = 1 << 0,
    SET_UID = 1 << 1,
    SET_GID = 1 << 2,
    SET_SIZE = 1 << 3,
    SET_ATIME = 1 << 4,
    SET_MTIME = 1 << 5,
    SET_CTIME = 1 << 6,
    KEEP_PRIVILEGES = 1 << 15, /* which a change of owner would otherwise clear */
};

void fs_getattr(struct inode *inode, struct stat *attributes);
/* Its tv_nsec is UTIME_OMIT if the inode has no room for one. */
struct timespec fs_birth_time(struct inode *inode);
/* Sets the fields in `which`. A time whose tv_nsec is UTIME_NOW means now. */
int fs_setattr(struct fs *fs, const struct caller *caller, struct inode *inode, unsigned which,
               const struct stat *wanted);

/* The flags of lsattr and chattr. */
uint32_t fs_get_flags(struct inode *inode);
int fs_set_flags(struct fs *fs, const struct caller *caller, struct inode *inode, uint32_t flags);

uint32_t fs_get_project(struct inode *inode);
int fs_set_project(struct fs *fs, const struct caller *caller, struct inode *inode,
                   uint32_t project);

/* Results are to free(). The list is names, each terminated. */
int fs_getxattr(struct inode *inode, const char *name, uint8_t **value, size_t *bytes);
int fs_listxattr(const struct caller *caller, struct inode *inode, char **names, size_t *bytes);
/* A NULL value removes. `flags` are those of setxattr(). */
int fs_setxattr(struct fs *fs, const struct caller *caller, struct inode *inode, const char *name,
                const void *value, size_t bytes, int flags);

/* Contents. */

/* O_TRUNC is left to fs_setattr(). */
int fs_open(struct fs *fs, struct inode *inode, int flags, struct fs_file **file);
void fs_close(struct fs *fs, struct fs_file *file);

enum fs_opens {
    FS_OPENS_UNDECIDED, /* this one is not needed, but ask again at the next */
    FS_OPENS_NEEDED,
    FS_OPENS_NEEDLESS, /* from now on */
};

/* At an open: whether anything depends on the client's reporting them. */
enum fs_opens fs_judge_opens(struct fs *fs, bool may_be_remounted);
/*
 * Stands in for an open file during one call, for a client that has stopped reporting them. The
 * volume may have become writable since. Nothing is refused here, so the calls themselves do that.
 */
struct fs_file *fs_borrow_file(struct fs *fs, struct inode *inode, int flags);
/* Its inode may be gone by now. */
void fs_return_file(struct fs_file *file);
struct inode *fs_inode_of(const struct fs_file *file);
/* The file may be closed as soon as `sink` has been called. */
int fs_read(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes, read_sink *sink,
            void *context);
/* The same for O_DIRECT. `buffer` is page-aligned, and has room for `bytes`. */
int fs_read_direct(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes, void *buffer,
                   read_sink *sink, void *context);
/*
 * Returns the bytes written, or an error if there were none. Of `flags`, O_DIRECT, O_SYNC and
 * O_DSYNC count, and O_APPEND on an append-only file.
 */
ssize_t fs_write(struct fs *fs, const struct caller *caller, struct fs_file *file, uint64_t offset,
                 const void *data, size_t bytes, int flags);
int fs_fallocate(struct fs *fs, const struct caller *caller, struct fs_file *file, int mode,
                 uint64_t offset, uint64_t bytes);

struct fs_copy {
    struct fs_file *source;
    uint64_t source_offset;
    struct fs_file *target;
    uint64_t target_offset;
    uint64_t bytes;
};

/*
 * As copy_file_range(), and it keeps holes. It may stop early. -EOPNOTSUPP if the client must read
 * and write instead.
 */
ssize_t fs_copy(struct fs *fs, const struct caller *caller, const struct fs_copy *copy);
/* -ENOSYS if only the client knows the file's size. */
int fs_seek(struct fs *fs, struct fs_file *file, int whence, uint64_t *offset);
int fs_fsync(struct fs *fs, struct fs_file *file, bool data_only);
int fs_fsync_directory(struct fs *fs, struct inode *dir);

/* For a client with a page cache. */

/* What the client must do as it opens a file. */
struct fs_caching {
    bool keeps_pages;
    bool is_uncached; /* its reads and writes go past the cache, and it cannot be mapped shared */
    bool has_new_attributes;
};

/* After fs_open(), with its flags. */
struct fs_caching fs_begin_caching(struct fs *fs, const struct caller *caller, struct fs_file *file,
                                   int flags);
/* Before fs_close(). True if the file may now have other attributes. */
bool fs_end_caching(struct fs *fs, struct fs_file *file);
/* True while any file is open through which the client can dirty pages. */
bool fs_client_may_hold_writes(const struct fs *fs);
/* As fs_read(), for bytes that the client caches. */
int fs_read_pages(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes,
                  read_sink *sink, void *context);
/*
 * The client's writeback. Whatever is refused is lost: that is logged, and fails fsync and the
 * unmount.
 */
int fs_write_pages(struct fs *fs, struct fs_file *file, uint64_t offset, const void *data,
                   size_t bytes);

/* Bypass: telling those who read the source themselves where a file's bytes lie. */

/* Any worker may call these, and they must not suspend. */
struct fs_bypass {
    /* The inode's layout is about to go stale. */
    void (*withdraw)(struct fs_bypass *bypass, uint32_t ino);
    /* An image is about to be leased. True if any layout was in use since the last call. */
    bool (*withdraw_all)(struct fs_bypass *bypass);
    /* After that: false once no reader has the image open, or will open it. */
    bool (*is_image_open)(struct fs_bypass *bypass);
};

struct fs_layout {
    uint64_t size;
    uint32_t block_shift;
    struct block_run *runs; /* in order; to free() */
    size_t count;
    size_t capacity;
    bool is_partial; /* a later call may find more */
};

/* Before any layout is asked for. It must outlive the mount. */
void fs_set_bypass(struct fs *fs, struct fs_bypass *bypass);
/*
 * Lists the blocks whose home holds what a read would return. That stays true until the bypass is
 * told otherwise, which may happen during this call. Gives -EAGAIN if no block can be listed now,
 * and -EOPNOTSUPP if none ever can. Zero `*layout` first.
 */
int fs_find_layout(struct fs *fs, struct fs_file *file, size_t most_runs, struct fs_layout *layout);
