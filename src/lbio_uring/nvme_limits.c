/* The block queue's settings. Unlike Identify, they hold Linux's quirks and the user's overrides.
 */
#include "base/sysfs.h"
#include "lbio_uring/nvme.h"

#include <unistd.h>

#define LIMITS_LIFETIME_NS NS_PER_S

/* A setting that cannot be read keeps its value. */
static void read_limits(struct device *device)
{
    struct nvme_drive *drive = device->nvme;
    const int *fds = drive->setting_fds;
    drive->limits_expire_ns = monotonic_ns() + LIMITS_LIFETIME_NS;

    uint64_t max_kib =
        sysfs_setting_number(fds[QUEUE_MAX_SECTORS_KB], device->max_request_bytes / KIB);
    device->max_request_bytes = max_u64(min_u64(max_kib * KIB, MIB), NVME_PAGE_BYTES);
    device->max_segments =
        max_u64(sysfs_setting_number(fds[QUEUE_MAX_SEGMENTS], device->max_segments), 1);

    uint64_t chunk_bytes =
        sysfs_setting_number(fds[QUEUE_CHUNK_SECTORS], device->chunk_bytes / SYSFS_SECTOR_BYTES) *
        SYSFS_SECTOR_BYTES;
    /* It is a power of two, so a smaller one has all of its boundaries. */
    device->chunk_bytes = chunk_bytes % device->lba_bytes == 0 ? min_u64(chunk_bytes, GIB) : 0;

    uint64_t discard_bytes = sysfs_setting_number(
        fds[QUEUE_DISCARD_MAX_BYTES], device->can_discard ? device->max_discard_bytes : 0);
    discard_bytes -= discard_bytes % device->lba_bytes;
    if (discard_bytes > 0)
        device->max_discard_bytes = min_u64(discard_bytes, MAX_DISCARD_BYTES);
    device->can_discard = discard_bytes > 0;

    drive->has_fua = sysfs_setting_number(fds[QUEUE_FUA], drive->has_fua) != 0;
    device->has_volatile_cache =
        !sysfs_setting_says(fds[QUEUE_WRITE_CACHE], "write through", !device->has_volatile_cache);
}

void nvme_open_limits(struct device *device)
{
    static const char *const names[QUEUE_SETTINGS] = {
        [QUEUE_MAX_SECTORS_KB] = "max_sectors_kb",
        [QUEUE_MAX_SEGMENTS] = "max_segments",
        [QUEUE_CHUNK_SECTORS] = "chunk_sectors",
        [QUEUE_DISCARD_MAX_BYTES] = "discard_max_bytes",
        [QUEUE_FUA] = "fua",
        [QUEUE_WRITE_CACHE] = "write_cache",
    };
    for (size_t i = 0; i < QUEUE_SETTINGS; i++)
        device->nvme->setting_fds[i] = sysfs_queue_open(device->nvme->block_reader_fd, names[i]);
    read_limits(device);
}

void nvme_close_limits(struct device *device)
{
    for (size_t i = 0; i < QUEUE_SETTINGS; i++)
        close(device->nvme->setting_fds[i]);
}

void nvme_follow_limits(struct device *device)
{
    if (monotonic_ns() < device->nvme->limits_expire_ns)
        return;
    /* Sysfs waits for whoever is changing a setting, who waits for commands that we must poll. */
    const struct ring *polled_ring = worker_self()->polled_ring;
    if (!polled_ring || ring_is_idle(polled_ring))
        read_limits(device);
}
