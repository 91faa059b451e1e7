#include "source.h"

#include <sys/stat.h>

int source_begin(struct source *source, const struct ticket *ticket)
{
    const struct lane_maps *maps = ticket->mount->maps;
    struct queue *queue = queue_of_thread(true);
    if (!queue)
        return -ENOMEM;
    unsigned number = mount_number(ticket->mount);
    *source = (struct source){.mount = ticket->mount,
                              .mount_serial = maps->mount_serial,
                              .layout = maps->source,
                              .limits = maps->limits,
                              .switches = maps->switches,
                              .queue = queue,
                              .hold = &queue->holds[number],
                              .fd = (int)number};
    if (!ticket_is_valid(ticket))
        return -EAGAIN;
    if (source->hold->is_held && source->hold->mount_serial == source->mount_serial)
        return 0;
    if (!S_ISREG(source->layout.file.type) && hold_is_possible(source))
        return hold_take(source);
    source->hold = NULL;
    return brief_begin(source, ticket);
}

static void add_command(struct source *source, uint64_t offset, struct iovec memory)
{
    const struct lane_source *layout = &source->layout;
    struct queue *queue = source->queue;
    struct hold *hold = source->hold;
    if (queue->tags_used == QUEUE_TAGS)
        source_wait(source);
    bool may_be_fixed = source->switches.cache.use_fixed_buffers && !hold->avoids_fixed_buffer;
    struct transfer transfer = {
        .position =
            offset + (hold->is_passthrough ? layout->drive_start_bytes : layout->start_bytes),
        .bytes = memory.iov_len,
        .vectors = &queue->commands[queue->tags_used].memory,
        .vector_count = 1,
        .fixed_buffer = may_be_fixed ? queue_fixed_buffer(queue, memory) : -1,
    };
    struct command command = {memory, hold->is_passthrough ? 0 : (int)memory.iov_len};
    struct io_uring_sqe *sqe = queue_prepare_command(queue, command);
    if (hold->is_passthrough) {
        transfer_begin_nvme(source->fd, layout->nsid, sqe);
        transfer_describe_nvme(&transfer, layout->lba_bytes, sqe);
    } else {
        transfer_describe(&transfer, source->fd, sqe);
    }
    sqe->flags |= IOSQE_FIXED_FILE;
    source->has_sent_fixed |= transfer.fixed_buffer >= 0;
}

/* How much of it one command can take. */
static size_t first_command(const struct source *source, uint64_t offset, const uint8_t *memory,
                            size_t bytes)
{
    const struct transfer_limits *limits = &source->limits;
    uint64_t position = source->layout.drive_start_bytes + offset;
    size_t taken = transfer_first_piece(limits, position, memory, bytes);
    for (uint32_t segments = 2; taken < bytes; segments++) {
        size_t more = transfer_first_piece(limits, position + taken, memory + taken, bytes - taken);
        if (!transfer_fits(limits, position, taken + more, segments))
            break;
        taken += more;
    }
    return taken;
}

void source_add(struct source *source, uint64_t offset, uint8_t *memory, size_t bytes)
{
    if (!source->hold) {
        source->has_failed |= !brief_read(source, offset, memory, bytes);
        return;
    }
    for (size_t done = 0, taken; done < bytes; done += taken) {
        taken = first_command(source, offset + done, memory + done, bytes - done);
        add_command(source, offset + done, (struct iovec){memory + done, taken});
    }
}

/*
 * Several passthrough commands are sent by the call that waits for them. A second kernel thread is
 * then started inside a system call; source/nvme_attach.c says why it must be.
 */
void source_submit(struct source *source)
{
    if (source->hold && !(source->hold->is_passthrough && source->queue->tags_used > 1))
        queue_submit(source->queue);
}

/*
 * The ordinary call that follows a failure waits for a drive that is resetting. Linux 6.1 refuses
 * registered buffers with the same error as a drive without a path, so that one toggles them.
 */
static void learn_from(struct source *source, int failure)
{
    struct hold *hold = source->hold;
    hold->takes_fixed_buffer |= !failure && source->has_sent_fixed;
    if (failure == -EINVAL && hold->is_passthrough && !hold->takes_fixed_buffer)
        hold->avoids_fixed_buffer = source->has_sent_fixed;
    if ((failure == -EACCES || failure == -EPERM) && hold->is_passthrough) {
        hold->avoids_passthrough = true;
        hold_release(source->queue, source->fd);
    }
}

bool source_wait(struct source *source)
{
    if (!source->hold)
        return !source->has_failed;
    int failure = queue_wait(source->queue, source->switches.waiting);
    learn_from(source, failure);
    source->has_failed |= failure != 0;
    return !source->has_failed;
}

void source_end(struct source *source)
{
    if (!source->hold)
        brief_end(source);
}
