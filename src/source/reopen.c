/* Making a source writable that was opened for reading, and undoing that. */
#include "base/log.h"
#include "source/claim.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* Through our descriptor, since the source's name may lead elsewhere by now. */
static int reopen(const struct device *device, int access)
{
    char link[32];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", device->fd);
    return open_source(link, access | (fcntl(device->fd, F_GETFL) & O_DIRECT));
}

static int make_writable(struct device *device, struct reason *refusal)
{
    /*
     * Whoever gave us the descriptor, such as a container's runtime, meant to grant no more than
     * that.
     */
    int given = descriptor_named_by(device->path);
    if (given >= 0 && (fcntl(given, F_GETFL) & O_ACCMODE) != O_RDWR)
        return give_reason(refusal, -EROFS, "its source was given as a read-only descriptor");
    int is_protected = 0;
    if (!device->is_image && ioctl(device->claim_fds[0], BLKROGET, &is_protected) == 0 &&
        is_protected)
        return give_reason(refusal, -EROFS, "its device is write-protected");
    int fd = reopen(device, O_RDWR);
    if (fd < 0)
        return give_reason(refusal, fd, "its source cannot be opened for writing (%s)",
                           strerror(-fd));
    int err = claim_for_writing(device, fd);
    if (err)
        return give_reason(refusal, err,
                           "its source is in use by another mount or program; end that first");
    device->read_only = false;
    return 0;
}

static void make_read_only(struct device *device)
{
    device->read_only = true;
    /* Or our own open would wait for the lease. */
    claim_drop_lease(device);
    claim_for_reading(device, reopen(device, O_RDONLY));
}

int source_make_writable(struct device *device, struct reason *refusal)
{
    int err = make_writable(device, refusal);
    if (!err && device->log_device && (err = make_writable(device->log_device, refusal)))
        make_read_only(device);
    return err;
}

void source_make_read_only(struct device *device)
{
    make_read_only(device);
    if (device->log_device)
        make_read_only(device->log_device);
}
