/* The command line. */
#pragma once

#include "fs/fs.h"
#include "fuse/owners.h"
#include "lane/lanes.h"

#define FUSE_USE_VERSION 312
#include <fuse_lowlevel.h>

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

struct options {
    char *source;
    char *mountpoint;
    bool foreground;
    bool acts_as_fuse2fs; /* it was called by that name */
    char *lock_path;
    bool auto_unmount;
    bool has_oom_score;
    long oom_score;
    struct owners owners;
    struct sched_config sched;
    struct device_options device;
    struct fs_config fs;
    enum transport_kind transport;
    enum lane_mode lane;
    double attr_timeout_s;
    double entry_timeout_s;
    double negative_timeout_s;
    unsigned max_read;
    struct fuse_conn_info_opts *connection;
    struct fuse_args fuse; /* what is left for libfuse */
};

/* The words that the options take, indexed by their enums. */
extern const char *const POLL_WORDS[];
extern const char *const COMMIT_MODE_WORDS[];
extern const char *const DATA_MODE_WORDS[];
extern const char *const TRANSPORT_WORDS[];
extern const char *const LANE_WORDS[];

/* The defaults. */
void options_init(struct options *options);
/* False if the program should end with `*exit_code`. Free the options either way. */
bool options_parse(int argc, char **argv, struct options *options, int *exit_code);
/* mount_options.c: the argument of one -o. */
bool options_parse_list(char *list, struct options *options);
void options_free(struct options *options);
