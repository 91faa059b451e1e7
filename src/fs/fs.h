/*
 * The filesystem's one API, free of FUSE. Calls come from fibers and return 0 or a negative errno.
 *
 * Permission bits are the caller's to check, as the kernel does for a FUSE mount. Every fs_entry
 * that a call returns is a use of its inode, to be given back with fs_forget().
 */
#pragma once

#include "dir/dir.h"
#include "file/file.h"

#include <sys/statvfs.h>

struct fs;
struct fs_file;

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

struct fs_config {
    struct cache_config cache;
    enum commit_mode commit_mode;
    enum data_mode data_mode;
    unsigned commit_interval_s; /* 0, for tests: commit only when asked or full */
    enum error_policy errors;
    enum atime_mode atime;
    bool skips_directory_atime;
    bool syncs_directories;
    bool preload;
    bool skips_replay;    /* the device must then be read-only, if there is anything to replay */
    bool counts_overhead; /* in the size that statfs gives */
    bool ignores_acls;
    bool discards;
    bool shares_reserved_blocks; /* with every user */
    bool client_owns_times;      /* the kernel's writeback cache sets mtime and ctime itself */
};

struct fs_config fs_default_config(void);

struct caller {
    uid_t uid;
    gid_t gid;
    mode_t umask;
    bool acts_as_root;  /* though what it makes is its own */
    bool drops_setid;   /* changing the contents clears the file's set-id bits */
    bool is_page_cache; /* it passes on a write that was accepted earlier */
    bool (*has_group)(const struct caller *caller, gid_t gid); /* supplementary; may be NULL */
    void *context;
};

struct fs_entry {
    struct inode *inode;
    uint32_t generation;
};

/* Mounting. The device says whether the mount is read-only. These log why they fail. */

struct fs_verdict {
    struct geometry geometry;
    struct ext2_super_block super;
    char read_only_features[256]; /* their names; if there are any, the device must be read-only */
    bool needs_replay;
};

void fs_name_features(const struct ext2_super_block *super, char *names, size_t capacity);
/* Says whether the volume can be mounted, without writing to it. */
int fs_probe(struct device *device, struct fs_verdict *verdict);
/* Linux's, in a dirty journal. Only reads. */
int fs_has_fast_commits(struct device *device, bool *found);
int fs_mount(struct device *device, const struct fs_config *config, struct fs **mounted);
/* No call may be in progress. Ends every use and open file, and frees `fs` even on failure. */
int fs_unmount(struct fs *fs);

struct inode *fs_root(struct fs *fs);
/* True on a read-only mount, and after damage or a failure of the device. */
bool fs_is_read_only(const struct fs *fs);
/* True if any write has failed since the mount. fs_unmount() then fails too. */
bool fs_has_lost_data(const struct fs *fs);
int fs_sync(struct fs *fs);
void fs_statfs(struct fs *fs, struct statvfs *report);
/* Discards the free runs in the range that are long enough. */
int fs_trim(struct fs *fs, uint64_t first_byte, uint64_t bytes, uint64_t least_bytes,
            uint64_t *trimmed_bytes);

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

/* Attributes. */

enum attribute {
    SET_MODE = 1 << 0,
    SET_UID = 1 << 1,
    SET_GID = 1 << 2,
    SET_SIZE = 1 << 3,
    SET_ATIME = 1 << 4,
    SET_MTIME = 1 << 5,
    SET_CTIME = 1 << 6,
};

void fs_getattr(struct inode *inode, struct stat *attributes);
/* Sets the fields in `which`. A time whose tv_nsec is UTIME_NOW means now. */
int fs_setattr(struct fs *fs, const struct caller *caller, struct inode *inode, unsigned which,
               const struct stat *wanted);

/* The flags of lsattr and chattr. */
uint32_t fs_get_flags(struct inode *inode);
int fs_set_flags(struct fs *fs, const struct caller *caller, struct inode *inode, uint32_t flags);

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
/* The file may be closed as soon as `sink` has been called. */
int fs_read(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes, read_sink *sink,
            void *context);
/* Returns the bytes written, or an error if there were none. Of `flags`, O_DIRECT and O_SYNC count.
 */
ssize_t fs_write(struct fs *fs, const struct caller *caller, struct fs_file *file, uint64_t offset,
                 const void *data, size_t bytes, int flags);
/* True if small fsyncs are going on, which would have to wait for the worker that copies it. */
bool fs_write_would_delay_syncs(const struct fs *fs, size_t bytes);
int fs_fallocate(struct fs *fs, const struct caller *caller, struct fs_file *file, int mode,
                 uint64_t offset, uint64_t bytes);
int fs_seek(struct fs *fs, struct fs_file *file, int whence, uint64_t *offset);
int fs_fsync(struct fs *fs, struct fs_file *file, bool data_only);
int fs_fsync_directory(struct fs *fs, struct inode *dir);

/* Passes. Whoever knows one may read its file, until that is closed. */

struct fs_pass {
    uint64_t number;
    uint64_t secret;
};

/* -EBADF if the file is open for writing. */
int fs_issue_pass(struct fs *fs, struct fs_file *file, struct fs_pass *pass, uint32_t *ino);
/* As fs_read(), and says which file it was. -EBADF for a bad pass; -EBUSY while it has a writer. */
int fs_read_by_pass(struct fs *fs, struct fs_pass pass, uint64_t offset, size_t bytes,
                    read_sink *sink, void *context, uint32_t *ino);
