/* Recovering the crashed state in an image: to the end, or until a second crash. */
#pragma once

#include "fs/fs.h"
#include "support/image.h"
#include "trace.h"
#include "verify.h"

struct volume_under_test {
    struct image *image;
    struct fs_config config;
    bool is_image;
    bool has_log_device; /* to aiosfs; otherwise it is a drive */
};

enum replayer {
    BY_AIOSFS,
    BY_KERNEL,
    BY_E2FSCK,
    REPLAYERS
};

/*
 * These leave the image as a kill or a power cut somewhere in a mount and unmount would. After a
 * kill, `until_kill` is what cut_by_kill() returned, good only for trace_free() afterwards. After a
 * power cut it is NULL.
 */
int kill_in_aiosfs_recovery(const struct volume_under_test *volume, struct trace *until_kill,
                            unsigned *random_state);
int cut_in_aiosfs_recovery(const struct volume_under_test *volume, struct trace *until_kill,
                           unsigned *random_state);
int cut_in_kernel_recovery(const struct volume_under_test *volume, unsigned *random_state);

/* Recovers, and has e2fsck -fn and the kernel's view of the files judge the result. */
bool recovers_soundly(const struct volume_under_test *volume, enum replayer replayer,
                      const struct history *history, struct crash crash, unsigned *random_state);
