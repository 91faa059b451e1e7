/*
 * A device stays registered with the thread's ring until it is *recalled*: an entry on that ring
 * waits for the daemon's keeper thread to end, and then closes it. The ring also opens the device,
 * which so never has a descriptor.
 */
#include "source.h"

#include <poll.h>
#include <sys/shm.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <unistd.h>

/* FUTEX2_SIZE_U32, and that with FUTEX2_PRIVATE. Debian 12's headers lack them. */
#define SHARED_32_BIT_FUTEX 0x02
#define PRIVATE_32_BIT_FUTEX 0x82

enum {
    FUTEX_TRIES = 8,
    WAITS_OF_A_HOLD = 2,
};

static _Atomic uint32_t user_changes;

static void close_device(struct queue *queue, unsigned number)
{
    io_uring_prep_close_direct(queue_prepare_command(queue, (struct command){0}), number);
    queue_wait(queue, LANE_SLEEPS);
}

/* Not with O_NONBLOCK, under which the ring would fail a read that has to wait for a tag. */
static bool open_node(const struct source *source, const struct lane_node *node, const char *path,
                      int flags)
{
    uint64_t ctime_ns;
    if (!node_is_at(node, path, &ctime_ns))
        return false;
    struct io_uring_sqe *sqe = queue_prepare_command(source->queue, (struct command){0});
    io_uring_prep_openat_direct(sqe, AT_FDCWD, path, NODE_OPEN_FLAGS | flags, 0, source->fd);
    if (queue_wait(source->queue, LANE_SLEEPS) != 0)
        return false;
    /* The ctime says nothing here, since the daemon's writes change it. */
    bool is_right = node_is_at(node, path, &ctime_ns);
    if (!is_right)
        close_device(source->queue, source->fd);
    return is_right;
}

static bool open_device(const struct source *source)
{
    const struct lane_maps *maps = source->mount->maps;
    const struct lane_source *layout = &source->layout;
    struct hold *hold = source->hold;
    hold->is_passthrough = layout->passthrough.type && !hold->avoids_passthrough &&
                           open_node(source, &layout->passthrough, maps->passthrough_path, 0);
    return hold->is_passthrough || open_node(source, &layout->file, maps->file_path, O_DIRECT);
}

static void wait_on_futex(struct io_uring_sqe *sqe, int kind, const _Atomic uint32_t *futex,
                          uint32_t value)
{
    io_uring_prep_rw(OP_FUTEX_WAIT, sqe, kind, (const void *)futex, 0, value);
    sqe->addr3 = FUTEX_BITSET_MATCH_ANY;
}

static const struct lane_futex *find_free_futex(const struct mount *mount)
{
    for (unsigned i = 0; i < FUTEX_TRIES; i++) {
        const struct lane_futex *futex =
            &mount->maps->keeper[mount->notes->next_futex++ % LANE_FUTEXES];
        if (lane_futex_waiters(futex) == 0)
            return futex;
    }
    return NULL;
}

/*
 * The keeper's end wakes the first wait, and the close follows however that ends. The second wait
 * lasts until after the close, and so shows the daemon that the device is still open.
 */
static bool recall_by_futex(const struct source *source)
{
    struct queue *queue = source->queue;
    unsigned number = source->fd;
    const struct lane_futex *futex = find_free_futex(source->mount);
    uint32_t alive = futex ? futex->word : 0;
    if (!(alive & FUTEX_TID_MASK))
        return false;
    struct io_uring_sqe *sqe = queue_prepare(queue, TAG_OF_RECALL + number);
    wait_on_futex(sqe, SHARED_32_BIT_FUTEX, &futex->word, alive);
    sqe->flags |= IOSQE_IO_HARDLINK;
    sqe = queue_prepare(queue, TAG_OF_CLOSE);
    io_uring_prep_close_direct(sqe, number);
    sqe->flags |= IOSQE_IO_HARDLINK;
    io_uring_prep_cancel64(queue_prepare(queue, TAG_OF_RELEASE + number), TAG_OF_SIGN + number, 0);
    wait_on_futex(queue_prepare(queue, TAG_OF_SIGN + number), SHARED_32_BIT_FUTEX, &futex->word,
                  alive);
    queue_submit(queue);
    /* Another ring may have taken this futex since we looked. */
    if (lane_futex_waiters(futex) > WAITS_OF_A_HOLD)
        hold_release(queue, number);
    return true;
}

/* Before Linux 6.7 only the end of the whole daemon shows, and only through a descriptor. */
static bool recall_by_pidfd(const struct source *source)
{
    struct queue *queue = source->queue;
    unsigned number = source->fd;
    struct shmid_ds status;
    int fd = shmctl(source->mount->maps->notes_id, IPC_STAT, &status) == 0
                 ? syscall(SYS_pidfd_open, status.shm_cpid, 0)
                 : -1;
    if (fd < 0)
        return false;
    struct io_uring_sqe *sqe = queue_prepare(queue, TAG_OF_RECALL + number);
    io_uring_prep_poll_add(sqe, fd, POLLIN);
    sqe->flags |= IOSQE_IO_HARDLINK;
    io_uring_prep_close_direct(queue_prepare(queue, TAG_OF_RELEASE + number), number);
    queue_submit(queue);
    close_own(fd);
    return true;
}

/* The completion under TAG_OF_RELEASE ends the hold. */
static void hold_until_recall(const struct source *source)
{
    struct queue *queue = source->queue;
    source->hold->is_held = true;
    bool is_sent = queue->ring.is_linux_6_7 ? recall_by_futex(source) : recall_by_pidfd(source);
    if (is_sent && queue_wait(queue, LANE_SLEEPS) == 0)
        return;
    source->hold->is_held = false;
    close_device(queue, source->fd);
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
    if (queue->watches_user || !queue->ring.is_linux_6_7)
        return;
    struct io_uring_sqe *watch = queue_prepare(queue, TAG_OF_USER_WATCH);
    wait_on_futex(watch, PRIVATE_32_BIT_FUTEX, &user_changes, seen);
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

bool hold_is_possible(const struct source *source)
{
    return source->layout.has_guarded_path && source->switches.uses_ring &&
           queue_open_ring(source->queue, source->switches.cache.use_fixed_buffers) &&
           (source->queue->ring.is_linux_6_7 || __libc_single_threaded);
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
    if (!open_device(source))
        return -ENODEV;
    hold_until_recall(source);
    watch_user(queue, seen);
    /* If the keeper has ended meanwhile, its id and the maps may be another's. */
    if (user_changes != seen || lane_keeper(maps) == 0 ||
        maps->mount_serial != source->mount_serial)
        hold_release(queue, source->fd);
    return hold->is_held ? 0 : -EAGAIN;
}
