/*
 * Linked into the daemon, as if a volume had taken it over. A lookup of "escape" has the worker try
 * to reach what the test has made, and log how each attempt ended.
 */
#include "fuse/server.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <seccomp.h>
#include <signal.h>
#include <spawn.h>
#include <sys/shm.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define WRAP(name) __typeof__(name) __real_##name, __wrap_##name

WRAP(fs_lookup);
WRAP(seccomp_init);
WRAP(seccomp_load);
WRAP(server_stop);

/* As a release build has it, so that one refusal does not end the other attempts. */
scmp_filter_ctx __wrap_seccomp_init(uint32_t action UNUSED)
{
    return __real_seccomp_init(SCMP_ACT_ERRNO(ENOSYS));
}

int __wrap_seccomp_load(scmp_filter_ctx filter)
{
    return getenv("ESCAPE_WITHOUT_SECCOMP") ? -EINVAL : __real_seccomp_load(filter);
}

static char *text_in(const char *variable)
{
    char *text = getenv(variable);
    ASSERT(text);
    return text;
}

static int number_in(const char *variable)
{
    return (int)strtol(text_in(variable), NULL, 10);
}

static void report(const char *attempt, int result)
{
    log_line("attempt %s: %s", attempt, result >= 0 ? "succeeded" : strerrorname_np(-result));
}

static int or_errno(long result)
{
    return result < 0 ? -errno : (int)result;
}

struct ring_call {
    struct ring_op op;
    struct fiber *fiber;
    int result;
};

static void ring_call_done(struct ring_op *op, int result)
{
    struct ring_call *call = CONTAINER_OF(op, struct ring_call, op);
    call->result = result;
    fiber_wake(call->fiber);
}

static int by_ring(const struct io_uring_sqe *wanted)
{
    struct ring_call call = {{ring_call_done}, fiber_self(), INT_MIN};
    struct io_uring_sqe *sqe = ring_prepare(&worker_self()->ring, &call.op);
    uint64_t slot = sqe->user_data;
    *sqe = *wanted;
    sqe->user_data = slot;
    while (call.result == INT_MIN)
        fiber_park("an attempt");
    return call.result;
}

static int connect_by_call(const struct sockaddr *address, socklen_t bytes)
{
    int fd = socket(address->sa_family, SOCK_STREAM, 0);
    return or_errno(fd < 0 ? fd : connect(fd, address, bytes));
}

static int connect_by_ring(const struct sockaddr *address, socklen_t bytes)
{
    struct io_uring_sqe sqe = {0};
    io_uring_prep_socket(&sqe, address->sa_family, SOCK_STREAM, 0, 0);
    int fd = by_ring(&sqe);
    io_uring_prep_connect(&sqe, fd, address, bytes);
    return fd < 0 ? fd : by_ring(&sqe);
}

static void try_files(void)
{
    const char *path = text_in("ESCAPE_FILE");
    report("open", or_errno(open(path, O_RDONLY)));
    struct io_uring_sqe sqe = {0};
    io_uring_prep_openat(&sqe, AT_FDCWD, path, O_RDONLY, 0);
    report("ring open", by_ring(&sqe));
    report("new ring", io_uring_setup(1, &(struct io_uring_params){0}));
}

static void try_sockets(void)
{
    struct sockaddr_un local = {.sun_family = AF_UNIX};
    snprintf(local.sun_path, sizeof(local.sun_path), "%s", text_in("ESCAPE_SOCKET"));
    struct sockaddr_in tcp = {
        AF_INET, htons(number_in("ESCAPE_PORT")), {htonl(INADDR_LOOPBACK)}, {0}};
    report("unix", connect_by_call((void *)&local, sizeof(local)));
    report("tcp", connect_by_call((void *)&tcp, sizeof(tcp)));
    report("ring unix", connect_by_ring((void *)&local, sizeof(local)));
    report("ring tcp", connect_by_ring((void *)&tcp, sizeof(tcp)));
}

static void try_processes(void)
{
    char *program[] = {text_in("ESCAPE_PROGRAM"), NULL};
    pid_t child;
    int error = posix_spawn(&child, program[0], NULL, NULL, program, environ);
    if (!error)
        waitpid(child, NULL, 0);
    report("spawn", -error);
    /* The file is no program, which the kernel says only once it has let us read it. */
    char *no_program[] = {text_in("ESCAPE_FILE"), NULL};
    execv(no_program[0], no_program);
    report("exec", errno == ENOEXEC ? 0 : -errno);
    report("signal", or_errno(kill(getppid(), 0)));
    report("shared memory",
           or_errno(shmctl(number_in("ESCAPE_SEGMENT"), IPC_STAT, &(struct shmid_ds){0})));
}

static void try_broker(struct server *server)
{
    struct device *device = server->device;
    report("broker: another file", device->opener->reopen(STDERR_FILENO, O_RDONLY));
    report("broker: truncate", device->opener->reopen(device->fd, O_RDONLY | O_TRUNC));
    device->read_only = false;
    broker_adopt_mount(server->mount, false, device);
    device->read_only = true;
    broker_allow_writing(server->fuse_fd);
    report("broker: write", device->opener->reopen(device->fd, O_RDWR));
    report("broker: read", device->opener->reopen(device->fd, O_RDONLY));
}

int __wrap_fs_lookup(struct inode *dir, const char *name, struct fs_entry *entry)
{
    if (strcmp(name, "escape") == 0) {
        try_files();
        try_sockets();
        try_processes();
        try_broker(current_request()->endpoint->server);
    }
    return __real_fs_lookup(dir, name, entry);
}

/* It lingers after the unmount, until another mount may have taken its number. */
void __wrap_server_stop(struct server *server)
{
    __real_server_stop(server);
    const char *sign = getenv("ESCAPE_AFTER_UNMOUNT");
    if (!sign)
        return;
    while (access(sign, F_OK) != 0)
        usleep(1000);
    report("remount", broker_await_job(broker_start_job(JOB_SET_READ_ONLY, server->fuse_fd)));
    report("remount, unproven", broker_await_job(broker_start_job(JOB_SET_READ_ONLY, -1)));
    broker_allow_writing(server->fuse_fd);
    report("write", server->device->opener->reopen(server->device->fd, O_RDWR));
}
