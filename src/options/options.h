/* The command line. */
#pragma once

#include "fs/fs.h"
#include "lane/publisher.h"
#include "options/ext4_options.h"
#include "owners/owners.h"
#include "source/source.h"

#define FUSE_USE_VERSION 312
#include <fuse_lowlevel.h>

#define MIN_CACHE_BYTES (8 * MIB)

enum {
    EXIT_USAGE = 1,
    EXIT_NO_LOG_FILE = 2,
    EXIT_MOUNT_FAILED = 32, /* as mount(8) has it */
};

enum transport_kind {
    TRANSPORT_AUTO,
    TRANSPORT_DEV,
    TRANSPORT_URING,
};

enum opens_mode {
    OPENS_AUTO, /* a read-only mount has the kernel send none */
    OPENS_ALWAYS,
};

struct options {
    char *source;
    char *mountpoint;
    bool foreground;
    bool acts_as_fuse2fs; /* it was called by that name */
    char *lock_path;
    bool auto_unmount;
    bool confines;
    bool has_fsname;
    bool has_dirsync;
    bool acts_as_kernel;
    bool forbids_symlinks;
    bool is_for_remount;
    char *subtype; /* NULL unless one was given */
    bool has_oom_score;
    long oom_score;
    struct owners owners;
    struct sched_config sched;
    struct source_options device;
    struct ext4_options ext4; /* they reach `fs` after the superblock's own */
    struct fs_config fs;
    enum transport_kind transport;
    enum lane_mode lane;
    enum opens_mode opens;
    double attr_timeout_s;
    double entry_timeout_s;
    double negative_timeout_s;
    unsigned max_read;
    struct fuse_conn_info_opts *connection;
    struct fuse_args fuse; /* what is left for libfuse */
};

/* The values that the options take, indexed by their enums. */
extern const char *const POLL_NAMES[];
extern const char *const COMMIT_MODE_NAMES[];
extern const char *const DATA_MODE_NAMES[];
extern const char *const TRANSPORT_NAMES[];
extern const char *const LANE_NAMES[];

/* The defaults. */
void options_init(struct options *options);
/* False if the program should end with `*exit_code`. Free the options either way. */
bool options_parse(int argc, char **argv, struct options *options, int *exit_code);
/* mount_options.c: the argument of one -o. */
bool options_parse_list(char *list, struct options *options);
/* Finds ext4's options in a remount's list. Logs why it fails. */
bool options_parse_remount(char *list, struct ext4_options *ext4);
void options_free(struct options *options);
/* True if users other than the daemon's and root may use the mount. */
bool options_admit_others(const struct options *options);
bool libfuse_knows_nosymfollow(void);

/* generic_options.c */
struct option_text;
void generic_option_parse(struct option_text *option, struct options *options);
