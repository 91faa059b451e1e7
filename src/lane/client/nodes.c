/* The source's node: telling that a path leads to it, and opening it without harm to the program.
 */
#include "client.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum {
    LOCK_MARKS = 16381
};

/* By a hash of the node, so a mark may be another file's. */
static atomic_bool lock_marks[LOCK_MARKS];

static bool look_at(int fd, const char *path, struct lane_node *node, uint64_t *ctime_ns)
{
    struct statx status;
    if (syscall(SYS_statx, fd, path, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_STATX_DONT_SYNC,
                STATX_TYPE | STATX_INO | STATX_CTIME, &status) != 0)
        return false;
    *node = (struct lane_node){
        .device = S_ISREG(status.stx_mode) ? makedev(status.stx_dev_major, status.stx_dev_minor)
                                           : makedev(status.stx_rdev_major, status.stx_rdev_minor),
        .ino = S_ISREG(status.stx_mode) ? status.stx_ino : 0,
        .type = status.stx_mode & S_IFMT,
    };
    *ctime_ns = status.stx_ctime.tv_sec * NS_PER_S + status.stx_ctime.tv_nsec;
    return true;
}

static bool is_same(const struct lane_node *one, const struct lane_node *other)
{
    return one->type == other->type && one->device == other->device && one->ino == other->ino;
}

bool node_is_at(const struct lane_node *node, const char *path, uint64_t *ctime_ns)
{
    struct lane_node found;
    return look_at(AT_FDCWD, path, &found, ctime_ns) && is_same(&found, node);
}

static bool is_behind(const struct lane_node *node, int fd)
{
    struct lane_node found;
    return look_at(fd, "", &found, &(uint64_t){0}) && is_same(&found, node);
}

static atomic_bool *lock_mark_of(const struct lane_node *node)
{
    return &lock_marks[(node->device + node->ino) % LOCK_MARKS];
}

bool node_may_be_locked(const struct lane_node *node)
{
    return *lock_mark_of(node);
}

void note_process_lock(int fd)
{
    struct lane_node node;
    if (look_at(fd, "", &node, &(uint64_t){0}))
        *lock_mark_of(&node) = true;
}

int node_open(const struct lane_node *node, const char *path, int flags)
{
    int fd = syscall(SYS_openat, AT_FDCWD, path, flags | NODE_OPEN_FLAGS | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    if (is_behind(node, fd))
        return fd;
    close_own(fd);
    return -ENODEV;
}
