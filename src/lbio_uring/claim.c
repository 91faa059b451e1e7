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
/* Far past any data, so that a lock on a partition is no obstacle. */
#define FIRST_LOCKED_BYTE (INT64_C(1) << 62)

static bool pause_before_retry(uint64_t deadline_ns)
{
    if (monotonic_ns() >= deadline_ns)
        return false;
    fiber_sleep(5 * NS_PER_MS);
    return true;
}

int descriptor_named_by(const char *path)
{
    static const char *const folders[] = {"/proc/self/fd/", "/dev/fd/"};
    for (size_t i = 0; i < ARRAY_LEN(folders); i++) {
        if (strncmp(path, folders[i], strlen(folders[i])) != 0)
            continue;
        const char *digits = path + strlen(folders[i]);
        size_t count = strspn(digits, "0123456789");
        return count > 0 && count < 10 && !digits[count] ? (int)strtol(digits, NULL, 10) : -1;
    }
    return -1;
}

int open_source(const char *path, int flags)
{
    int fd = open(path, flags | O_CLOEXEC);
    if (fd >= 0)
        return fd;
    int err = -errno;
    int given = descriptor_named_by(path);
    int access = given < 0 ? -1 : fcntl(given, F_GETFL) & O_ACCMODE;
    bool serves = !(flags & ~O_ACCMODE) && (access == O_RDWR || access == flags);
    return serves && (fd = fcntl(given, F_DUPFD_CLOEXEC, 0)) >= 0 ? fd : err;
}

static uint64_t claim_deadline(const struct device *device)
{
    return device->only_looks ? 0 : monotonic_ns() + CLAIM_PATIENCE_NS;
}

/* True if a mount would fail, but the caller only wants to know. */
static bool excuses(struct device *device, int error)
{
    bool is_excused = error == -EBUSY && device->only_looks;
    device->is_in_use |= is_excused;
    return is_excused;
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
    uint64_t deadline_ns = claim_deadline(device);
    for (;;) {
        int fd = open_source(path, O_RDONLY | O_EXCL);
        if (excuses(device, fd))
            fd = open_source(path, O_RDONLY);
        if (fd >= 0) {
            keep(device, fd);
            return 0;
        }
        if (fd != -EBUSY || !pause_before_retry(deadline_ns))
            return fd;
    }
}

static bool is_on_network(int fd)
{
    struct statfs host;
    uint32_t type = fstatfs(fd, &host) == 0 ? host.f_type : 0;
    return type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC;
}

static int lock_file(struct device *device, const char *path, int kind)
{
    int fd = open_source(path, O_RDONLY);
    if (fd < 0)
        return fd;
    keep(device, fd);
    /* There flock() is a range lock, and would meet our caller's. The lock on one byte serves. */
    if (is_on_network(fd))
        return 0;
    uint64_t deadline_ns = claim_deadline(device);
    /* Any other error means a filesystem without locks, which is no reason to refuse. */
    while (flock(fd, kind | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        if (!pause_before_retry(deadline_ns))
            return excuses(device, -EBUSY) ? 0 : -EBUSY;
    return 0;
}

static int claim_loop_device(void *context, const char *loop_path)
{
    struct device *device = context;
    int err = open_exclusive(device, loop_path);
    if (err && excuses(device, -EBUSY))
        return 0;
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

/* Callers such as Apptainer lock the whole image while we serve it. */
static bool is_another_kind_of_lock(int fd, struct flock wanted)
{
    return fcntl(fd, F_OFD_GETLK, &wanted) == 0 && wanted.l_type != F_UNLCK &&
           wanted.l_start < FIRST_LOCKED_BYTE;
}

int claim_after_stray_writes(struct device *device)
{
    /* One byte for each partition, since they share a namespace's node. */
    struct flock lock = {
        .l_type = device->read_only ? F_RDLCK : F_WRLCK,
        .l_whence = SEEK_SET,
        .l_start = FIRST_LOCKED_BYTE + device->nvme_first_lba,
        .l_len = 1,
    };
    if (device->only_looks)
        return 0;
    uint64_t deadline_ns = is_on_network(device->fd) ? claim_deadline(device)
                                                     : monotonic_ns() + STRAY_WRITE_PATIENCE_NS;
    while (fcntl(device->fd, F_OFD_SETLK, &lock) != 0 && errno == EAGAIN &&
           !is_another_kind_of_lock(device->fd, lock))
        if (!pause_before_retry(deadline_ns))
            return log_open_failure(device, device->path, -EBUSY);
    return 0;
}
