/* aiosctl sync and umount. Success means that nothing which was written is lost. */
#include "base/log.h"
#include "commands.h"
#include "options/control.h"
#include "source/locate.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    /* A namespace that is just ending, or a program on its way to exec, soon lets go. */
    HOLDER_WAIT_MS = 500,
    QUIET_WAIT_MS = 10000,
    LAST_WAIT_MS = 50000,
};

/* What must be opened while the mount exists, to learn how it ends. Each but the first may be -1.
 */
struct ending {
    int exit_fd;
    int outcome_fd;
    int unmounted_fd; /* readable once the volume's last mount has gone */
};

static int detach(const char *mountpoint)
{
    if (umount2(mountpoint, UMOUNT_NOFOLLOW) == 0)
        return 0;
    if (errno == EBUSY)
        return log_failure(-EBUSY, "%s is busy; close what is open in it (fuser -vm lists that)",
                           mountpoint);
    if (errno != EPERM)
        return log_failure(-errno, "cannot unmount %s: %s", mountpoint, strerror(errno));

    char *arguments[] = {"fusermount3", "-u", "--", (char *)mountpoint, NULL};
    pid_t child;
    int status = 0;
    int error = posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ);
    if (error)
        return log_failure(-error, "cannot run fusermount3: %s; install fuse3", strerror(error));
    /* The child has said why, if it failed. */
    return waitpid(child, &status, 0) == child && status == 0 ? 0 : -EPERM;
}

static int watch_daemon(const struct control_daemon *daemon, const char **why)
{
    struct stat space = {0};
    stat("/proc/self/ns/pid", &space);
    if (space.st_ino != daemon->pid_namespace) {
        *why = "it runs in another PID namespace";
        return -ESRCH;
    }
    int fd = (int)syscall(SYS_pidfd_open, daemon->pid, 0);
    if (fd >= 0)
        return fd;
    int error = errno;
    *why = strerror(error);
    return -error;
}

static int open_outcome(const char *mountpoint)
{
    struct control_outcome_file file = {0};
    if (ask(mountpoint, CONTROL_OUTCOME_FILE, &file) != 0)
        return -1;
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", file.pid, file.fd);
    struct stat status;
    bool is_it = stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_ino == file.inode;
    return is_it ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

/* Unlike an open file, a watch does not keep the mount busy. */
static int watch_for_unmount(const char *mountpoint)
{
    int fd = inotify_init1(IN_CLOEXEC);
    if (fd < 0 || inotify_add_watch(fd, mountpoint, IN_UNMOUNT) >= 0)
        return fd;
    close(fd);
    return -1;
}

static bool is_readable_within(int fd, int timeout_ms)
{
    return TEMP_FAILURE_RETRY(poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms)) > 0;
}

/* Whatever umount(8) could detach without a helper, it must be able to with one. */
static int detach_without_waiting(const char *mountpoint, const char *why)
{
    char *other = find_other_mount(mount_identify(AT_FDCWD, mountpoint));
    bool is_last = !other;
    free(other);
    int err = detach(mountpoint);
    if (err || !is_last)
        return err;
    return log_failure(-EIO,
                       "unmounted %s, but could not wait for its daemon (%s); the volume is clean "
                       "once that has ended",
                       mountpoint, why);
}

static int wait_for_exit(int exit_fd, bool is_helper)
{
    if (is_readable_within(exit_fd, QUIET_WAIT_MS))
        return 0;
    log_line("still waiting for the daemon to end");
    if (is_readable_within(exit_fd, is_helper ? LAST_WAIT_MS : -1))
        return 0;
    return log_failure(-ETIMEDOUT, "the volume is synced, but its daemon is still running");
}

static int report_loss(const char *mountpoint, int error)
{
    return log_failure(-EIO, "unmounted %s, but not everything could be written (%s); run e2fsck",
                       mountpoint, strerror(error));
}

/* Where the file is closed to us, the sync just before the unmount has to vouch for the volume. */
static int judge_outcome(const char *mountpoint, int outcome_fd)
{
    char outcome = OUTCOME_CLEAN;
    if (outcome_fd >= 0 && pread(outcome_fd, &outcome, 1, 0) != 1)
        return log_failure(-EIO,
                           "unmounted %s, but its daemon died before it had finished; mount again "
                           "to replay the journal",
                           mountpoint);
    return outcome == OUTCOME_CLEAN ? 0 : report_loss(mountpoint, EIO);
}

static int detach_and_wait(const char *mountpoint, const struct control_daemon *daemon,
                           const struct ending *ending, enum unmounting how)
{
    /* Ask before detaching it, since afterwards another mount may take its numbers. */
    struct mount_identity mount = mount_identify(AT_FDCWD, mountpoint);
    char *other = find_other_mount(mount);
    int err = detach(mountpoint);
    /* Mount propagation may have taken the other away too. */
    bool is_held =
        ending->unmounted_fd < 0
            ? other != NULL
            : !is_readable_within(ending->unmounted_fd, err || other ? 0 : HOLDER_WAIT_MS);
    if (!err && !is_held)
        err = wait_for_exit(ending->exit_fd, how == UNMOUNT_AS_HELPER);
    if (!err && daemon->sync_error)
        err = report_loss(mountpoint, daemon->sync_error);
    if (!err && (!is_held || is_readable_within(ending->exit_fd, 0)))
        err = judge_outcome(mountpoint, ending->outcome_fd);
    else if (!err && !other)
        name_hidden_holder(mountpoint, mount.volume, daemon->pid);
    else if (!err && how == UNMOUNT_ONE)
        log_line("unmounted %s and wrote everything, but the volume is still mounted at %s",
                 mountpoint, other);
    free(other);
    return err;
}

int sync_mount(const char *mountpoint)
{
    struct control_daemon daemon = {0};
    int err = ask(mountpoint, CONTROL_SYNC, &daemon);
    if (err)
        return cannot_ask(mountpoint, err);
    if (daemon.sync_error)
        return log_failure(-EIO,
                           "not everything in %s could be written (%s); unmount it and run e2fsck",
                           mountpoint, strerror(daemon.sync_error));
    return 0;
}

int unmount(const char *mountpoint, enum unmounting how)
{
    bool is_helper = how == UNMOUNT_AS_HELPER;
    /* First, so that a daemon which dies at any later point is found out. */
    int outcome_fd = open_outcome(mountpoint);
    struct control_daemon daemon = {0};
    int err = ask(mountpoint, CONTROL_SYNC, &daemon);
    if (err == -ENOTCONN) {
        if (detach(mountpoint) == 0)
            log_line("unmounted %s, but its daemon had died; mount again to replay the journal",
                     mountpoint);
        return err;
    }
    if (err)
        return is_helper ? detach_without_waiting(mountpoint, strerror(-err))
                         : cannot_ask(mountpoint, err);
    const char *why = NULL;
    int daemon_fd = watch_daemon(&daemon, &why);
    if (daemon_fd < 0)
        return is_helper ? detach_without_waiting(mountpoint, why)
                         : log_failure(daemon_fd, "cannot watch the daemon: %s; use umount", why);
    struct ending ending = {daemon_fd, outcome_fd, watch_for_unmount(mountpoint)};
    /* Its descriptors close as the program ends. */
    return detach_and_wait(mountpoint, &daemon, &ending, how);
}

/* To free(); NULL if there is none. */
static char *find_last_mount_of(const char *source, uint64_t *id)
{
    struct libmnt_table *table = mnt_new_table_from_file(OWN_MOUNT_TABLE);
    struct libmnt_iter *cursor = mnt_new_iter(MNT_ITER_BACKWARD);
    char *found = NULL;
    for (struct libmnt_fs *mount; !found && mnt_table_next_fs(table, cursor, &mount) == 0;) {
        if (is_mount_of(mount, source)) {
            found = must_strdup(mnt_fs_get_target(mount));
            *id = mnt_fs_get_id(mount);
        }
    }
    mnt_free_iter(cursor);
    mnt_unref_table(table);
    return found;
}

int unmount_source(const char *source)
{
    char *path = locate_source(source);
    if (!path)
        return -ENOENT;
    uint64_t id;
    char *mountpoint = find_last_mount_of(path, &id);
    int err = mountpoint ? 0
                         : log_failure(-EINVAL,
                                       "%s is not an aiosfs mount, nor the source that one "
                                       "shows; findmnt -t fuse.aiosfs,fuseblk.aiosfs lists them",
                                       source);
    while (mountpoint) {
        err = mount_identify(AT_FDCWD, mountpoint).id == id
                  ? unmount(mountpoint, UNMOUNT_ONE_OF_ALL)
                  : log_failure(-EBUSY, "another mount hides %s; unmount that first", mountpoint);
        free(mountpoint);
        mountpoint = err ? NULL : find_last_mount_of(path, &id);
    }
    free(path);
    return err;
}
