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

#define CONTROL_TYPE 0xa5
#define CONTROL_STATS_TEXT _IOR(CONTROL_TYPE, 0xa0, struct control_text)
#define CONTROL_STATS_JSON _IOR(CONTROL_TYPE, 0xa1, struct control_text)
/* Syncs the volume, and says which process to wait for after an unmount. */
#define CONTROL_SYNC _IOR(CONTROL_TYPE, 0xa2, struct control_daemon)

#define AIOSFS_MOUNT_TYPE "fuse.aiosfs"
