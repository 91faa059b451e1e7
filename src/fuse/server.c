#include "fuse/server.h"

#include "base/counters.h"
#include "base/log.h"
#include "base/sanitizers.h"
#include "fuse/handlers.h"
#include "lbio_uring/claim.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* While mounting, libfuse's complaint is held back, to become part of our one line. */
static char complaint[512];
static atomic_bool is_serving;

static void on_libfuse_log(enum fuse_log_level level, const char *format, va_list arguments)
{
    if (level == FUSE_LOG_DEBUG) {
        vfprintf(stderr, format, arguments);
        return;
    }
    char line[sizeof(complaint)];
    vsnprintf(line, sizeof(line), format, arguments);
    line[strcspn(line, "\n")] = '\0';
    const char *text = line + (strncmp(line, "fuse: ", 6) == 0 ? 6 : 0);
    if (is_serving) {
        log_line("libfuse: %s", text);
        return;
    }
    size_t used = strlen(complaint);
    snprintf(complaint + used, sizeof(complaint) - used, "%s", text);
}

/* From a copy of the arguments, since libfuse uses them up. */
static int make_session(struct server *server, bool read_only)
{
    struct fuse_lowlevel_ops handlers = {0};
    add_name_handlers(&handlers);
    add_attribute_handlers(&handlers);
    add_file_handlers(&handlers);
    add_ioctl_handlers(&handlers);
    add_volume_handlers(&handlers);
    struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
    for (int i = 0; i < server->options->fuse.argc; i++)
        fuse_opt_add_arg(&arguments, server->options->fuse.argv[i]);
    if (read_only)
        fuse_opt_add_arg(&arguments, "-oro");
    if (server->session)
        fuse_session_destroy(server->session);
    server->session = fuse_session_new(&arguments, &handlers, sizeof(handlers), server);
    fuse_opt_free_args(&arguments);
    return server->session ? 0 : log_failure(-EINVAL, "%s; see aiosfs --help", complaint);
}

int server_create(struct server *server, struct options *options)
{
    *server = (struct server){.options = options, .fuse_fd = -1, .ended_fd = -1};
    fuse_set_log_func(on_libfuse_log);
    int err = make_session(server, false);
    if (err)
        return err;
    server->stations = must_zalloc(options->sched.workers * sizeof(struct station));
    server->ended_fd = eventfd(0, EFD_CLOEXEC);
    return server->ended_fd < 0 ? log_failure(-errno, "eventfd: %s", strerror(errno)) : 0;
}

/* The kernel queued INIT as it mounted, so this read does not block. */
static int shake_hands(void *argument)
{
    struct server *server = argument;
    size_t capacity = MAX_WRITE_BYTES + REQUEST_HEADROOM_BYTES;
    uint8_t *message = must_alloc(capacity);
    ssize_t bytes = read(server->fuse_fd, message, capacity);
    int err = bytes < 0 ? -errno : 0;
    if (!err)
        server_dispatch(server->stations, message, bytes, NULL);
    free(message);
    if (!err && fuse_session_exited(server->session))
        err = -EPROTO;
    if (err)
        return log_failure(err, "cannot start FUSE: %s %s", strerror(-err), complaint);
    return 0;
}

int server_mount(struct server *server)
{
    const char *mountpoint = server->options->mountpoint;
    struct stat status;
    int err = stat(mountpoint, &status) != 0 ? -errno : 0;
    /* libfuse takes /dev/fd/N for a mount that our caller has made. */
    if (!err && !S_ISDIR(status.st_mode) &&
        !(S_ISCHR(status.st_mode) && descriptor_named_by(mountpoint) >= 0))
        err = -ENOTDIR;
    if (err)
        return log_failure(err, "cannot mount on %s: %s; give a directory that exists", mountpoint,
                           strerror(-err));
    if (server->device->read_only && (err = make_session(server, true)))
        return err;
    if (fuse_session_mount(server->session, mountpoint) != 0)
        return log_failure(-EIO,
                           "cannot mount on %s: %s; it takes /dev/fuse, and root or fusermount3",
                           mountpoint, *complaint ? complaint : "fusermount3 refused");

    server->fuse_fd = fuse_session_fd(server->session);
    fuse_session_custom_io(server->session, &PROTOCOL_IO, server->fuse_fd);
    for (unsigned i = 0; i < server->options->sched.workers; i++)
        server->stations[i] =
            (struct station){.server = server, .worker = &server->sched->workers[i]};
    err = sched_call(server->sched, 0, shake_hands, server);
    if (err)
        return err;
    if (server->options->transport == TRANSPORT_URING && !server->uses_ring)
        return log_failure(
            -EOPNOTSUPP, "this kernel does not offer FUSE over io_uring; it needs Linux 6.14 with "
                         "fuse.enable_uring=Y and io_uring allowed, or leave out transport=uring");
    fcntl(server->fuse_fd, F_SETFL, fcntl(server->fuse_fd, F_GETFL) | O_NONBLOCK);
    return 0;
}

static int open_station(void *argument)
{
    struct station *station = argument;
    dev_listener_start(station);
    if (station->server->uses_ring)
        ring_transport_start(station);
    return 0;
}

void server_start(struct server *server)
{
    is_serving = true;
    server->lanes = lanes_create(server->sched, server->fs, server->options->lane);
    /* Backwards, since each listener may call on the next for help. */
    for (unsigned i = server->options->sched.workers; i-- > 0;)
        sched_call(server->sched, i, open_station, &server->stations[i]);
}

static int close_station(void *argument)
{
    struct station *station = argument;
    station->is_closing = true;
    station->worker->pollers[POLLER_FUSE] = NULL;
    while (station->requests > 0)
        fiber_sleep(NS_PER_MS);
    return 0;
}

void server_stop(struct server *server)
{
    for (unsigned i = 0; i < server->options->sched.workers; i++)
        sched_call(server->sched, i, close_station, &server->stations[i]);
    lanes_destroy(server->lanes);
}

void server_destroy(struct server *server)
{
    if (server->fuse_fd >= 0)
        fuse_session_unmount(server->session);
    if (server->session)
        fuse_session_destroy(server->session);
    for (unsigned i = 0; server->stations && i < server->options->sched.workers; i++) {
        dev_listener_destroy(server->stations[i].listener);
        ring_transport_destroy(server->stations[i].ring);
    }
    free(server->stations);
    if (server->ended_fd >= 0)
        close(server->ended_fd);
}

void server_kernel_left(struct server *server)
{
    eventfd_write(server->ended_fd, 1);
}

void server_dispatch(struct station *station, uint8_t *message, size_t bytes,
                     struct ring_entry *entry)
{
    struct server *server = station->server;
    struct request request = {.entry = entry};
    fiber_self()->request = &request;
    /* The kernel names a node only after the reply that gave it, but TSan cannot see into a ring.
     */
    TSAN_ACQUIRE(server);
    COUNT(fuse_requests, 1);
    if (protocol_prepare(server, &message, &bytes, &request))
        fuse_session_process_buf(server->session,
                                 &(struct fuse_buf){.mem = message, .size = bytes});
    fiber_self()->request = NULL;
}
