/* The daemon's side: starting the broker, and calling it. */
#include "broker/internal.h"
#include "lbio_uring/nvme.h"
#include "source/claim.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t broker_pid;
static int broker_fd = -1;
static pthread_mutex_t call_mutex = PTHREAD_MUTEX_INITIALIZER;

static bool is_named_by(const struct options *options, int fd)
{
    const char *journal = options->device.journal_path;
    return fd == descriptor_named_by(options->source) ||
           fd == descriptor_named_by(options->mountpoint) ||
           (journal && fd == descriptor_named_by(journal));
}

/* Our caller may count on them to stay open, as for a lock. All of our own have FD_CLOEXEC. */
static void share_out_inherited_descriptors(const struct options *options, bool is_broker)
{
    DIR *listing = opendir("/proc/self/fd");
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fcntl(fd, F_GETFD) == 0 && is_named_by(options, fd) == is_broker)
            close(fd);
    }
    if (listing)
        closedir(listing);
}

/* It must outlive whatever ends the daemon, and keep no caller waiting for its output. */
static void stand_apart(const struct options *options)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    close_range(STDIN_FILENO, STDERR_FILENO, 0);
    close(descriptor_named_by(options->mountpoint));
    if (chdir("/") != 0)
        _exit(EXIT_FAILURE);
}

int broker_start(const struct options *options, const char *lock_path, int private_fd)
{
    int ends[2];
    bool is_paired = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0;
    pid_t child = is_paired ? fork() : -1;
    if (child < 0)
        return log_failure(-errno, "cannot start a second process: %s", strerror(errno));
    share_out_inherited_descriptors(options, child == 0);
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) {
        close(private_fd);
        stand_apart(options);
        broker_main(ends[1], &(struct broker){.options = options, .lock_path = lock_path});
    }
    broker_pid = child;
    broker_fd = ends[0];
    return 0;
}

void broker_stop(void)
{
    if (broker_fd < 0)
        return;
    close(broker_fd);
    broker_fd = -1;
    TEMP_FAILURE_RETRY(waitpid(broker_pid, NULL, 0));
}

static int call(struct broker_request request, int fd)
{
    pthread_mutex_lock(&call_mutex);
    bool is_sent = message_send(broker_fd, &request, sizeof(request), fd);
    int result = is_sent ? result_receive(broker_fd) : -ECHILD;
    pthread_mutex_unlock(&call_mutex);
    return result;
}

static int reopen(int fd, int flags)
{
    return call((struct broker_request){REQUEST_REOPEN, .open.flags = flags}, fd);
}

/* Another loop device's file may lie in our mount, so this worker must go on serving. */
static int open_loop(int image_fd, unsigned index, int flags)
{
    int job_fd = call((struct broker_request){REQUEST_OPEN_LOOP, .open = {flags, index}}, image_fd);
    while (job_fd >= 0 && poll(&(struct pollfd){job_fd, POLLIN, 0}, 1, 0) == 0)
        fiber_sleep(NS_PER_MS);
    return broker_await_job(job_fd);
}

static struct source_identity identify(const struct device *device, int fd)
{
    struct stat status = {0};
    fstat(fd, &status);
    return (struct source_identity){status.st_dev, status.st_ino,
                                    !source_is_given_read_only(device)};
}

void broker_adopt_mount(struct mount_identity mount, bool is_fuseblk, struct device *device)
{
    static const struct opener through_broker = {reopen, open_loop};
    struct adopted_mount adopted = {
        mount, is_fuseblk, !device->read_only, {identify(device, device->fd)}};
    device->opener = &through_broker;
    if (device->nvme)
        adopted.sources[1] = identify(device, device->nvme->block_reader_fd);
    if (device->log_device) {
        adopted.sources[2] = identify(device->log_device, device->log_device->fd);
        device->log_device->opener = &through_broker;
    }
    call((struct broker_request){REQUEST_ADOPT_MOUNT, .mount = adopted}, -1);
}

void broker_syslog(const char *line)
{
    struct broker_request request = {REQUEST_SYSLOG, .line = ""};
    snprintf(request.line, sizeof(request.line), "%s", line);
    message_send(broker_fd, &request, sizeof(request), -1);
}

bool broker_thread_has_group(pid_t thread, gid_t gid)
{
    return call((struct broker_request){REQUEST_HAS_GROUP, .member = {thread, gid}}, -1) == 0;
}

void broker_widen_readahead(int fuse_fd)
{
    call((struct broker_request){.kind = REQUEST_WIDEN_READAHEAD}, fuse_fd);
}

void broker_allow_writing(int fuse_fd)
{
    call((struct broker_request){.kind = REQUEST_ALLOW_WRITING}, fuse_fd);
}

void broker_remove_lock_file(void)
{
    call((struct broker_request){.kind = REQUEST_REMOVE_LOCK_FILE}, -1);
}

int broker_start_job(enum mount_job job, int fuse_fd)
{
    return call((struct broker_request){REQUEST_START_JOB, .job = job}, fuse_fd);
}

int broker_await_job(int job_fd)
{
    if (job_fd < 0)
        return job_fd;
    int result = result_receive(job_fd);
    close(job_fd);
    return result;
}
