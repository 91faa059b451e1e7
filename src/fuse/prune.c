#include "base/counters.h"
#include "base/log.h"
#include "fuse/server.h"

#include <linux/fuse.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* From Linux 6.18, which is newer than Debian 12's headers. */
#define NOTIFY_PRUNE 9
/* Time for the FORGETs to arrive. */
#define STEP_NS (10 * NS_PER_MS)
/* After trying everything: the rest are in use. */
#define PAUSE_NS (5 * NS_PER_S)
/* The kernel drops a file's pages with its inode, so files that may have more are asked for last.
 */
#define SPARED_CACHE_BYTES MIB

struct prune_header {
    uint32_t count;
    uint32_t unused[3];
};

void pruner_note_lookup(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    if (fs_has_too_many_inodes(server->fs) && !pruner->is_wanted &&
        !atomic_exchange(&pruner->is_wanted, true))
        eventfd_write(pruner->wanted_fd, 1);
}

/* The kernel forgets those that no program is using. False if it does not know the request. */
static bool prune_next_part(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    struct unused_inodes unused = {.most_cached_bytes = pruner->parts_tried < FS_INODE_PARTS
                                                            ? SPARED_CACHE_BYTES
                                                            : UINT64_MAX};
    fs_list_unused_inodes(server->fs, pruner->next_part++ % FS_INODE_PARTS, &unused);
    struct prune_header body = {.count = unused.count};
    size_t list_bytes = unused.count * sizeof(*unused.numbers);
    struct fuse_out_header header = {.len = sizeof(header) + sizeof(body) + list_bytes,
                                     .error = NOTIFY_PRUNE};
    struct iovec pieces[] = {
        {&header, sizeof(header)}, {&body, sizeof(body)}, {unused.numbers, list_bytes}};
    bool is_known = writev(server->fuse_fd, pieces, ARRAY_LEN(pieces)) >= 0 || errno != EINVAL;
    COUNT(fuse_pruned_inodes, is_known ? unused.count : 0);
    free(unused.numbers);
    return is_known;
}

static void step_without_prune(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    if (pruner->parts_tried % FS_INODE_PARTS == 0 && pruner->job_fd < 0)
        pruner->job_fd = broker_start_job(JOB_DROP_UNUSED_NAMES, server->fuse_fd);
}

static void finish_job(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    if (poll(&(struct pollfd){pruner->job_fd, POLLIN, 0}, 1, 0) <= 0)
        return;
    pruner->has_given_up = broker_await_job(pruner->job_fd) != 0;
    pruner->job_fd = -1;
    if (pruner->has_given_up)
        log_line("%s: the kernel caches more inodes than cache_size allows for, and before Linux "
                 "6.18 only root can ask it to forget them",
                 server->options->source);
}

int pruner_step(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    eventfd_read(pruner->wanted_fd, &(eventfd_t){0});
    finish_job(server);
    if (!pruner->is_wanted || pruner->has_given_up)
        return -1;
    if (!fs_has_too_many_inodes(server->fs) && pruner->job_fd < 0) {
        pruner->parts_tried = 0;
        pruner->is_wanted = false;
        return -1;
    }
    if (monotonic_ns() >= pruner->next_step_ns) {
        pruner->kernel_lacks_prune = pruner->kernel_lacks_prune || !prune_next_part(server);
        if (pruner->kernel_lacks_prune)
            step_without_prune(server);
        bool has_tried_all = ++pruner->parts_tried % (2 * FS_INODE_PARTS) == 0;
        pruner->next_step_ns = monotonic_ns() + (has_tried_all ? PAUSE_NS : STEP_NS);
    }
    uint64_t now_ns = monotonic_ns();
    return (int)div_round_up(max_u64(pruner->next_step_ns, now_ns) - now_ns, NS_PER_MS);
}
