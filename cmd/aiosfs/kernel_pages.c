#include "kernel_pages.h"

#include "options/control.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

/* Opens nothing of another filesystem, and no pipe or device. */
static int open_if_on(dev_t volume, const char *path)
{
    int handle = open(path, O_PATH);
    if (handle < 0)
        return -1;
    struct stat status;
    int fd = -1;
    if (mount_identify(handle, "").volume == volume && fstat(handle, &status) == 0 &&
        (S_ISDIR(status.st_mode) || S_ISREG(status.st_mode))) {
        char link[32];
        snprintf(link, sizeof(link), "/proc/self/fd/%d", handle);
        fd = open(access(link, F_OK) == 0 ? link : path, O_RDONLY);
    }
    close(handle);
    return fd;
}

static bool sync_through(dev_t volume, const char *path)
{
    int fd = open_if_on(volume, path);
    if (fd < 0)
        return false;
    syncfs(fd);
    ioctl(fd, CONTROL_SYNC, &(struct control_daemon){0});
    close(fd);
    return true;
}

static bool sync_through_mount(struct libmnt_fs *mount, void *context UNUSED)
{
    return sync_through(mnt_fs_get_devno(mount), mnt_fs_get_target(mount));
}

/* No path leads to a mount that is covered or detached, but its users' open files do. */
static bool sync_through_a_user(dev_t volume)
{
    glob_t links = {0};
    glob("/proc/[0-9]*/{cwd,fd/*,map_files/*}", GLOB_BRACE | GLOB_NOSORT, NULL, &links);
    bool is_synced = false;
    for (size_t i = 0; i < links.gl_pathc && !is_synced; i++)
        is_synced = sync_through(volume, links.gl_pathv[i]);
    globfree(&links);
    return is_synced;
}

_Noreturn static void collect(const struct server *server, int done_fd)
{
    /* It must keep neither the connection nor the source open if we are killed. */
    dup2(done_fd, STDIN_FILENO);
    closefrom(STDOUT_FILENO);
    dev_t volume = server->mount.volume;
    bool is_synced = sync_through(volume, server->options->mountpoint) ||
                     mount_table_search(OWN_MOUNT_TABLE, volume, sync_through_mount, NULL) ||
                     sync_through_a_user(volume);
    _exit(is_synced ? EXIT_SUCCESS : EXIT_FAILURE);
}

struct page_collector kernel_pages_collect(const struct server *server)
{
    int ends[2];
    if (server->mount.volume == 0 || pipe2(ends, O_CLOEXEC) != 0)
        return (struct page_collector){.done_fd = -1};
    pid_t child = fork();
    if (child == 0)
        collect(server, ends[1]);
    close(ends[1]);
    if (child < 0)
        close(ends[0]);
    return (struct page_collector){child, child < 0 ? -1 : ends[0]};
}

bool kernel_pages_were_collected(struct page_collector *collector)
{
    close(collector->done_fd);
    collector->done_fd = -1;
    int status = 0;
    return waitpid(collector->pid, &status, 0) == collector->pid && status == 0;
}
