/* What aiosctl asks of a mount, as ioctls on any directory in it. Needs no libfuse. */
#pragma once

#include <stdint.h>
#include <sys/ioctl.h>

struct control_text {
    char text[16 * 1024 - 1]; /* the most that an ioctl number can describe */
};

struct control_daemon {
    uint64_t pid_namespace; /* the inode number of /proc/self/ns/pid */
    int32_t pid;
    int32_t sync_error; /* a positive errno if not everything could be made durable */
};

/*
 * The daemon's outcome is known only after its mount has gone. It leaves that in a file in memory,
 * which can be opened beforehand as /proc/PID/fd/N, and which stays empty if the daemon is killed.
 */
struct control_outcome_file {
    uint64_t inode;
    int32_t pid; /* as the daemon's /proc numbers it */
    int32_t fd;
};

struct control_remount {
    uint8_t only_checks;
    char text[4095]; /* the options; in the reply, why they were refused, or nothing */
};

enum {
    OUTCOME_CLEAN = 'c',
    OUTCOME_FAILED = 'f',
};

#define CONTROL_TYPE 0xa5
#define CONTROL_STATS_TEXT _IOR(CONTROL_TYPE, 0xa0, struct control_text)
#define CONTROL_STATS_JSON _IOR(CONTROL_TYPE, 0xa1, struct control_text)
/* Leaves the volume clean, and says which process to wait for after an unmount. */
#define CONTROL_SYNC _IOR(CONTROL_TYPE, 0xa2, struct control_daemon)
#define CONTROL_OUTCOME_FILE _IOR(CONTROL_TYPE, 0xa3, struct control_outcome_file)
/* Why the volume takes no changes, once any remount has been followed. Empty if it does. */
#define CONTROL_WHY_READ_ONLY _IOR(CONTROL_TYPE, 0xa4, struct control_text)
#define CONTROL_REMOUNT _IOWR(CONTROL_TYPE, 0xa5, struct control_remount)

/*
 * The mount table alone tells our mounts from others, so it works on a dead one and sends nothing
 * to a stranger. The type ends in AIOSFS_TYPE_SUFFIX, or else max_read= is "AIOS" in ASCII: that is
 * the one number of our choice which the table shows, and so large that it limits nothing.
 */
#define AIOSFS_TYPE_SUFFIX ".aiosfs"
#define AIOSFS_MAX_READ_MARK "1095323475"
