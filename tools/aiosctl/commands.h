/* aiosctl's commands, and what they share. All log why they fail. */
#pragma once

#include "base/util.h"

/* reach.c. `mountpoint` is PATH_MAX bytes. */
int find_mount(const char *path, char *mountpoint);
/* Gives -ENOTCONN if the daemon is dead. Logs nothing: call cannot_ask() for that. */
int ask(const char *mountpoint, unsigned long request, void *reply);
int cannot_ask(const char *mountpoint, int error);

int show_stats(const char *mountpoint, bool as_json);
int watch_stats(const char *mountpoint, bool as_json);
/* As the helper of umount(8), it never waits for good, nor for a volume with other mounts. */
int unmount(const char *mountpoint, bool is_helper);
/* `options` is as for aiosfs -o, or NULL. */
int probe(const char *source, char *options, bool as_json);
