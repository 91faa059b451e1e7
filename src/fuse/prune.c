#include "base/counters.h"
#include "base/log.h"
#include "fuse/server.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/eventfd.h>
#include <sys/mount.h>
#include <sys/wait.h>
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

/*
 * A remount that changes nothing drops every unused name. Invalidating names one by one would take
 * no privilege, but it detaches whatever is mounted on them.
 */
_Noreturn static void shrink_by_remount(const struct server *server)
{
    /* The remount waits for us, so this must not keep the connection open if we are killed. */
    closefrom(0);
    int root_fd = open(server->options->mountpoint, O_PATH);
    bool is_ours = root_fd >= 0 && mount_identify(root_fd, "").volume == server->mount.volume;
    int context_fd = is_ours ? fspick(root_fd, "", FSPICK_EMPTY_PATH) : -1;
    _exit(context_fd < 0 || fsconfig(context_fd, FSCONFIG_CMD_RECONFIGURE, NULL, NULL, 0) != 0);
}

static void step_without_prune(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    if (pruner->parts_tried % FS_INODE_PARTS != 0 || pruner->shrinker != 0)
        return;
    pid_t child = fork();
    if (child == 0)
        shrink_by_remount(server);
    pruner->shrinker = child < 0 ? 0 : child;
}

static void reap_shrinker(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    int status = 0;
    if (pruner->shrinker == 0 || waitpid(pruner->shrinker, &status, WNOHANG) == 0)
        return;
    pruner->shrinker = 0;
    pruner->has_given_up = status != 0;
    if (pruner->has_given_up)
        log_line("%s: the kernel caches more inodes than cache_size allows for, and before Linux "
                 "6.18 only root can ask it to forget them",
                 server->options->source);
}

int pruner_step(struct server *server)
{
    struct pruner *pruner = &server->pruner;
    eventfd_read(pruner->wanted_fd, &(eventfd_t){0});
    reap_shrinker(server);
    if (!pruner->is_wanted || pruner->has_given_up)
        return -1;
    if (!fs_has_too_many_inodes(server->fs) && pruner->shrinker == 0) {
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
