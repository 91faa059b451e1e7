/*
 * Mounts by identity, since a path may lead to another mount by the time it is used. Nothing here
 * sends a request to a daemon, so it works on a mount that is dead or not yet served.
 */
#pragma once

#include "base/util.h"

#include <libmount.h>
#include <sys/types.h>

#define OWN_MOUNT_TABLE "/proc/self/mountinfo"

struct mount_identity {
    dev_t volume; /* shared with its bind mounts; 0 if unknown */
    uint64_t id;
};

/* Of the mount that `path` leads to, or of `folder_fd` itself if `path` is empty. */
struct mount_identity mount_identify(int folder_fd, const char *path);

/* Visits each mount of `volume` in a mountinfo file until `visit` returns true, and says if it did.
 */
bool mount_table_search(const char *mountinfo, dev_t volume,
                        bool (*visit)(struct libmnt_fs *mount, void *context), void *context);

enum shown_access {
    NOT_SHOWN,
    SHOWN_READ_ONLY,
    SHOWN_WRITABLE,
};

/* The flag of the volume itself, whatever those of its mounts are. */
enum shown_access mount_shown_access(dev_t volume);

/* From now on our own table is read through the descriptor that this returns, unless that is -1. */
int mount_table_keep_open(void);

/*
 * Detaches the mount, wherever it has been moved; `made_at` is tried if the table is unreadable.
 * One that is gone is no failure. Gives -EBUSY if another mount is over it or inside it.
 */
int mount_detach(struct mount_identity mount, const char *made_at);
