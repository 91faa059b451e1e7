#include "auto_unmount.h"

#include "base/log.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    MAX_LOOKS = 200,
    LOOK_INTERVAL_MS = 10,
};

/* While the connection closes, a request fails in other ways, such as ECONNABORTED or ECANCELED. */
static bool is_dead(dev_t volume, const char *mountpoint)
{
    if (mount_identify(AT_FDCWD, mountpoint).volume != volume)
        return false;
    for (unsigned look = 0; look < MAX_LOOKS; look++) {
        struct statfs status;
        if (statfs(mountpoint, &status) == 0 || errno == ENOENT)
            return false;
        if (errno == ENOTCONN)
            return true;
        poll(NULL, 0, LOOK_INTERVAL_MS);
    }
    return false;
}

static bool is_dead_mount(struct libmnt_fs *mount, void *context UNUSED)
{
    return is_dead(mnt_fs_get_devno(mount), mnt_fs_get_target(mount));
}

_Noreturn static void stand_by(int fd, const char *mountpoint)
{
    /* It must outlive whatever ends the daemon, and keep nothing of its callers' open. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    dup2(fd, STDIN_FILENO);
    closefrom(STDOUT_FILENO);
    struct mount_identity ours = {0};
    while (chdir("/") == 0 && read(STDIN_FILENO, &ours, sizeof(ours)) > 0)
        continue;
    /* Once our mount has gone, a live mount may take its numbers. */
    if (ours.volume && (is_dead(ours.volume, mountpoint) ||
                        mount_table_search(OWN_MOUNT_TABLE, ours.volume, is_dead_mount, NULL)))
        mount_detach(ours, mountpoint);
    _exit(EXIT_SUCCESS);
}

int auto_unmount_start(const char *mountpoint)
{
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return log_failure(-errno, "cannot start a process for auto_unmount: %s", strerror(errno));
    if (child == 0)
        stand_by(ends[0], mountpoint);
    close(ends[0]);
    return ends[1];
}

void auto_unmount_arm(int fd, struct mount_identity mount)
{
    if (fd >= 0 && write(fd, &mount, sizeof(mount)) != sizeof(mount))
        log_line("the process for auto_unmount is gone");
}
