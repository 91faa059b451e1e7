/*
 * The broker: one small process that keeps the mounter's rights, and never reads the volume. It
 * does for the confined daemon the few things that take more than the daemon has left. Once it has
 * been told of the mount, it trusts no request: none can name a path, or another mount or file.
 *
 * The mount's number may be another's once it has gone, so whatever goes by that number takes the
 * FUSE connection as proof. The daemon can come by no other.
 *
 * A call blocks its thread, and any thread may make one. The broker itself never waits for our
 * mount, so neither does a worker; what may is a *job*, which runs in a child of the broker.
 */
#pragma once

#include "options/options.h"
#include "source/mount_table.h"

/*
 * Call it before any thread or mount exists. The broker closes `private_fd`, and takes over the
 * descriptors that we inherited and no option names. Logs why it fails.
 */
int broker_start(const struct options *options, const char *lock_path, int private_fd);
/* Once, before the daemon is confined. From now on the device reopens its source this way. */
void broker_adopt_mount(struct mount_identity mount, bool is_fuseblk, struct device *device);
/* Waits for it to end. Under auto_unmount it then clears away a dead mount, as after a kill. */
void broker_stop(void);

void broker_syslog(const char *line);
/* Whether that thread has the supplementary group. */
bool broker_thread_has_group(pid_t thread, gid_t gid);
void broker_widen_readahead(int fuse_fd);
/* If the mount is rw by now, the source can be reopened for writing from now on. */
void broker_allow_writing(int fuse_fd);
void broker_remove_lock_file(void);

enum mount_job {
    JOB_COLLECT_PAGES, /* has the kernel send the pages that it holds; -ENOENT with no way in */
    JOB_SET_READ_ONLY,
    JOB_DROP_UNUSED_NAMES,
    JOB_DETACH, /* as mount_detach() */
    MOUNT_JOBS,
};

/* Returns a descriptor that is readable once the job has ended, or a negative errno. */
int broker_start_job(enum mount_job job, int fuse_fd);
/* Takes what broker_start_job() returned, and gives the job's 0 or negative errno. */
int broker_await_job(int job_fd);
