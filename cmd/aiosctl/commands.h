/* aiosctl's commands, and what they share. All log why they fail. */
#pragma once

#include "source/mount_table.h"

/* connect.c. `mountpoint` is PATH_MAX bytes. */
int find_mount(const char *path, char *mountpoint);
/* Gives -ENOTCONN if the daemon is dead. Logs nothing: call cannot_ask() for that. */
int ask(const char *mountpoint, unsigned long request, void *reply);
int cannot_ask(const char *mountpoint, int error);

/* holders.c. Another mount of the volume in this namespace, as a path to free(), or NULL. */
char *find_other_mount(struct mount_identity mount);
void name_hidden_holder(const char *mountpoint, dev_t volume, pid_t daemon);

int show_stats(const char *mountpoint, bool as_json);
int watch_stats(const char *mountpoint, bool as_json);
int check_writable(const char *mountpoint);
int change_options(const char *mountpoint, char *options, bool only_checks);
int sync_mount(const char *mountpoint);
/* As the helper of umount(8), it never waits for good, and unmounts even if it cannot wait. */
int unmount(const char *mountpoint, bool is_helper);
/* `options` is as for aiosfs -o, or NULL. */
int probe(const char *source, char *options, bool as_json);
