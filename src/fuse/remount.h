/*
 * Remounts, which the kernel does not pass on. The main thread learns of them from the mount table.
 * A change that arrives sooner does not wait for that thread.
 *
 * Only the table's flag for the volume itself makes it writable, never a request. That flag takes
 * CAP_SYS_ADMIN over the user namespace that mounted it, which is the daemon's own. A mount that
 * our caller made is not followed at all, since it may say rw whatever we were told.
 */
#pragma once

#include "base/log.h"
#include "sched/lock.h"

struct server;

struct remount {
    atomic_bool has_been_writable;

    /* Changed only by the main thread. */
    atomic_bool is_being_followed;
    bool was_shown_read_only;
    bool are_access_times_paused;

    /* One attempt to make the volume writable runs at a time, and latecomers share its result. */
    pthread_mutex_t mutex;
    struct waitq attempt_ended;
    bool is_attempting;
    struct reason refusal; /* the last one; empty after a success */
};

void remount_init(struct remount *remount, bool is_read_only);
/* On the main thread, whenever the mount table has changed. */
void remount_follow(struct server *server);
/*
 * On the fiber of a request that would change the volume. The change itself finds out if it is
 * allowed.
 */
void remount_before_change(struct server *server);
/* On a fiber: why the volume takes no changes, once any remount is followed. Empty if it does. */
struct reason remount_outcome(struct server *server);
