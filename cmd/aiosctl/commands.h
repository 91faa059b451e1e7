/* aiosctl's commands, and what they share. All log why they fail. */
#pragma once

#include "source/mount_table.h"

/* connect.c. `mountpoint` is PATH_MAX bytes. */
int find_mount(const char *path, char *mountpoint);
/* False for a mount point, and for anything that no volume could be in. Logs nothing. */
bool names_a_source(const char *path);
/* By the name that the mount table shows. */
bool is_mount_of(struct libmnt_fs *mount, const char *source);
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

enum unmounting {
    UNMOUNT_ONE,
    UNMOUNT_ONE_OF_ALL, /* so the volume's other mounts need no mention */
    UNMOUNT_AS_HELPER, /* of umount(8): never waits for good, and unmounts even if it cannot wait */
};

int unmount(const char *mountpoint, enum unmounting how);
/* Each of its mounts. */
int unmount_source(const char *source);
/* `options` is as for aiosfs -o, or NULL. */
int probe(const char *source, char *options, bool as_json);
