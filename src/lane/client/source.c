/*
 * Opening the source, with this process's own rights and only for reading.
 *
 * A device stays registered with the thread's ring until it is *recalled*: an entry on that ring
 * waits for the daemon's keeper thread to end, and then closes it. An image is open only during a
 * read, since the daemon can take no lease while it is.
 */
#include "queue.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#ifndef PIDFD_THREAD
#define PIDFD_THREAD O_EXCL
#endif
/* Newer than Debian 12's headers: IORING_OP_FUTEX_WAIT, and FUTEX2_SIZE_U32 | FUTEX2_PRIVATE. */
#define OP_FUTEX_WAIT 51
#define PRIVATE_32_BIT_FUTEX 0x82

static _Atomic uint32_t user_changes;

static bool is_node(int fd, const struct lane_node *node)
{
    struct statx status;
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO,
                &status) != 0 ||
        (status.stx_mode & S_IFMT) != node->type)
        return false;
    if (!S_ISREG(node->type))
        return makedev(status.stx_rdev_major, status.stx_rdev_minor) == node->device;
    return makedev(status.stx_dev_major, status.stx_dev_minor) == node->device &&
           status.stx_ino == node->ino;
}

/* With O_NONBLOCK, a lease gives -EAGAIN. */
static int open_node(const char *path, const struct lane_node *node, int flags)
{
    int fd = syscall(SYS_openat, AT_FDCWD, path,
                     flags | O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NOCTTY | O_NONBLOCK);
    if (fd < 0)
        return -errno;
    if (is_node(fd, node))
        return fd;
    close_own(fd);
    return -ENODEV;
}

/* Before Linux 6.9, and from another PID namespace, only the end of the whole daemon shows. */
static int open_keeper(const struct lane_maps *maps)
{
    struct shmid_ds status;
    if (shmctl(maps->notes_id, IPC_STAT, &status) != 0)
        return -1;
    int fd = status.shm_cpid == maps->pid ? syscall(SYS_pidfd_open, lane_keeper(maps), PIDFD_THREAD)
                                          : -1;
    return fd >= 0 ? fd : syscall(SYS_pidfd_open, status.shm_cpid, 0);
}

static int open_device(const struct source *source)
{
    const struct lane_maps *maps = source->mount->maps;
    const struct lane_source *layout = &source->layout;
    struct hold *hold = source->hold;
    bool tries_passthrough = layout->passthrough.type && !hold->avoids_passthrough;
    int fd = tries_passthrough ? open_node(maps->passthrough_path, &layout->passthrough, 0) : -1;
    hold->is_passthrough = fd >= 0;
    if (fd < 0)
        fd = open_node(maps->file_path, &layout->file, O_DIRECT);
    if (fd < 0)
        return fd;
    /* The ring would fail a read that has to wait for a tag. */
    fcntl(fd, F_SETFL, hold->is_passthrough ? 0 : O_DIRECT);
    struct flock lock = {.l_type = F_RDLCK, .l_start = layout->reader_byte, .l_len = 1};
    fcntl(fd, F_OFD_SETLK, &lock);
    return fd;
}

/* The close follows however the poll ends, and its completion ends the hold. */
static void register_until_recall(struct queue *queue, unsigned number, int fd, int keeper_fd)
{
    io_uring_prep_files_update(queue_prepare_command(queue, (struct command){.expected = 1}), &fd,
                               1, (int)number);
    struct io_uring_sqe *recall_entry = queue_prepare(queue, TAG_OF_RECALL + number);
    io_uring_prep_poll_add(recall_entry, keeper_fd, POLLIN);
    recall_entry->flags |= IOSQE_IO_HARDLINK;
    io_uring_prep_close_direct(queue_prepare(queue, TAG_OF_RELEASE + number), number);
    queue->holds[number].is_held = true;
    if (queue_wait(queue, LANE_SLEEPS) != 0)
        queue->holds[number].is_held = false;
}

static void release(struct queue *queue, unsigned number)
{
    if (!queue->holds[number].is_held)
        return;
    io_uring_prep_cancel64(queue_prepare_command(queue, (struct command){0}),
                           TAG_OF_RECALL + number, 0);
    queue_wait(queue, LANE_SLEEPS);
}

/* Has the ring cancel all of its recalls once `user_changes` is no longer what was `seen`. */
static void watch_user(struct queue *queue, uint32_t seen)
{
    if (queue->watches_user || queue->cannot_watch_user)
        return;
    struct io_uring_sqe *watch = queue_prepare(queue, TAG_OF_USER_WATCH);
    io_uring_prep_rw(OP_FUTEX_WAIT, watch, PRIVATE_32_BIT_FUTEX, &user_changes, 0, seen);
    watch->addr3 = FUTEX_BITSET_MATCH_ANY;
    watch->flags |= IOSQE_IO_HARDLINK;
    io_uring_prep_cancel64(queue_prepare(queue, TAG_OF_USER_CHANGE), 0,
                           IORING_ASYNC_CANCEL_ALL | IORING_ASYNC_CANCEL_ANY);
    queue->watches_user = true;
    queue_submit(queue);
    queue_wait(queue, LANE_SLEEPS);
}

void source_release_all(void)
{
    user_changes++;
    syscall(SYS_futex, &user_changes, FUTEX_WAKE_PRIVATE, INT_MAX);
    struct queue *queue = queue_of_thread(false);
    for (unsigned number = 0; queue && number < MAX_MOUNTS; number++)
        release(queue, number);
}

/* With forks held off. */
static int take_hold(const struct source *source)
{
    const struct lane_maps *maps = source->mount->maps;
    struct queue *queue = source->queue;
    struct hold *hold = source->hold;
    uint32_t seen = user_changes;
    release(queue, source->fd);
    if (hold->is_held)
        return -EAGAIN;
    if (hold->mount_serial != source->mount_serial)
        *hold = (struct hold){.mount_serial = source->mount_serial};
    int keeper_fd = open_keeper(maps);
    if (keeper_fd < 0)
        return -ESRCH;
    int fd = open_device(source);
    /* If the keeper has ended meanwhile, its id and the maps may be another's. */
    if (fd >= 0 && lane_keeper(maps) != 0 && maps->mount_serial == source->mount_serial)
        register_until_recall(queue, source->fd, fd, keeper_fd);
    close_own(keeper_fd);
    if (fd < 0)
        return fd;
    close_own(fd);
    watch_user(queue, seen);
    if (user_changes != seen)
        release(queue, source->fd);
    return hold->is_held ? 0 : -EAGAIN;
}

static void count_image_reader(const struct source *source, int change)
{
    bool is_same_mount = source->mount->maps->mount_serial == source->mount_serial;
    if (S_ISREG(source->layout.file.type) && is_same_mount)
        source->mount->notes->image_readers += change;
}

/* With forks held off. The daemon withdraws the ticket and then looks at the count. */
static int open_for_one_read(struct source *source, const struct ticket *ticket)
{
    const struct lane_source *layout = &source->layout;
    source->hold = NULL;
    count_image_reader(source, 1);
    source->fd = ticket_is_valid(ticket) ? open_node(source->mount->maps->file_path, &layout->file,
                                                     layout->is_direct ? O_DIRECT : 0)
                                         : -EAGAIN;
    if (source->fd >= 0)
        return 0;
    count_image_reader(source, -1);
    return source->fd;
}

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
    if (!forks_hold_off())
        return -EAGAIN;
    bool uses_ring = !S_ISREG(source->layout.file.type) && source->switches.uses_ring &&
                     queue_open_ring(queue, source->switches.cache.use_fixed_buffers);
    int err = uses_ring ? take_hold(source) : open_for_one_read(source, ticket);
    if (uses_ring || err)
        forks_allow();
    return err;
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
        source->has_failed |= syscall(SYS_pread64, source->fd, memory, bytes,
                                      source->layout.start_bytes + offset) != (long)bytes;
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
        release(source->queue, source->fd);
    }
}

bool source_wait(struct source *source)
{
    if (!source->hold) {
        /* The program may have closed our descriptor, and got its number for another file. */
        if (!is_node(source->fd, &source->layout.file))
            source->fd = -1;
        return !source->has_failed && source->fd >= 0;
    }
    int failure = queue_wait(source->queue, source->switches.waiting);
    learn_from(source, failure);
    source->has_failed |= failure != 0;
    return !source->has_failed;
}

void source_end(struct source *source)
{
    if (source->hold)
        return;
    close_own(source->fd);
    count_image_reader(source, -1);
    forks_allow();
}
