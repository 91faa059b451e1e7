/* The broker's side. The daemon may be in a stranger's hands, so each request is checked. */
#include "base/sysfs.h"
#include "broker/internal.h"

#include <bsd/unistd.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/prctl.h>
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
static bool may_write(struct adopted_mount *mount)
{
    if (!mount->has_been_writable)
        mount->has_been_writable = mount_shown_access(mount->identity.volume) == SHOWN_WRITABLE;
    return mount->has_been_writable;
}

static int reopen(struct broker *broker, int fd, int flags)
{
    const struct source_identity *source = find_source(broker, fd);
    int access = flags & ~O_DIRECT;
    if (!source || (access != O_RDONLY && access != O_RDWR))
        return -EPERM;
    if (access == O_RDWR && !(source->may_be_written && may_write(&broker->mount)))
        return -EROFS;
    return DIRECT_OPENER.reopen(fd, flags);
}

static int open_loop(const struct broker *broker, int fd, unsigned index, int flags)
{
    bool is_allowed = find_source(broker, fd) && (flags == O_PATH || flags == (O_RDONLY | O_EXCL));
    return is_allowed ? DIRECT_OPENER.open_loop(fd, index, flags) : -EPERM;
}

/* A job may wait for our mount, and so must keep nothing open that would keep that alive. */
_Noreturn static void run_job(const struct broker *broker, enum mount_job job, int result_fd,
                              int fuse_fd)
{
    int first = (int)max_u64(result_fd, fuse_fd < 0 ? 0 : fuse_fd) + 1;
    for (int fd = 0; fd < first; fd++)
        if (fd != result_fd && fd != fuse_fd)
            close(fd);
    closefrom(first);
    int result = job_run(broker, job, fuse_fd);
    _exit(write(result_fd, &result, sizeof(result)) != sizeof(result));
}

static int start_job(struct broker *broker, unsigned job, int fuse_fd)
{
    while (waitpid(-1, NULL, WNOHANG) > 0)
        broker->running_jobs--;
    if (job >= MOUNT_JOBS || broker->mount.identity.volume == 0)
        return -EINVAL;
    int ends[2];
    if (broker->running_jobs >= MAX_RUNNING_JOBS || pipe2(ends, O_CLOEXEC) != 0)
        return -EAGAIN;
    pid_t child = fork();
    if (child == 0)
        run_job(broker, job, ends[1], fuse_fd);
    close(ends[1]);
    if (child < 0)
        close(ends[0]);
    broker->running_jobs += child > 0;
    return child > 0 ? ends[0] : -EAGAIN;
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
    case REQUEST_WIDEN_READAHEAD:
        if (broker->mount.identity.volume)
            sysfs_set_readahead(broker->mount.identity.volume, broker->mount.is_fuseblk,
                                KERNEL_READAHEAD_KIB);
        return 0;
    case REQUEST_REMOVE_LOCK_FILE:
        return remove_lock_file(broker);
    case REQUEST_REOPEN:
        return reopen(broker, fd, request->open.flags);
    case REQUEST_OPEN_LOOP:
        return open_loop(broker, fd, request->open.index, request->open.flags);
    case REQUEST_START_JOB:
        return start_job(broker, request->job, fd);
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
        int given_fd = gives_descriptor(request.kind) && result >= 0 ? result : -1;
        int reply = result < 0 ? result : 0;
        if (request.kind != REQUEST_SYSLOG)
            message_send(socket_fd, &reply, sizeof(reply), given_fd);
        close(given_fd);
    }
    closefrom(0);
    if (broker->options->auto_unmount)
        clear_away_dead_mount(broker);
    _exit(EXIT_SUCCESS);
}
