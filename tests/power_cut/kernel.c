#include "kernel.h"

#include "base/log.h"
#include "recorder.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

struct loop {
    char path[32];
    int fd;
};

/* Two ways to the same image. The recorded one is slower. */
static struct loop plain;
static struct loop recorded;

static int failed(const char *what)
{
    return log_failure(-errno, "cannot %s: %s", what, strerror(errno));
}

static int try_free_loop_device(int control_fd, int file_fd, struct loop *loop)
{
    snprintf(loop->path, sizeof(loop->path), "/dev/loop%d", ioctl(control_fd, LOOP_CTL_GET_FREE));
    loop->fd = open(loop->path, O_RDWR | O_CLOEXEC);
    if (loop->fd < 0)
        return -errno;
    struct loop_config config = {.fd = file_fd, .info.lo_flags = LO_FLAGS_AUTOCLEAR};
    if (ioctl(loop->fd, LOOP_CONFIGURE, &config) == 0)
        return 0;
    int err = -errno;
    close(loop->fd);
    return err;
}

static int attach(int file_fd, struct loop *loop)
{
    int control_fd = open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    if (control_fd < 0)
        return failed("open /dev/loop-control");
    int err;
    /* Another process may take the free one first. */
    while ((err = try_free_loop_device(control_fd, file_fd, loop)) == -EBUSY)
        continue;
    close(control_fd);
    return err ? log_failure(err, "cannot set up %s: %s", loop->path, strerror(-err)) : 0;
}

static int enter_mount_namespace(void)
{
    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        return failed("enter a mount namespace, which takes root");
    return 0;
}

int kernel_attach(const struct image *image)
{
    int err = enter_mount_namespace();
    int served_fd = err ? err : recorder_start(image, KERNEL_MOUNTPOINT);
    if (served_fd < 0)
        return served_fd;
    /* The recorder must not keep alive a mount that depends on it, so it stays behind. */
    err = enter_mount_namespace();
    if (!err)
        err = attach(served_fd, &recorded);
    close(served_fd);
    return err ? err : attach(image->fd, &plain);
}

static int mount_loop(const struct loop *loop, bool read_only)
{
    /* The image has changed behind the loop device's cache. */
    if (ioctl(loop->fd, BLKFLSBUF, 0) != 0)
        return failed("drop the loop device's cache");
    unsigned long flags = MS_NOATIME | (read_only ? MS_RDONLY : 0);
    if (mount(loop->path, KERNEL_MOUNTPOINT, "ext4", flags, "noinit_itable,errors=remount-ro") != 0)
        return failed("mount with the kernel");
    return 0;
}

static int unmount_loop(const struct loop *loop)
{
    return umount(KERNEL_MOUNTPOINT) == 0 && fsync(loop->fd) == 0 ? 0 : failed("unmount");
}

int kernel_mount(bool read_only)
{
    return mount_loop(&plain, read_only);
}

int kernel_unmount(void)
{
    return unmount_loop(&plain);
}

int kernel_trace_recovery(struct trace *trace)
{
    recorder_clear();
    int err = mount_loop(&recorded, false);
    if (!err)
        err = unmount_loop(&recorded);
    recorder_add_to(trace);
    return err;
}
