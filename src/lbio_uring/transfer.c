#include "lbio_uring/transfer.h"

#include <libnvme.h>

static uint64_t bytes_left_in_chunk(const struct transfer_limits *limits, uint64_t position)
{
    return limits->chunk_bytes ? limits->chunk_bytes - position % limits->chunk_bytes : UINT64_MAX;
}

size_t transfer_first_piece(const struct transfer_limits *limits, uint64_t position,
                            const void *memory, size_t bytes)
{
    size_t in_segment = min_u64(bytes, SEGMENT_BYTES - (uintptr_t)memory % SEGMENT_BYTES);
    return min_u64(in_segment, bytes_left_in_chunk(limits, position));
}

bool transfer_fits(const struct transfer_limits *limits, uint64_t position, uint64_t bytes,
                   uint32_t segments)
{
    return bytes <= limits->max_bytes && segments <= limits->max_segments &&
           bytes <= bytes_left_in_chunk(limits, position);
}

void transfer_describe(const struct transfer *transfer, int fd, struct io_uring_sqe *sqe)
{
    if (transfer->fixed_buffer >= 0) {
        io_uring_prep_rw(transfer->is_write ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED, sqe, fd,
                         transfer->vectors[0].iov_base, transfer->bytes, transfer->position);
        sqe->buf_index = transfer->fixed_buffer;
    } else {
        io_uring_prep_rw(transfer->is_write ? IORING_OP_WRITEV : IORING_OP_READV, sqe, fd,
                         transfer->vectors, transfer->vector_count, transfer->position);
    }
    sqe->rw_flags = transfer->is_fua ? RWF_DSYNC : 0;
}

struct nvme_uring_cmd *transfer_begin_nvme(int fd, uint32_t nsid, struct io_uring_sqe *sqe)
{
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = fd;
    sqe->cmd_op = NVME_URING_CMD_IO;
    struct nvme_uring_cmd *command = (struct nvme_uring_cmd *)sqe->cmd;
    command->nsid = nsid;
    return command;
}

void transfer_describe_nvme(const struct transfer *transfer, uint32_t lba_bytes,
                            struct io_uring_sqe *sqe)
{
    struct nvme_uring_cmd *command = (struct nvme_uring_cmd *)sqe->cmd;
    uint64_t lba = transfer->position / lba_bytes;
    command->opcode = transfer->is_write ? nvme_cmd_write : nvme_cmd_read;
    command->cdw10 = (uint32_t)lba;
    command->cdw11 = lba >> 32;
    command->cdw12 = transfer->bytes / lba_bytes - 1;
    if (transfer->is_fua)
        command->cdw12 |= (uint32_t)NVME_IO_FUA << 16;

    if (transfer->vector_count > 1) {
        sqe->cmd_op = NVME_URING_CMD_IO_VEC;
        command->addr = (uintptr_t)transfer->vectors;
        command->data_len = transfer->vector_count;
        return;
    }
    command->addr = (uintptr_t)transfer->vectors[0].iov_base;
    command->data_len = transfer->bytes;
    if (transfer->fixed_buffer >= 0) {
        sqe->uring_cmd_flags = IORING_URING_CMD_FIXED;
        sqe->buf_index = transfer->fixed_buffer;
    }
}
