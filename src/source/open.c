/* Working out what a source is, and which back end suits it. */
#include "base/log.h"
#include "base/sysfs.h"
#include "lbio_uring/backends.h"
#include "source/claim.h"
#include "source/locate.h"
#include "source/nvme_attach.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    MIN_LBA_BYTES = 512,
    MAX_LBA_BYTES = 4096,
};

static int open_for_io(struct device *device, const char *path, int flags, enum backend_kind kind)
{
    device->fd = open_source(path, (device->read_only ? O_RDONLY : O_RDWR) | flags);
    if (device->fd == -EINVAL && device->is_image)
        return log_failure(-EINVAL, "%s cannot be opened for direct I/O; leave out directio", path);
    if (device->fd < 0)
        return log_open_failure(device, path, device->fd);
    device->backend = kind == BACKEND_SYNC ? &sync_backend : &uring_backend;
    return 0;
}

static int refuse_passthrough(const struct device *device)
{
    return log_failure(-ENODEV, "%s is not an NVMe namespace; leave out backend=nvme",
                       device->path);
}

static uint32_t direct_alignment(int fd)
{
    struct statx status;
    bool is_told = statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
                   (status.stx_mask & STATX_DIOALIGN);
    return is_told ? max_u64(max_u64(status.stx_dio_offset_align, status.stx_dio_mem_align),
                             MIN_LBA_BYTES)
                   : MIN_LBA_BYTES;
}

/* Through the host's page cache, as a loop device does, so any block size works on any host. */
static int open_image(struct device *device, const struct stat *status,
                      const struct source_options *options)
{
    enum backend_kind kind = options->backend;
    if (kind == BACKEND_NVME)
        return refuse_passthrough(device);
    struct statfs host;
    if (kind == BACKEND_AUTO && device->sched->config.poll != POLL_SQPOLL &&
        statfs(device->path, &host) == 0 && host.f_type == TMPFS_MAGIC)
        kind = BACKEND_SYNC;
    device->size_bytes = status->st_size;
    device->is_image = true;
    device->physical_sector_bytes = MAX_LBA_BYTES;
    device->is_direct = options->direct_io;
    device->can_discard = true;
    int err = open_for_io(device, device->path, options->direct_io ? O_DIRECT : 0, kind);
    if (!err && options->direct_io)
        device->lba_bytes = direct_alignment(device->fd);
    if (device->lba_bytes > MAX_LBA_BYTES)
        return log_failure(-EINVAL, "%s allows direct I/O only in large pieces; leave out directio",
                           device->path);
    return err ? err : claim_image(device);
}

static int measure_block_device(struct device *device, const char *path)
{
    int fd = device->claim_fds[0];
    int lba_bytes;
    int is_read_only;
    if (ioctl(fd, BLKGETSIZE64, &device->size_bytes) != 0 ||
        ioctl(fd, BLKSSZGET, &lba_bytes) != 0 || ioctl(fd, BLKROGET, &is_read_only) != 0)
        return log_open_failure(device, path, -errno);
    if (is_read_only && !device->read_only)
        return log_failure(-EROFS, "%s is write-protected; mount with -o ro", path);
    if (lba_bytes > MAX_LBA_BYTES)
        return log_failure(-EOPNOTSUPP, "%s has %d-byte sectors; use a device with at most %d",
                           path, lba_bytes, MAX_LBA_BYTES);
    device->lba_bytes = lba_bytes;
    device->physical_sector_bytes =
        max_u64(sysfs_queue_number(fd, "physical_block_size", 0), lba_bytes);
    device->can_discard = sysfs_queue_number(fd, "discard_max_bytes", 0) > 0;
    return 0;
}

/* `ng_path` is NULL unless the user named the namespace's node. */
static int open_block_device(struct device *device, const char *path, const char *ng_path,
                             enum backend_kind kind)
{
    int err = claim_block_device(device, path);
    if (!err)
        err = measure_block_device(device, path);
    if (err)
        return err;
    if (kind != BACKEND_AUTO && kind != BACKEND_NVME)
        return open_for_io(device, path, O_DIRECT, kind);

    bool insists = kind == BACKEND_NVME || ng_path;
    char sibling[PATH_MAX];
    if (!ng_path && sysfs_ng_sibling(device->claim_fds[0], sibling))
        ng_path = sibling;
    if (!ng_path)
        return insists ? refuse_passthrough(device) : open_for_io(device, path, O_DIRECT, kind);

    const char *why = "";
    err = nvme_attach(device, ng_path, device->claim_fds[0], &why);
    bool is_untrusted = err == -EOPNOTSUPP;
    if (err && (is_untrusted ? kind == BACKEND_NVME : insists))
        return log_failure(err, "cannot use passthrough on %s: %s; try %s with backend=uring",
                           ng_path, why, path);
    device->why_no_passthrough = err ? why : NULL;
    device->lacks_passthrough_rights = err == -EACCES || err == -EPERM;
    return err ? open_for_io(device, path, O_DIRECT, kind) : 0;
}

static bool is_write_protected(const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0 || !(S_ISREG(status.st_mode) || S_ISBLK(status.st_mode)))
        return false;
    int fd = open_source(path, O_RDWR);
    int is_read_only = fd == -EACCES || fd == -EPERM || fd == -EROFS;
    if (fd >= 0 && S_ISBLK(status.st_mode))
        ioctl(fd, BLKROGET, &is_read_only);
    if (fd >= 0)
        close(fd);
    return is_read_only;
}

/* The volume is looked for in pieces that direct I/O would refuse, and through the same file. */
static int locate_buffered(struct device *device, const struct source_options *options)
{
    if (!device->is_image || !options->direct_io)
        return locate_volume(device, options);
    int flags = fcntl(device->fd, F_GETFL);
    fcntl(device->fd, F_SETFL, flags & ~O_DIRECT);
    int err = locate_volume(device, options);
    if (!err && fcntl(device->fd, F_SETFL, flags) != 0)
        err = log_open_failure(device, device->path, -errno);
    return err;
}

static int open_by_type(struct device *device, const struct source_options *options)
{
    enum backend_kind kind = options->backend;
    struct stat status;
    char sibling[PATH_MAX];
    if (stat(device->path, &status) != 0)
        return log_open_failure(device, device->path, -errno);
    bool is_namespace = S_ISCHR(status.st_mode) && sysfs_block_sibling(status.st_rdev, sibling);
    if (options->may_fall_back_to_read_only && !device->read_only)
        device->read_only = is_write_protected(is_namespace ? sibling : device->path);
    if (S_ISREG(status.st_mode))
        return open_image(device, &status, options);
    if (S_ISBLK(status.st_mode))
        return open_block_device(device, device->path, NULL, kind);
    if (is_namespace)
        return open_block_device(device, sibling, device->path, kind);
    return log_failure(-ENOTBLK,
                       "%s is not an ext4 volume; give an image, a block device or /dev/ngXnY",
                       device->path);
}

static const char *why_no_iopoll(const struct device *device)
{
    struct stat status;
    if (fstat(device->fd, &status) != 0 || S_ISREG(status.st_mode))
        return "it is an image";
    if (sysfs_queue_number(device->claim_fds[0], "io_poll", 0) == 0)
        return "its driver has no poll queues, which NVMe gets from nvme.poll_queues";
    if (S_ISCHR(status.st_mode) && kernel_is_older_than("6.12"))
        return "polled passthrough can crash Linux before 6.12";
    return NULL;
}

static int check_poll_mode(const struct device *device)
{
    enum poll_mode mode = device->sched->config.poll;
    if (mode != POLL_IOPOLL && mode != POLL_SQPOLL)
        return 0;
    const char *why = mode == POLL_IOPOLL ? why_no_iopoll(device) : NULL;
    if (!why && !device->backend->uses_ring)
        why = "backend=sync uses no ring";
    const char *name = mode == POLL_IOPOLL ? "iopoll" : "sqpoll";
    return why ? log_failure(-EOPNOTSUPP, "%s cannot do poll=%s: %s; leave out poll=%s",
                             device->path, name, why, name)
               : 0;
}

int source_open(struct sched *sched, const char *path, const struct source_options *options,
                struct device **opened)
{
    struct source_options possible = *options;
    if (sched->ring_error &&
        (options->backend == BACKEND_NVME || options->backend == BACKEND_URING))
        return log_failure(sched->ring_error, "the kernel refuses io_uring: %s; leave out backend=",
                           strerror(-sched->ring_error));
    if (sched->ring_error)
        possible.backend = BACKEND_SYNC;

    struct device *device = device_create(sched, path);
    device->opener = &DIRECT_OPENER;
    device->read_only = options->read_only;
    device->only_looks = options->only_looks;
    int err = open_by_type(device, &possible);
    if (!err)
        err = locate_buffered(device, options);
    if (!err)
        err = check_poll_mode(device);
    if (!err)
        err = claim_volume(device);
    if (err) {
        source_close(device);
        return err;
    }
    *opened = device;
    return 0;
}

static void close_and_release(struct device *device)
{
    int claims[MAX_CLAIMS];
    unsigned count = device->claim_count;
    memcpy(claims, device->claim_fds, sizeof(claims));
    claim_refresh_readers(device);
    device_close(device);
    for (unsigned i = 0; i < count; i++) {
        /* An inherited descriptor would keep its lock for as long as its giver has it. */
        flock(claims[i], LOCK_UN);
        close(claims[i]);
    }
}

void source_close(struct device *device)
{
    if (device->log_device)
        close_and_release(device->log_device);
    close_and_release(device);
}
