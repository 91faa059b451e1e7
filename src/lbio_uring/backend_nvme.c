/* NVMe commands through io_uring's uring_cmd. The kernel neither splits nor retries them. */
#include "base/log.h"
#include "lbio_uring/backends.h"
#include "lbio_uring/lbio.h"
#include "lbio_uring/sysfs.h"

#include <fcntl.h>
#include <libnvme.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
    SYSFS_SECTOR_BYTES = 512,
    /* The unit of MDTS is the controller's smallest page, which is never below this. */
    NVME_PAGE_BYTES = 4096,
};

static void command_done(struct ring_op *op, int result)
{
    struct lbio *request = CONTAINER_OF(op, struct lbio, ring_op);
    if (result == 0) {
        lbio_complete(request, 0);
        return;
    }
    /* Linux 6.1 registers buffers, and then refuses commands that use them. */
    bool fixed_refused = result == -EINVAL && request->is_fixed;
    if (fixed_refused)
        request->device->use_fixed_buffers = false;

    bool is_status = result > 0;
    bool may_pass = is_status ? !(result & NVME_SC_DNR) : result == -EAGAIN || result == -EINTR;
    if ((fixed_refused || may_pass) && lbio_retry(request))
        return;
    if (is_status && log_allowed())
        log_line("%s: NVMe status %#x: %s", request->device->path, result,
                 nvme_status_to_string(result, false));
    lbio_complete(request, is_status ? -EIO : result);
}

static uint64_t first_lba_of(const struct lbio *request)
{
    const struct device *device = request->device;
    return device->nvme_first_lba + (device->start_bytes + request->offset) / device->lba_bytes;
}

/* The drive reads the range from the request's vectors, which a discard has no other use for. */
static void describe_discard(struct lbio *request, struct nvme_uring_cmd *command)
{
    struct nvme_dsm_range range = {.nlb = request->bytes / request->device->lba_bytes,
                                   .slba = first_lba_of(request)};
    command->opcode = nvme_cmd_dsm;
    command->addr = (uintptr_t)memcpy(request->vectors, &range, sizeof(range));
    command->data_len = sizeof(range);
    command->cdw11 = NVME_DSMGMT_AD;
}

static void describe_transfer(struct lbio *request, struct io_uring_sqe *sqe,
                              struct nvme_uring_cmd *command)
{
    const struct device *device = request->device;
    uint64_t lba = first_lba_of(request);
    command->opcode = request->op == IO_READ ? nvme_cmd_read : nvme_cmd_write;
    command->cdw10 = (uint32_t)lba;
    command->cdw11 = lba >> 32;
    command->cdw12 = request->bytes / device->lba_bytes - 1;
    if (request->op == IO_WRITE_FUA)
        command->cdw12 |= (uint32_t)NVME_IO_FUA << 16;

    if (request->vector_count > 1) {
        sqe->cmd_op = NVME_URING_CMD_IO_VEC;
        command->addr = (uintptr_t)request->vectors;
        command->data_len = request->vector_count;
        return;
    }
    command->addr = (uintptr_t)request->vectors[0].iov_base;
    command->data_len = request->bytes;
    int fixed_buffer = lbio_fixed_buffer(request);
    if (fixed_buffer >= 0) {
        request->is_fixed = true;
        sqe->uring_cmd_flags = IORING_URING_CMD_FIXED;
        sqe->buf_index = fixed_buffer;
    }
}

static void nvme_start(struct lbio *request)
{
    request->is_fixed = false;
    struct io_uring_sqe *sqe = lbio_prepare_entry(request, command_done);
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = request->device->fd;
    sqe->cmd_op = NVME_URING_CMD_IO;

    struct nvme_uring_cmd *command = (struct nvme_uring_cmd *)sqe->cmd;
    command->nsid = request->device->nvme_nsid;
    if (request->op == IO_FLUSH)
        command->opcode = nvme_cmd_flush;
    else if (request->op == IO_DISCARD)
        describe_discard(request, command);
    else
        describe_transfer(request, sqe, command);
}

/* The block device's page cache knows nothing of passthrough, and must not outlive it. */
static void drop_block_cache(int block_fd)
{
    sync_file_range(block_fd, 0, 0,
                    SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                        SYNC_FILE_RANGE_WAIT_AFTER);
    if (ioctl(block_fd, BLKFLSBUF, 0) != 0)
        posix_fadvise(block_fd, 0, 0, POSIX_FADV_DONTNEED);
}

static void nvme_close(struct device *device)
{
    drop_block_cache(device->claim_fds[0]);
}

static const struct backend nvme_backend = {
    .name = "nvme",
    .start = nvme_start,
    .unplug = lbio_unplug_ring,
    .close = nvme_close,
    .uses_ring = true,
};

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

static void set_limits(struct device *device, const struct identity *identity, int block_fd)
{
    uint64_t max_bytes = sysfs_queue_number(block_fd, "max_hw_sectors_kb", 128) * KIB;
    if (identity->controller.mdts != 0 && identity->controller.mdts < 16)
        max_bytes = min_u64(max_bytes, (uint64_t)NVME_PAGE_BYTES << identity->controller.mdts);
    device->max_request_bytes = max_u64(min_u64(max_bytes, MIB), NVME_PAGE_BYTES);
    device->max_segments = max_u64(sysfs_queue_number(block_fd, "max_segments", 32), 1);
    device->has_volatile_cache = identity->controller.vwc & NVME_CTRL_VWC_PRESENT;
    device->lba_bytes = identity->lba_bytes;
    device->nvme_nsid = identity->nsid;
    device->can_discard = identity->controller.oncs & NVME_CTRL_ONCS_DSM;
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

int nvme_attach(struct device *device, const char *ng_path, int block_fd, const char **why)
{
    uint64_t start_sector = 0;
    if (sysfs_is_partition(block_fd) && sysfs_partition_start(block_fd, &start_sector) != 0) {
        *why = "sysfs does not give the partition's start";
        return -ENODEV;
    }
    int fd = open(ng_path, (device->read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    if (fd < 0) {
        *why = strerror(errno);
        return -errno;
    }
    struct identity *identity = must_alloc_aligned(NVME_PAGE_BYTES, sizeof(*identity));
    memset(identity, 0, sizeof(*identity));
    int err = identify(fd, identity, why);
    uint64_t first_lba = err ? 0 : start_sector * SYSFS_SECTOR_BYTES / identity->lba_bytes;
    if (!err)
        err = try_read(fd, identity, first_lba, why);
    if (!err) {
        *why = "the ring's kernel threads cannot be limited";
        err = sched_each_ring(device->sched, allow_one_kernel_thread, NULL);
    }
    if (err) {
        close(fd);
    } else {
        set_limits(device, identity, block_fd);
        device->nvme_first_lba = first_lba;
        device->fd = fd;
        device->backend = &nvme_backend;
        drop_block_cache(block_fd);
    }
    free(identity);
    return err;
}
