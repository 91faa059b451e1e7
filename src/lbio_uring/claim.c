#include "lbio_uring/claim.h"

#include "base/log.h"
#include "lbio_uring/sysfs.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>
#include <unistd.h>

/* umount(8) returns before the daemon has let go, so a mount right behind it waits a little. */
#define CLAIM_PATIENCE_NS (2 * NS_PER_S)
#define STRAY_WRITE_PATIENCE_NS (30 * NS_PER_S)

static bool pause_before_retry(uint64_t deadline_ns)
{
    if (monotonic_ns() >= deadline_ns)
        return false;
    fiber_sleep(5 * NS_PER_MS);
    return true;
}

int log_open_failure(const struct device *device, const char *path, int error)
{
    const char *remedy = "check the path";
    if (error == -EBUSY)
        return log_failure(error, "%s is already mounted or in use; unmount it first", path);
    if (error == -EACCES || error == -EPERM || error == -EROFS)
        remedy = device->read_only ? "run as a user who may read it"
                                   : "run as a user who may write to it, or mount with -o ro";
    return log_failure(error, "cannot open %s: %s; %s", path, strerror(-error), remedy);
}

static void keep(struct device *device, int fd)
{
    if (device->claim_count < MAX_CLAIMS)
        device->claim_fds[device->claim_count++] = fd;
    else
        close(fd);
}

/* O_EXCL on a block device keeps out mount, mke2fs and e2fsck. */
static int open_exclusive(struct device *device, const char *path)
{
    uint64_t deadline_ns = monotonic_ns() + CLAIM_PATIENCE_NS;
    for (;;) {
        int fd = open(path, O_RDONLY | O_EXCL | O_CLOEXEC);
        if (fd >= 0) {
            keep(device, fd);
            return 0;
        }
        int err = -errno;
        if (err != -EBUSY || !pause_before_retry(deadline_ns))
            return err;
    }
}

static int lock_file(struct device *device, const char *path, int kind)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    keep(device, fd);
    uint64_t deadline_ns = monotonic_ns() + CLAIM_PATIENCE_NS;
    /* Any other error means a filesystem without locks, which is no reason to refuse. */
    while (flock(fd, kind | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        if (!pause_before_retry(deadline_ns))
            return -EBUSY;
    return 0;
}

static int claim_loop_device(void *context, const char *loop_path)
{
    struct device *device = context;
    int err = open_exclusive(device, loop_path);
    if (err)
        log_line("%s is already mounted or in use through %s; unmount and detach that first",
                 device->path, loop_path);
    return err ? -EBUSY : 0;
}

int claim_image(struct device *device)
{
    int err = lock_file(device, device->path, device->read_only ? LOCK_SH : LOCK_EX);
    if (err)
        return log_open_failure(device, device->path, err);
    struct stat image;
    if (fstat(device->claim_fds[0], &image) != 0)
        return log_open_failure(device, device->path, -errno);
    return sysfs_each_loop_on(&image, claim_loop_device, device);
}

int claim_block_device(struct device *device, const char *path)
{
    int err = open_exclusive(device, path);
    if (err)
        return log_open_failure(device, path, err);
    /* Shared, because other loop devices may serve other partitions of the same image. */
    char image[PATH_MAX];
    if (sysfs_loop_backing_file(device->claim_fds[0], image) &&
        lock_file(device, image, LOCK_SH) == -EBUSY)
        return log_open_failure(device, image, -EBUSY);
    return 0;
}

static bool is_network_filesystem(const struct statfs *host)
{
    uint32_t type = host->f_type;
    return type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC;
}

int claim_after_stray_writes(struct device *device)
{
    /* One byte for each partition, since they share a namespace's node. */
    struct flock lock = {
        .l_type = device->read_only ? F_RDLCK : F_WRLCK,
        .l_whence = SEEK_SET,
        .l_start = device->nvme_first_lba,
        .l_len = 1,
    };
    /* These build flock() from range locks, so our own claim would stand in the way. */
    struct statfs host;
    if (fstatfs(device->fd, &host) == 0 && is_network_filesystem(&host))
        return 0;
    uint64_t deadline_ns = monotonic_ns() + STRAY_WRITE_PATIENCE_NS;
    while (fcntl(device->fd, F_OFD_SETLK, &lock) != 0 && errno == EAGAIN)
        if (!pause_before_retry(deadline_ns))
            return log_open_failure(device, device->path, -EBUSY);
    return 0;
}
