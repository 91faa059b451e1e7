/*
 * What a remount changes besides ro and rw. The kernel's flags are read from the mount table, and
 * ext4's options, which the kernel drops, come from aiosctl. Any thread may call these.
 */
#pragma once

#include "fuse/mount_flags.h"

struct server;

struct reconfiguration {
    pthread_mutex_t mutex;
    struct mount_flags shown; /* when the table was last read */
};

void reconfigure_init(struct server *server);
void reconfigure_follow_flags(struct server *server);
/* Follows the flags too. Returns why nothing was changed, or an empty reason. */
struct reason reconfigure_options(struct server *server, char *list, bool only_checks);
