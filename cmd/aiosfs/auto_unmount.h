/*
 * auto_unmount: a process that clears away the mount if the daemon dies. libfuse's own gives up
 * unless the connection is already gone, and io_uring keeps that open a moment longer.
 */
#pragma once

#include "source/mount_table.h"

/*
 * Call it before any thread or mount exists. Returns a descriptor for auto_unmount_arm(), or a
 * negative errno.
 */
int auto_unmount_start(const char *mountpoint);
/* Says which mount is ours. `fd` may be -1, and stays open until we end. */
void auto_unmount_arm(int fd, struct mount_identity mount);
