#include "kernel.h"

#include "base/log.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

static char loop_path[32];
static int loop_fd = -1;

static int failed(const char *what)
{
    return log_failure(-errno, "cannot %s: %s", what, strerror(errno));
}

static int try_free_loop_device(int control_fd, const struct image *image)
{
    snprintf(loop_path, sizeof(loop_path), "/dev/loop%d", ioctl(control_fd, LOOP_CTL_GET_FREE));
    loop_fd = open(loop_path, O_RDWR | O_CLOEXEC);
    if (loop_fd < 0)
        return -errno;
    struct loop_config config = {.fd = image->fd, .info.lo_flags = LO_FLAGS_AUTOCLEAR};
    if (ioctl(loop_fd, LOOP_CONFIGURE, &config) == 0)
        return 0;
    int err = -errno;
    close(loop_fd);
    return err;
}

int kernel_attach(const struct image *image)
{
    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        return failed("enter a mount namespace, which takes root");
    int control_fd = open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    if (control_fd < 0)
        return failed("open /dev/loop-control");
    int err;
    /* Another process may take the free one first. */
    while ((err = try_free_loop_device(control_fd, image)) == -EBUSY)
        continue;
    close(control_fd);
    return err ? log_failure(err, "cannot set up %s: %s", loop_path, strerror(-err)) : 0;
}

int kernel_mount(bool read_only)
{
    /* The image has changed behind the loop device's cache. */
    if (ioctl(loop_fd, BLKFLSBUF, 0) != 0)
        return failed("drop the loop device's cache");
    unsigned long flags = MS_NOATIME | (read_only ? MS_RDONLY : 0);
    if (mount(loop_path, KERNEL_MOUNTPOINT, "ext4", flags, "noinit_itable,errors=remount-ro") != 0)
        return failed("mount with the kernel");
    return 0;
}

int kernel_unmount(void)
{
    return umount(KERNEL_MOUNTPOINT) == 0 && fsync(loop_fd) == 0 ? 0 : failed("unmount");
}
