/* The broker's side. The daemon may be in a stranger's hands, so each request is checked. */
#include "base/sysfs.h"
#include "broker/internal.h"

#include <bsd/unistd.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <syslog.h>

#define KERNEL_READAHEAD_KIB 1024

enum {
    MAX_RUNNING_JOBS = 8
};

static int check_group(pid_t thread, gid_t gid)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/task/%d/status", thread, thread);
    FILE *status = fopen(path, "re");
    if (!status)
        return -ESRCH;
    const char *label = "Groups:";
    char *line = NULL;
    size_t capacity = 0;
    bool is_member = false;
    while (getline(&line, &capacity, status) > 0) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *end;
        for (const char *at = line + strlen(label);; at = end) {
            unsigned long each = strtoul(at, &end, 10);
            if (end == at)
                break;
            is_member |= each == gid;
        }
    }
    free(line);
    fclose(status);
    return is_member ? 0 : -ENOENT;
}

/* NULL unless it is one that the daemon opened before it was confined. */
static const struct source_identity *find_source(const struct broker *broker, int fd)
{
    struct stat status;
    for (size_t i = 0; i < MAX_SOURCES && fstat(fd, &status) == 0; i++) {
        const struct source_identity *source = &broker->mount.sources[i];
        if (source->ino != 0 && source->ino == status.st_ino && source->device == status.st_dev)
            return source;
    }
    return NULL;
}

/* Only a remount shows in the table, and the daemon cannot make one. */
static int allow_writing(struct adopted_mount *mount, int fuse_fd)
{
    mount->has_been_writable |=
        mount_shown_access(mount->identity.volume) == SHOWN_WRITABLE && is_live_connection(fuse_fd);
    return 0;
}

static int reopen(const struct broker *broker, int fd, int flags)
{
    const struct source_identity *source = find_source(broker, fd);
    int access = flags & ~O_DIRECT;
    if (!source || (access != O_RDONLY && access != O_RDWR))
        return -EPERM;
    if (access == O_RDWR && !(source->may_be_written && broker->mount.has_been_writable))
        return -EROFS;
    return DIRECT_OPENER.reopen(fd, flags);
}

/* A job may wait for our mount, and so must keep nothing open that would keep that alive. */
_Noreturn static void run_job(const struct broker *broker, const struct broker_request *request,
                              int fd, int result_fd)
{
    int first_above = (int)max_u64(fd, result_fd) + 1;
    for (int each = 0; each < first_above; each++)
        if (each != fd && each != result_fd)
            close(each);
    closefrom(first_above);
    bool opens_loop = request->kind == REQUEST_OPEN_LOOP;
    int result = opens_loop ? DIRECT_OPENER.open_loop(fd, request->open.index, request->open.flags)
                            : job_run(broker, request->job, fd);
    if (opens_loop)
        close(fd);
    result_send(result_fd, result, opens_loop);
    _exit(EXIT_SUCCESS);
}

static int start_job(struct broker *broker, const struct broker_request *request, int fd)
{
    while (waitpid(-1, NULL, WNOHANG) > 0)
        broker->running_jobs--;
    int ends[2];
    if (broker->running_jobs >= MAX_RUNNING_JOBS ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return -EAGAIN;
    pid_t child = fork();
    if (child == 0)
        run_job(broker, request, fd, ends[1]);
    close(ends[1]);
    if (child < 0)
        close(ends[0]);
    broker->running_jobs += child > 0;
    return child > 0 ? ends[0] : -EAGAIN;
}

static bool may_open_loop(const struct broker *broker, int image_fd, int flags)
{
    return find_source(broker, image_fd) && (flags == O_PATH || flags == (O_RDONLY | O_EXCL));
}

static int act_on_mount(struct broker *broker, const struct broker_request *request, int fuse_fd)
{
    struct adopted_mount *mount = &broker->mount;
    if (mount->identity.volume == 0 || !is_live_connection(fuse_fd))
        return -ENOTCONN;
    if (request->kind == REQUEST_ALLOW_WRITING)
        return allow_writing(mount, fuse_fd);
    if (request->kind == REQUEST_START_JOB)
        return request->job < MOUNT_JOBS ? start_job(broker, request, fuse_fd) : -EINVAL;
    sysfs_set_readahead(mount->identity.volume, mount->is_fuseblk, KERNEL_READAHEAD_KIB);
    return 0;
}

static int adopt_mount(struct broker *broker, const struct adopted_mount *mount)
{
    if (broker->has_mount)
        return -EPERM;
    broker->has_mount = true;
    broker->mount = *mount;
    return 0;
}

static int remove_lock_file(struct broker *broker)
{
    int err = broker->lock_path && unlink(broker->lock_path) == 0 ? 0 : -ENOENT;
    broker->lock_path = NULL;
    return err;
}

static bool gives_descriptor(enum request_kind kind)
{
    return kind == REQUEST_REOPEN || kind == REQUEST_OPEN_LOOP || kind == REQUEST_START_JOB;
}

static int handle(struct broker *broker, struct broker_request *request, int fd)
{
    switch (request->kind) {
    case REQUEST_ADOPT_MOUNT:
        return adopt_mount(broker, &request->mount);
    case REQUEST_SYSLOG:
        request->line[sizeof(request->line) - 1] = '\0';
        log_make_printable(request->line);
        syslog(LOG_WARNING, "%s", request->line);
        return 0;
    case REQUEST_HAS_GROUP:
        return check_group(request->member.thread, request->member.gid);
    case REQUEST_REMOVE_LOCK_FILE:
        return remove_lock_file(broker);
    case REQUEST_REOPEN:
        return reopen(broker, fd, request->open.flags);
    case REQUEST_OPEN_LOOP:
        return may_open_loop(broker, fd, request->open.flags) ? start_job(broker, request, fd)
                                                              : -EPERM;
    case REQUEST_WIDEN_READAHEAD:
    case REQUEST_ALLOW_WRITING:
    case REQUEST_START_JOB:
        return act_on_mount(broker, request, fd);
    }
    return -EINVAL;
}

void broker_main(int socket_fd, struct broker *broker)
{
    /* So that whoever looks for the daemon by its name or its arguments finds only that. */
    prctl(PR_SET_NAME, "aiosfs-broker");
    setproctitle("-aiosfs-broker");
    char daemon_name[32];
    snprintf(daemon_name, sizeof(daemon_name), "aiosfs[%d]", getppid());
    openlog(daemon_name, 0, LOG_DAEMON);

    struct broker_request request;
    for (int fd; message_receive(socket_fd, &request, sizeof(request), &fd);) {
        int result = handle(broker, &request, fd);
        /* Before the reply, or our copy of the source could stand in the way of a lease. */
        close(fd);
        if (request.kind != REQUEST_SYSLOG)
            result_send(socket_fd, result, gives_descriptor(request.kind));
    }
    closefrom(0);
    if (broker->options->auto_unmount)
        clear_away_dead_mount(broker);
    _exit(EXIT_SUCCESS);
}
