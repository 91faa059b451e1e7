/* NVMe commands through io_uring's uring_cmd. The kernel neither splits nor retries them. */
#include "lbio_uring/nvme.h"

#include <libnvme.h>
#include <unistd.h>

enum {
    /* One refusal could be a path that came back between the two tries. */
    CONVINCING_REFUSALS = 3
};

void nvme_finish(struct lbio *request, int error)
{
    free(request->nvme.page);
    lbio_complete(request, error);
}

void *nvme_zeroed_page(struct lbio *request)
{
    if (!request->nvme.page)
        request->nvme.page = must_alloc_aligned(NVME_PAGE_BYTES, NVME_PAGE_BYTES);
    return memset(request->nvme.page, 0, NVME_PAGE_BYTES);
}

/*
 * Linux 6.1 registers buffers, and then refuses commands that use them with EINVAL. A drive without
 * a path gives EINVAL too, but also for the same command from a plain buffer.
 */
static bool may_refuse_fixed_buffers(const struct lbio *request, int result)
{
    return result == -EINVAL && request->nvme.is_fixed &&
           !request->device->nvme->takes_fixed_buffers;
}

static void learn_from_success(const struct lbio *request)
{
    struct nvme_drive *drive = request->device->nvme;
    COUNT(device_passthrough_commands, 1);
    COUNT(device_fixed_buffer_commands, request->nvme.is_fixed);
    if (drive->is_failing)
        drive->is_failing = false;
    if (drive->takes_fixed_buffers)
        return;
    if (request->nvme.is_fixed)
        drive->takes_fixed_buffers = true;
    else if (request->nvme.avoids_fixed && ++drive->fixed_refusals >= CONVINCING_REFUSALS)
        request->device->use_fixed_buffers = false;
}

static void send_command(struct lbio *request, enum io_op op);

static void command_done(struct ring_op *op, int result)
{
    struct lbio *request = CONTAINER_OF(op, struct lbio, ring_op);
    if (may_refuse_fixed_buffers(request, result)) {
        request->nvme.avoids_fixed = true;
        send_command(request, request->nvme.sent_op);
    } else if (result != 0) {
        request->nvme.avoids_fixed = false;
        nvme_recover(request, result);
    } else {
        learn_from_success(request);
        request->nvme.avoids_fixed = false;
        bool lacks_fua = request->op == IO_WRITE_FUA && request->nvme.sent_op == IO_WRITE;
        if (lacks_fua)
            send_command(request, IO_FLUSH);
        else
            nvme_finish(request, 0);
    }
}

static uint64_t first_lba_of(const struct lbio *request)
{
    return device_drive_position(request->device, request->offset) / request->device->lba_bytes;
}

/* Common controllers read a page of ranges, however few the command names. */
static void describe_discard(struct lbio *request, struct nvme_uring_cmd *command)
{
    struct nvme_dsm_range *range = nvme_zeroed_page(request);
    range->nlb = request->bytes / request->device->lba_bytes;
    range->slba = first_lba_of(request);
    command->opcode = nvme_cmd_dsm;
    command->addr = (uintptr_t)range;
    command->data_len = NVME_PAGE_BYTES;
    command->cdw11 = NVME_DSMGMT_AD;
}

static void describe_transfer(struct lbio *request, struct io_uring_sqe *sqe)
{
    const struct device *device = request->device;
    struct transfer transfer = lbio_transfer(request, request->nvme.sent_op,
                                             device_drive_position(device, request->offset));
    if (request->nvme.avoids_fixed)
        transfer.fixed_buffer = -1;
    request->nvme.is_fixed = transfer.fixed_buffer >= 0;
    transfer_describe_nvme(&transfer, device->lba_bytes, sqe);
}

static void send_command(struct lbio *request, enum io_op op)
{
    request->nvme.sent_op = op;
    request->nvme.is_fixed = false;
    struct io_uring_sqe *sqe = lbio_prepare_entry(request, command_done);
    struct nvme_uring_cmd *command =
        transfer_begin_nvme(request->device->fd, request->device->nvme->nsid, sqe);
    if (op == IO_FLUSH)
        command->opcode = nvme_cmd_flush;
    else if (op == IO_DISCARD)
        describe_discard(request, command);
    else
        describe_transfer(request, sqe);
}

/* Where the queue has no FUA, a FLUSH follows the write, as in the block layer. */
static void nvme_start(struct lbio *request)
{
    bool lacks_fua = request->op == IO_WRITE_FUA && !request->device->nvme->has_fua;
    send_command(request, lacks_fua ? IO_WRITE : request->op);
}

static void nvme_close(struct device *device)
{
    nvme_close_limits(device);
    close(device->nvme->block_reader_fd);
    if (device->nvme->block_writer_fd >= 0)
        close(device->nvme->block_writer_fd);
    free(device->nvme);
}

const struct backend nvme_backend = {
    .name = "nvme",
    .before_batch = nvme_follow_limits,
    .start = nvme_start,
    .unplug = lbio_unplug_ring,
    .close = nvme_close,
    .uses_ring = true,
};
