/*
 * A device stays registered with the thread's ring until it is *recalled*: an entry on that ring
 * waits for the daemon's keeper thread to end, and then closes it.
 */
#include "source.h"

#include <poll.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef PIDFD_THREAD
#define PIDFD_THREAD O_EXCL
#endif
/* FUTEX2_SIZE_U32 | FUTEX2_PRIVATE, which Debian 12's headers lack. */
#define PRIVATE_32_BIT_FUTEX 0x82

static _Atomic uint32_t user_changes;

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
    int fd = tries_passthrough ? node_open(&layout->passthrough, maps->passthrough_path, 0) : -1;
    hold->is_passthrough = fd >= 0;
    if (fd < 0)
        fd = node_open(&layout->file, maps->file_path, O_DIRECT);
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

void hold_release(struct queue *queue, unsigned number)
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
    if (queue->watches_user || !queue->is_linux_6_7)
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

void hold_release_all(void)
{
    user_changes++;
    syscall(SYS_futex, &user_changes, FUTEX_WAKE_PRIVATE, INT_MAX);
    struct queue *queue = queue_of_thread(false);
    for (unsigned number = 0; queue && number < MAX_MOUNTS; number++)
        hold_release(queue, number);
}

int hold_take(const struct source *source)
{
    const struct lane_maps *maps = source->mount->maps;
    struct queue *queue = source->queue;
    struct hold *hold = source->hold;
    uint32_t seen = user_changes;
    hold_release(queue, source->fd);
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
        hold_release(queue, source->fd);
    return hold->is_held ? 0 : -EAGAIN;
}
