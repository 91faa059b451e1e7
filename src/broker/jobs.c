/* What is done to the mount from outside. All of it may wait for the daemon. */
#include "broker/internal.h"
#include "options/control.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/major.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    MAX_LOOKS = 200,
    LOOK_INTERVAL_MS = 10,
    FUSE_MINOR = 229,
};

/* The kernel ends a connection before it gives up the mount's number. */
bool is_live_connection(int fd)
{
    struct stat node;
    return fstat(fd, &node) == 0 && S_ISCHR(node.st_mode) &&
           node.st_rdev == makedev(MISC_MAJOR, FUSE_MINOR) &&
           poll(&(struct pollfd){.fd = fd}, 1, 0) == 0;
}

/* Opens nothing of another filesystem, and no pipe or device. */
static int open_if_on(dev_t volume, const char *path)
{
    int handle = open(path, O_PATH);
    if (handle < 0)
        return -1;
    struct stat status;
    int fd = -1;
    if (mount_identify(handle, "").volume == volume && fstat(handle, &status) == 0 &&
        (S_ISDIR(status.st_mode) || S_ISREG(status.st_mode))) {
        char link[32];
        snprintf(link, sizeof(link), "/proc/self/fd/%d", handle);
        fd = open(access(link, F_OK) == 0 ? link : path, O_RDONLY);
    }
    close(handle);
    return fd;
}

static bool sync_through(dev_t volume, const char *path)
{
    int fd = open_if_on(volume, path);
    if (fd < 0)
        return false;
    syncfs(fd);
    ioctl(fd, CONTROL_SYNC, &(struct control_daemon){0});
    close(fd);
    return true;
}

static bool sync_through_mount(struct libmnt_fs *mount, void *context UNUSED)
{
    return sync_through(mnt_fs_get_devno(mount), mnt_fs_get_target(mount));
}

/* No path leads to a mount that is covered or detached, but its users' open files do. */
static bool sync_through_a_user(dev_t volume)
{
    glob_t links = {0};
    glob("/proc/[0-9]*/{cwd,fd/*,map_files/*}", GLOB_BRACE | GLOB_NOSORT, NULL, &links);
    bool is_synced = false;
    for (size_t i = 0; i < links.gl_pathc && !is_synced; i++)
        is_synced = sync_through(volume, links.gl_pathv[i]);
    globfree(&links);
    return is_synced;
}

static int collect_pages(dev_t volume, const char *mountpoint)
{
    bool is_synced = sync_through(volume, mountpoint) ||
                     mount_table_search(OWN_MOUNT_TABLE, volume, sync_through_mount, NULL) ||
                     sync_through_a_user(volume);
    return is_synced ? 0 : -ENOENT;
}

struct remount_job {
    dev_t volume;
    int fuse_fd;
    const char *flag; /* or NULL */
    int result;
};

/* False unless the path leads to the volume. */
static bool remount_at(const char *path, struct remount_job *job)
{
    int root = open(path, O_PATH | O_NOFOLLOW);
    /* After an unmount, another volume may have our number. */
    bool is_ours = root >= 0 && mount_identify(root, "").volume == job->volume &&
                   is_live_connection(job->fuse_fd);
    if (is_ours) {
        /* The remount may wait for the daemon, and must end if that is killed. */
        close(job->fuse_fd);
        int volume = fspick(root, "", FSPICK_EMPTY_PATH);
        bool is_done =
            volume >= 0 &&
            (!job->flag || fsconfig(volume, FSCONFIG_SET_FLAG, job->flag, NULL, 0) == 0) &&
            fsconfig(volume, FSCONFIG_CMD_RECONFIGURE, NULL, NULL, 0) == 0;
        job->result = is_done ? 0 : -errno;
    }
    close(root);
    return is_ours;
}

static bool remount_through(struct libmnt_fs *mount, void *job)
{
    return remount_at(mnt_fs_get_target(mount), job);
}

static int remount(dev_t volume, int fuse_fd, const char *flag)
{
    struct remount_job job = {volume, fuse_fd, flag, -ENOENT};
    mount_table_search(OWN_MOUNT_TABLE, volume, remount_through, &job);
    return job.result;
}

int job_run(const struct broker *broker, enum mount_job job, int fuse_fd)
{
    struct mount_identity mount = broker->mount.identity;
    if (job == JOB_COLLECT_PAGES || job == JOB_DETACH)
        close(fuse_fd);
    if (job == JOB_COLLECT_PAGES)
        return collect_pages(mount.volume, broker->options->mountpoint);
    if (job == JOB_DETACH)
        return mount_detach(mount, broker->options->mountpoint);
    /*
     * A remount that changes nothing drops every unused name. Invalidating names one by one would
     * take no privilege, but it detaches whatever is mounted on them.
     */
    return remount(mount.volume, fuse_fd, job == JOB_SET_READ_ONLY ? "ro" : NULL);
}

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

/* libfuse's own auto_unmount gives up unless the connection has gone, which io_uring delays. */
void clear_away_dead_mount(const struct broker *broker)
{
    struct mount_identity ours = broker->mount.identity;
    const char *mountpoint = broker->options->mountpoint;
    /* Once our mount has gone, a live mount may take its numbers. */
    if (ours.volume && (is_dead(ours.volume, mountpoint) ||
                        mount_table_search(OWN_MOUNT_TABLE, ours.volume, is_dead_mount, NULL)))
        mount_detach(ours, mountpoint);
}
