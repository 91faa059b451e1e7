#include "source/nvme_attach.h"

#include "base/sysfs.h"
#include "lbio_uring/backends.h"
#include "lbio_uring/nvme.h"
#include "source/claim.h"

#include <fcntl.h>
#include <libnvme.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/utsname.h>
#include <unistd.h>

#define RETRY_DELAY_UNIT_NS (100 * NS_PER_MS)

enum {
    IDENTIFY_TRIES = 5
};

/*
 * Other kernels complete a command with 0 if the driver gave up before it reached the drive. That
 * was fixed in 6.7 and its stable branches, broken in 6.8, and fixed again in 6.12 and 6.11.7.
 */
bool kernel_reports_unsent_commands(const char *release)
{
    static const struct {
        const char *from;
        const char *before;
    } sound[] = {
        {"6.1.0-14", "6.1.0-1000"}, /* Debian's numbers, from 6.1.64 */
        {"6.1.63", "6.2"},
        {"6.6.2", "6.8"},
        {"6.11.7", NULL},
    };
    for (size_t i = 0; i < ARRAY_LEN(sound); i++)
        if (strverscmp(release, sound[i].from) >= 0 &&
            (!sound[i].before || strverscmp(release, sound[i].before) < 0))
            return true;
    return false;
}

static const char *why_untrusted(int block_fd)
{
    struct utsname system;
    if (uname(&system) != 0 || !kernel_reports_unsent_commands(system.release))
        return "this kernel may report success for a command that it never sent, which Linux 6.12 "
               "fixes";
    if (!sysfs_queue_says(block_fd, "zoned", "none", true))
        return "it is zoned";
    return NULL;
}

/* The block device's page cache knows nothing of passthrough, and must not be written later. */
static void drop_block_cache(int block_fd)
{
    sync_file_range(block_fd, 0, 0,
                    SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                        SYNC_FILE_RANGE_WAIT_AFTER);
    if (ioctl(block_fd, BLKFLSBUF, 0) != 0)
        posix_fadvise(block_fd, 0, 0, POSIX_FADV_DONTNEED);
}

struct identity {
    struct nvme_id_ctrl controller;
    struct nvme_id_ns space;
    uint32_t nsid;
    uint32_t lba_bytes;
};

static int identify(int fd, struct identity *identity, const char **why)
{
    if (nvme_get_nsid(fd, &identity->nsid) != 0 ||
        nvme_identify_ctrl(fd, &identity->controller) != 0 ||
        nvme_identify_ns(fd, identity->nsid, &identity->space) != 0) {
        bool is_denied = errno == EACCES || errno == EPERM;
        *why = is_denied ? "Identify: Permission denied" : "Identify failed";
        return is_denied ? -EACCES : -EIO;
    }
    uint8_t format_index;
    nvme_id_ns_flbas_to_lbaf_inuse(identity->space.flbas, &format_index);
    const struct nvme_lbaf *format = &identity->space.lbaf[format_index];
    if (format->ms != 0 || (identity->space.dps & NVME_NS_DPS_PI_MASK) != 0) {
        *why = "its format has metadata or protection information";
        return -EOPNOTSUPP;
    }
    if (format->ds < 9 || format->ds > 12) {
        *why = "its LBA size is not between 512 and 4096 bytes";
        return -EOPNOTSUPP;
    }
    identity->lba_bytes = 1U << format->ds;
    return 0;
}

/* Identify fails while the drive has no path. A read of the block device waits for one. */
static int identify_patiently(int fd, int reader_fd, struct identity *identity, const char **why)
{
    int err = identify(fd, identity, why);
    for (unsigned tries = 1; err == -EIO && tries < IDENTIFY_TRIES; tries++) {
        if (preadv(reader_fd, &(struct iovec){identity, NVME_PAGE_BYTES}, 1, 0) < 0)
            break;
        err = identify(fd, identity, why);
    }
    return err;
}

/* Some drives let an ordinary user identify them, and yet not read. */
static int try_read(int fd, const struct identity *identity, uint64_t lba, const char **why)
{
    void *buffer = must_alloc_aligned(NVME_PAGE_BYTES, identity->lba_bytes);
    int status =
        nvme_io_passthru(fd, nvme_cmd_read, 0, 0, identity->nsid, 0, 0, (uint32_t)lba, lba >> 32, 0,
                         0, 0, 0, identity->lba_bytes, buffer, 0, NULL, 0, NULL);
    bool is_denied = status < 0 && (errno == EACCES || errno == EPERM);
    free(buffer);
    if (!is_denied)
        return 0;
    *why = "read: Permission denied";
    return -EACCES;
}

/*
 * A command that finds no free tag is passed to a kernel thread. A second such thread is started
 * from wherever ours happens to be, and if that is an interrupt it takes itself for an x32 process
 * and cuts buffer addresses to 32 bits. The first starts inside our system call, and is enough.
 */
static int allow_one_kernel_thread(struct ring *ring, void *argument UNUSED)
{
    unsigned bounded_and_unbounded[] = {1, 1};
    return io_uring_register_iowq_max_workers(&ring->uring, bounded_and_unbounded);
}

/*
 * Linux lets anyone send a command that the drive's log lists, with no effect but on the data. Of
 * several controllers it consults the first one's log, even after it has freed that with its owner.
 */
static bool needs_admin(int fd, const struct identity *identity)
{
    static const uint8_t opcodes[] = {nvme_cmd_read, nvme_cmd_write, nvme_cmd_flush, nvme_cmd_dsm};
    struct nvme_cmd_effects_log *log = must_alloc_aligned(NVME_PAGE_BYTES, sizeof(*log));
    bool is_needed = kernel_is_older_than("6.6") ||
                     (identity->controller.cmic & NVME_CTRL_CMIC_MULTI_CTRL) ||
                     !(identity->controller.lpa & NVME_CTRL_LPA_CMD_EFFECTS) ||
                     nvme_get_log_cmd_effects(fd, NVME_CSI_NVM, log) != 0;
    for (size_t i = 0; !is_needed && i < ARRAY_LEN(opcodes); i++)
        is_needed = (log->iocs[opcodes[i]] & ~NVME_CMD_EFFECTS_LBCC) != NVME_CMD_EFFECTS_CSUPP;
    free(log);
    return is_needed;
}

static struct nvme_drive *create_drive(const struct identity *identity, int reader_fd)
{
    const struct nvme_id_ctrl *controller = &identity->controller;
    const uint16_t delays[NVME_RETRY_DELAYS] = {controller->crdt1, controller->crdt2,
                                                controller->crdt3};
    struct nvme_drive *drive = must_zalloc(sizeof(*drive));
    drive->nsid = identity->nsid;
    for (size_t i = 0; i < NVME_RETRY_DELAYS; i++)
        drive->retry_delays_ns[i] = delays[i] * RETRY_DELAY_UNIT_NS;
    drive->block_reader_fd = reader_fd;
    drive->block_writer_fd = -1;
    return drive;
}

/* On success the device owns both descriptors. */
static int attach_opened(struct device *device, int fd, int reader_fd, const char **why)
{
    uint64_t start_sector = 0;
    if (sysfs_is_partition(reader_fd) && sysfs_partition_start(reader_fd, &start_sector) != 0) {
        *why = "sysfs does not give the partition's start";
        return -ENODEV;
    }
    struct identity *identity = must_alloc_aligned(NVME_PAGE_BYTES, sizeof(*identity));
    memset(identity, 0, sizeof(*identity));
    int err = identify_patiently(fd, reader_fd, identity, why);
    uint64_t first_lba = err ? 0 : start_sector * SYSFS_SECTOR_BYTES / identity->lba_bytes;
    if (!err)
        err = try_read(fd, identity, first_lba, why);
    if (!err) {
        *why = "the ring's kernel threads cannot be limited";
        err = sched_each_ring(device->sched, allow_one_kernel_thread, NULL);
    }
    if (!err) {
        device->nvme = create_drive(identity, reader_fd);
        device->nvme_first_lba = first_lba;
        device->lba_bytes = identity->lba_bytes;
        device->fd = fd;
        device->backend = &nvme_backend;
        device->max_request_bytes = 128 * KIB; /* should sysfs not say */
        nvme_open_limits(device);
        device->nvme->needs_admin = needs_admin(fd, identity);
    }
    free(identity);
    return err;
}

int nvme_attach(struct device *device, const char *ng_path, int block_fd, const char **why)
{
    *why = why_untrusted(block_fd);
    if (*why)
        return -EOPNOTSUPP;
    int fd = open(ng_path, (device->read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    if (fd < 0) {
        int err = -errno;
        *why = strerror(-err);
        return err;
    }
    int reader_fd = open_source(device->block_path, O_RDONLY | O_DIRECT);
    *why = "its block device cannot be opened for direct I/O";
    int err = reader_fd < 0 ? reader_fd : attach_opened(device, fd, reader_fd, why);
    if (!err) {
        drop_block_cache(block_fd);
        return 0;
    }
    close(fd);
    if (reader_fd >= 0)
        close(reader_fd);
    return err;
}
