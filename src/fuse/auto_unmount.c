#include "fuse/auto_unmount.h"

#include "base/log.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    MAX_LOOKS = 200,
    LOOK_INTERVAL_MS = 10,
};

/* While the connection closes, a request fails in other ways, such as ECONNABORTED or ECANCELED. */
static bool is_dead(const char *mountpoint)
{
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

_Noreturn static void stand_by(int fd, const char *mountpoint)
{
    /* It must outlive whatever ends the daemon, and keep nothing of its callers' open. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    dup2(fd, STDIN_FILENO);
    closefrom(STDOUT_FILENO);
    bool is_armed = false;
    char byte;
    while (chdir("/") == 0 && read(STDIN_FILENO, &byte, 1) == 1)
        is_armed = true;
    if (is_armed && is_dead(mountpoint) && umount2(mountpoint, MNT_DETACH | UMOUNT_NOFOLLOW) != 0)
        execlp("fusermount3", "fusermount3", "-u", "-z", "-q", "--", mountpoint, NULL);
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

void auto_unmount_arm(int fd)
{
    if (fd >= 0 && write(fd, "", 1) != 1)
        log_line("the process for auto_unmount is gone");
}
