/* aiosctl: looks into a running mount, or unmounts it and waits. */
#include "base/log.h"
#include "fuse/control.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <mntent.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define QUIET_WAIT_MS 10000

static const char USAGE[] =
    "usage: aiosctl stats MOUNTPOINT [--json]   show the set-up, counters and latencies\n"
    "       aiosctl umount MOUNTPOINT           unmount, and wait until the volume is clean\n";

/* A mount whose daemon has died cannot be looked at, but its parent can. */
static bool resolve(const char *path, char *resolved)
{
    if (realpath(path, resolved))
        return true;
    if (errno != ENOTCONN)
        return false;
    char *folder = must_strdup(path);
    char *name = must_strdup(path);
    bool found = realpath(dirname(folder), resolved) != NULL;
    size_t used = found && resolved[1] ? strlen(resolved) : 0;
    snprintf(resolved + used, PATH_MAX - used, "/%s", basename(name));
    free(folder);
    free(name);
    return found;
}

static int find_mount(const char *path, char *mountpoint)
{
    if (!resolve(path, mountpoint))
        return log_failure(-errno, "cannot find %s: %s", path, strerror(errno));
    FILE *table = setmntent("/proc/self/mounts", "re");
    if (!table)
        return log_failure(-errno, "cannot read /proc/self/mounts: %s", strerror(errno));
    bool is_ours = false;
    /* The last one listed is on top. */
    for (const struct mntent *mount; (mount = getmntent(table));)
        if (strcmp(mount->mnt_dir, mountpoint) == 0)
            is_ours = strcmp(mount->mnt_type, AIOSFS_MOUNT_TYPE) == 0;
    endmntent(table);
    if (!is_ours)
        return log_failure(-EINVAL, "%s is not an aiosfs mount; findmnt -t %s lists them", path,
                           AIOSFS_MOUNT_TYPE);
    return 0;
}

static int ask(const char *mountpoint, unsigned long request, void *reply)
{
    int fd = open(mountpoint, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int err = ioctl(fd, request, reply) != 0 ? -errno : 0;
    close(fd);
    return err;
}

static int cannot_ask(const char *mountpoint, int error)
{
    const char *remedy = error == -ENOTCONN ? "it has died; run aiosctl umount"
                                            : "run as root, or as the user who mounted it";
    return log_failure(error, "cannot reach the daemon of %s: %s; %s", mountpoint, strerror(-error),
                       remedy);
}

static int show_stats(const char *mountpoint, bool as_json)
{
    struct control_text reply = {0};
    int err = ask(mountpoint, as_json ? CONTROL_STATS_JSON : CONTROL_STATS_TEXT, &reply);
    if (err)
        return cannot_ask(mountpoint, err);
    printf("%.*s", (int)sizeof(reply.text), reply.text);
    return fflush(stdout) == 0 ? 0 : log_failure(-errno, "cannot write: %s", strerror(errno));
}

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
    /* It has said why, if it failed. */
    return waitpid(child, &status, 0) == child && status == 0 ? 0 : -EPERM;
}

static int watch_daemon(const struct control_daemon *daemon)
{
    struct stat space = {0};
    stat("/proc/self/ns/pid", &space);
    if (space.st_ino != daemon->pid_namespace)
        return log_failure(-ESRCH, "the daemon runs in another PID namespace; run aiosctl there");
    int fd = (int)syscall(SYS_pidfd_open, daemon->pid, 0);
    return fd < 0 ? log_failure(-errno, "cannot watch the daemon: %s", strerror(errno)) : fd;
}

static void wait_for_exit(int daemon_fd)
{
    struct pollfd ended = {daemon_fd, POLLIN, 0};
    if (TEMP_FAILURE_RETRY(poll(&ended, 1, QUIET_WAIT_MS)) > 0)
        return;
    log_line("still waiting for the daemon; a bind mount or another mount namespace may hold it");
    TEMP_FAILURE_RETRY(poll(&ended, 1, -1));
}

static int unmount(const char *mountpoint)
{
    struct control_daemon daemon = {0};
    int err = ask(mountpoint, CONTROL_SYNC, &daemon);
    if (err == -ENOTCONN) {
        if (detach(mountpoint) == 0)
            log_line("unmounted %s, but its daemon had died; mount again to replay the journal",
                     mountpoint);
        return err;
    }
    int daemon_fd = err ? cannot_ask(mountpoint, err) : watch_daemon(&daemon);
    if (daemon_fd < 0)
        return daemon_fd;
    err = detach(mountpoint);
    if (!err)
        wait_for_exit(daemon_fd);
    close(daemon_fd);
    if (!err && daemon.sync_error)
        return log_failure(-EIO,
                           "unmounted %s, but not everything could be written (%s); run e2fsck",
                           mountpoint, strerror(daemon.sync_error));
    return err;
}

int main(int argc, char **argv)
{
    const char *words[2];
    size_t count = 0;
    bool as_json = false;
    for (int i = 1; i < argc; i++) {
        bool wants_help = strcmp(argv[i], "-h") == 0 || strcmp(argv[i], "--help") == 0;
        if (wants_help || strcmp(argv[i], "-V") == 0 || strcmp(argv[i], "--version") == 0)
            return fputs(wants_help ? USAGE : "aiosctl " AIOSFS_VERSION "\n", stdout) < 0;
        if (strcmp(argv[i], "--json") == 0)
            as_json = true;
        else if (argv[i][0] == '-')
            return log_failure(EXIT_FAILURE, "unknown option %s; see aiosctl --help", argv[i]);
        else if (count++ < ARRAY_LEN(words))
            words[count - 1] = argv[i];
    }
    bool is_stats = count == 2 && strcmp(words[0], "stats") == 0;
    if (!is_stats && (count != 2 || as_json || strcmp(words[0], "umount") != 0))
        return log_failure(EXIT_FAILURE,
                           "usage: aiosctl stats|umount MOUNTPOINT; see aiosctl --help");

    char mountpoint[PATH_MAX];
    int err = find_mount(words[1], mountpoint);
    if (!err)
        err = is_stats ? show_stats(mountpoint, as_json) : unmount(mountpoint);
    return err ? EXIT_FAILURE : EXIT_SUCCESS;
}
