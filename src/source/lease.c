/* The write lease on an image, which makes whoever opens it wait; see claim.h. */
#include "source/claim.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#define LEASE_PATIENCE_NS (200 * NS_PER_MS)

/* SIGIO is fatal by default. A daemon that blocks it still gets it from its signalfd. */
static void ignore_sigio(void)
{
    signal(SIGIO, SIG_IGN);
}

static int take_lease(struct device *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    /* On a descriptor that was given to us, a lease could outlive us. */
    if (!device->is_image || device->fd < 0 || descriptor_named_by(device->path) >= 0)
        return -EOPNOTSUPP;
    pthread_once(&once, ignore_sigio);
    /* Left to itself the kernel signals only if the main thread asks. Each lease resets this. */
    bool is_taken =
        fcntl(device->fd, F_SETOWN, getpid()) == 0 && fcntl(device->fd, F_SETLEASE, F_WRLCK) == 0;
    return is_taken ? 0 : -errno;
}

bool claim_lease(struct device *device)
{
    return take_lease(device) == 0;
}

bool claim_lease_after_reopening(struct device *device)
{
    uint64_t deadline_ns = monotonic_ns() + LEASE_PATIENCE_NS;
    int err = take_lease(device);
    while (err == -EAGAIN && pause_before_retry(deadline_ns))
        err = take_lease(device);
    return err == 0;
}

bool claim_lease_is_intact(const struct device *device)
{
    return device->fd >= 0 && fcntl(device->fd, F_GETLEASE) == F_WRLCK;
}

void claim_drop_lease(struct device *device)
{
    if (device->is_image && device->fd >= 0)
        fcntl(device->fd, F_SETLEASE, F_UNLCK);
}
