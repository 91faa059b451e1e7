/* Making a source writable that was opened for reading, and undoing that. */
#include "base/log.h"
#include "base/sysfs.h"
#include "source/claim.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* Through our descriptor, since the source's name may lead elsewhere by now. */
static int reopen_directly(int fd, int flags)
{
    char link[32];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    return open_source(link, flags);
}

struct loop_search {
    unsigned to_skip;
    int flags;
    int result;
};

static int open_if_wanted(void *context, const char *loop_path)
{
    struct loop_search *search = context;
    if (search->to_skip-- > 0)
        return 0;
    int fd = open_source(loop_path, search->flags);
    /* A device whose node is missing may be in use all the same. */
    search->result = fd == -ENOENT ? -ENODEV : fd;
    return -ECANCELED;
}

static int open_loop_directly(int image_fd, unsigned index, int flags)
{
    struct loop_search search = {index, flags, -ENOENT};
    struct stat image;
    if (fstat(image_fd, &image) == 0)
        sysfs_each_loop_on(&image, open_if_wanted, &search);
    return search.result;
}

const struct opener DIRECT_OPENER = {reopen_directly, open_loop_directly};

static int reopen(const struct device *device, int access)
{
    return device->opener->reopen(device->fd, access | (fcntl(device->fd, F_GETFL) & O_DIRECT));
}

bool source_is_given_read_only(const struct device *device)
{
    int given = descriptor_named_by(device->path);
    return given >= 0 && (fcntl(given, F_GETFL) & O_ACCMODE) != O_RDWR;
}

static int make_writable(struct device *device, struct reason *refusal)
{
    if (source_is_given_read_only(device))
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
