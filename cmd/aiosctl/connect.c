/* Finding a mount, and asking its daemon. */
#include "base/log.h"
#include "base/sysfs.h"
#include "commands.h"
#include "options/control.h"
#include "source/locate.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* A request that the daemon's death cuts short fails differently from those that follow it. */
static int last_error(void)
{
    return errno == ECONNABORTED || errno == ECANCELED ? -ENOTCONN : -errno;
}

/* A mount whose daemon has died cannot be looked at, but its parent can. */
static bool resolve(const char *path, char *resolved)
{
    if (realpath(path, resolved))
        return true;
    if (last_error() != -ENOTCONN)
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

static bool is_marked_as_ours(const struct mntent *mount)
{
    const char *suffix = strrchr(mount->mnt_type, '.');
    return strncmp(mount->mnt_type, "fuse", strlen("fuse")) == 0 &&
           ((suffix && strcmp(suffix, AIOSFS_TYPE_SUFFIX) == 0) ||
            hasmntopt(mount, "max_read=" AIOSFS_MAX_READ_MARK));
}

static FILE *open_table(void)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    if (!table)
        log_line("cannot read /proc/self/mounts: %s", strerror(errno));
    return table;
}

/* 1, 0 or a negative errno. */
static int is_our_mount(const char *mountpoint)
{
    FILE *table = open_table();
    if (!table)
        return -EIO;
    bool is_ours = false;
    /* The last one listed is on top. */
    for (const struct mntent *mount; (mount = getmntent(table));)
        if (strcmp(mount->mnt_dir, mountpoint) == 0)
            is_ours = is_marked_as_ours(mount);
    endmntent(table);
    return is_ours;
}

int find_mount(const char *path, char *mountpoint)
{
    if (!resolve(path, mountpoint))
        return log_failure(-errno, "cannot find %s: %s", path, strerror(errno));
    int found = is_our_mount(mountpoint);
    if (found == 0)
        return log_failure(
            -EINVAL, "%s is not an aiosfs mount; findmnt -t fuse.aiosfs,fuseblk.aiosfs lists them",
            path);
    return found < 0 ? found : 0;
}

bool names_a_source(const char *path)
{
    struct statx status;
    if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE, &status) != 0)
        return errno == ENOENT && source_is_tag(path);
    /* A file may be a bind mount, and a device's node may be one in a container. */
    bool is_mount = status.stx_attributes & STATX_ATTR_MOUNT_ROOT;
    char resolved[PATH_MAX];
    return !S_ISDIR(status.stx_mode) &&
           !(is_mount && resolve(path, resolved) && is_our_mount(resolved) > 0);
}

/* A namespace may be listed under either of its nodes. */
static void name_block_device(const char *path, char *name)
{
    struct stat status;
    bool is_node = strncmp(path, "/dev/", strlen("/dev/")) == 0 && stat(path, &status) == 0;
    if (!is_node || !S_ISCHR(status.st_mode) || !sysfs_block_sibling(status.st_rdev, name))
        snprintf(name, PATH_MAX, "%s", path);
}

bool is_mount_of(struct libmnt_fs *mount, const char *source)
{
    struct mntent *entry = NULL;
    bool is_ours =
        mnt_fs_to_mntent(mount, &entry) == 0 && entry->mnt_fsname && is_marked_as_ours(entry);
    char wanted[PATH_MAX];
    char listed[PATH_MAX] = "";
    name_block_device(source, wanted);
    if (is_ours)
        name_block_device(entry->mnt_fsname, listed);
    mnt_free_mntent(entry);
    return strcmp(listed, wanted) == 0;
}

int ask(const char *mountpoint, unsigned long request, void *reply)
{
    /* A bind mount may be of a pipe or a device, and opening that would not reach the daemon. */
    struct stat status;
    if (stat(mountpoint, &status) == 0 && !S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode))
        return -ENOTDIR;
    int fd = open(mountpoint, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return last_error();
    /* Mapped pages come first. The daemon knows of any that it refuses. */
    if (request == CONTROL_SYNC)
        syncfs(fd);
    int err = ioctl(fd, request, reply) != 0 ? last_error() : 0;
    close(fd);
    return err;
}

int cannot_ask(const char *mountpoint, int error)
{
    const char *remedy = "name another mount of the volume";
    if (error == -ENOTCONN)
        remedy = "it has died; run aiosctl umount";
    else if (error == -EACCES || error == -EPERM)
        remedy = "run as the user who mounted it, or as root if it has allow_other";
    return log_failure(error, "cannot reach the daemon of %s: %s; %s", mountpoint, strerror(-error),
                       remedy);
}
