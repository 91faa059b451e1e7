#include "fuse/server.h"

#include "base/counters.h"
#include "base/log.h"
#include "base/sanitizers.h"
#include "fuse/handlers.h"
#include "options/control.h"
#include "source/claim.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Requests in progress may hold this part of the cache's size, on top of it, or so much a worker.
 */
#define REQUEST_SHARE 8
#define LEAST_REQUEST_BYTES (4 * MIB)
#define INITIAL_USER_NAMESPACE_INODE 0xeffffffdU

/* While mounting, libfuse's complaint is held back, to become part of our one line. */
static char complaint[512];
static atomic_bool is_serving;
/* libfuse frees all of a mounted session only by unmounting whatever is at its path. */
static struct fuse_session *volatile abandoned_session;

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
static struct fuse_session *new_session(struct server *server, const char *more_options)
{
    struct fuse_lowlevel_ops handlers = {0};
    add_name_handlers(&handlers);
    add_attribute_handlers(&handlers);
    add_open_handlers(&handlers);
    add_file_handlers(&handlers);
    add_ioctl_handlers(&handlers);
    add_volume_handlers(&handlers);
    struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
    for (int i = 0; i < server->options->fuse.argc; i++)
        fuse_opt_add_arg(&arguments, server->options->fuse.argv[i]);
    if (server->device && server->device->read_only)
        fuse_opt_add_arg(&arguments, "-oro");
    if (more_options)
        fuse_opt_add_arg(&arguments, more_options);
    struct fuse_session *session =
        fuse_session_new(&arguments, &handlers, sizeof(handlers), server);
    fuse_opt_free_args(&arguments);
    return session;
}

static int make_session(struct server *server, const char *more_options)
{
    if (server->session)
        fuse_session_destroy(server->session);
    server->session = new_session(server, more_options);
    return server->session ? 0 : log_failure(-EINVAL, "%s; see aiosfs --help", complaint);
}

int server_create(struct server *server, struct options *options)
{
    *server = (struct server){.options = options,
                              .fuse_fd = -1,
                              .requests_fd = -1,
                              .ended_fd = -1,
                              .mount_table_fd = -1,
                              .outcome_fd = -1,
                              .pruner = {.wanted_fd = -1, .job_fd = -1},
                              .ring_queues = ring_transport_count_queues()};
    pthread_mutex_init(&server->vacancies.mutex, NULL);
    fuse_set_log_func(on_libfuse_log);
    int err = make_session(server, NULL);
    if (err)
        return err;
    server->endpoints = must_zalloc_aligned(options->sched.workers * sizeof(struct endpoint));
    server->ended_fd = eventfd(0, EFD_CLOEXEC);
    server->pruner.wanted_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return server->ended_fd < 0 || server->pruner.wanted_fd < 0
               ? log_failure(-errno, "eventfd: %s", strerror(errno))
               : 0;
}

/*
 * A sandbox that was handed the connection cannot open /dev/fuse, and shares the one descriptor.
 * Like `fuse_fd`, the result must have a higher number than the mount table's descriptor: see
 * server_mount().
 */
static int clone_connection(int fuse_fd)
{
    int fresh_fd = open("/dev/fuse", O_RDWR | O_CLOEXEC | O_NONBLOCK);
    bool is_clone = fresh_fd >= 0 && ioctl(fresh_fd, FUSE_DEV_IOC_CLONE, &(uint32_t){fuse_fd}) == 0;
    int fd = fcntl(is_clone ? fresh_fd : fuse_fd, F_DUPFD_CLOEXEC, fuse_fd);
    int err = -errno;
    if (fresh_fd >= 0)
        close(fresh_fd);
    return fd < 0 ? err : fd;
}

static int connect_endpoint(struct endpoint *endpoint)
{
    struct server *server = endpoint->server;
    bool is_first = endpoint == server->endpoints;
    endpoint->session = is_first ? server->session : new_session(server, NULL);
    if (!endpoint->session)
        return -EINVAL;
    endpoint->fuse_fd = is_first ? server->fuse_fd : clone_connection(server->fuse_fd);
    return endpoint->fuse_fd < 0
               ? endpoint->fuse_fd
               : fuse_session_custom_io(endpoint->session, &PROTOCOL_IO, endpoint->fuse_fd);
}

static int cannot_start(int err)
{
    return log_failure(err, "cannot start FUSE: %s %s", strerror(-err), complaint);
}

/*
 * A ring that polls the connection itself keeps it open. If we are killed, Linux 6.12 and older
 * leave the cancelling to the ring's thread, which may by then be unmounting, and waiting for our
 * reply.
 */
static int watch_for_requests(struct server *server)
{
    server->requests_fd = epoll_create1(EPOLL_CLOEXEC);
    bool is_watched =
        server->requests_fd >= 0 && epoll_ctl(server->requests_fd, EPOLL_CTL_ADD, server->fuse_fd,
                                              &(struct epoll_event){.events = EPOLLIN}) == 0;
    return is_watched ? 0 : -errno;
}

static int connect_endpoints(struct server *server)
{
    int err = watch_for_requests(server);
    for (unsigned i = 0; !err && i < server->options->sched.workers; i++) {
        server->endpoints[i] =
            (struct endpoint){.server = server, .worker = &server->sched->workers[i]};
        err = connect_endpoint(&server->endpoints[i]);
    }
    return err ? cannot_start(err) : 0;
}

/* The kernel queued INIT as it mounted, so this read does not block. */
static int shake_hands(void *argument)
{
    struct server *server = argument;
    size_t capacity = MAX_WRITE_BYTES + REQUEST_HEADROOM_BYTES;
    uint8_t *message = must_alloc(capacity);
    ssize_t bytes = read(server->fuse_fd, message, capacity);
    int err = bytes < 0 ? -errno : 0;
    for (unsigned i = 0; !err && i < server->options->sched.workers; i++)
        server_dispatch(&server->endpoints[i], message, bytes, NULL);
    free(message);
    if (!err && fuse_session_exited(server->session))
        err = -EPROTO;
    return err ? cannot_start(err) : 0;
}

/* Only such a mount makes umount wait for us. It takes real root, and is named for its device. */
static bool suits_fuseblk(const struct server *server)
{
    struct stat space;
    return server->device->block_path && !server->options->has_fsname &&
           descriptor_named_by(server->options->mountpoint) < 0 && server->mount_table_fd >= 0 &&
           geteuid() == 0 && stat("/proc/self/ns/user", &space) == 0 &&
           space.st_ino == INITIAL_USER_NAMESPACE_INODE;
}

static bool mount_fuseblk(struct server *server)
{
    char option[PATH_MAX + 16];
    /* The block size that a plain mount has. */
    snprintf(option, sizeof(option), "-oblkdev,blksize=%d", getpagesize());
    char *list = must_strdup(option);
    snprintf(option, sizeof(option), "fsname=%s", server->device->block_path);
    fuse_opt_add_opt_escaped(&list, option);
    bool is_mounted = make_session(server, list) == 0 &&
                      fuse_session_mount(server->session, server->options->mountpoint) == 0;
    free(list);
    *complaint = '\0';
    return is_mounted;
}

static int take_claim_back(void *device)
{
    return claim_take_back(device);
}

static int mount_session(struct server *server)
{
    const char *mountpoint = server->options->mountpoint;
    int err = 0;
    if (suits_fuseblk(server) && claim_hand_over(server->device)) {
        server->is_fuseblk = mount_fuseblk(server);
        if (server->is_fuseblk)
            return 0;
        /* Without CONFIG_BLK_DEV_WRITE_MOUNTED, the kernel refuses a device that we can write. */
        err = sched_call(server->sched, 0, take_claim_back, server->device);
    }
    if (!err)
        err = make_session(server, NULL);
    if (err || fuse_session_mount(server->session, mountpoint) == 0)
        return err;
    return log_failure(-EIO, "cannot mount on %s: %s; it takes /dev/fuse, and root or fusermount3",
                       mountpoint, *complaint ? complaint : "fusermount3 refused");
}

static void create_publisher(struct server *server, struct source_access others)
{
    const struct options *options = server->options;
    struct lane_config config = {
        .mode = options->lane,
        .cache = options->fs.cache,
        .preload = options->fs.preload,
        .others = others,
        .mount_device = server->mount.volume,
    };
    server->publisher = publisher_create(server->device, &config);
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
    /*
     * This also holds our mount namespace. Were we killed as its last process, its unmount would
     * otherwise come before our descriptors close, and wait for ever for our reply.
     */
    server->mount_table_fd = mount_table_keep_open();
    server->outcome_fd = memfd_create("aiosfs-outcome", MFD_CLOEXEC);
    struct source_access others = segments_find_access(server->device);
    if (!options_admit_others(server->options))
        others.readers = 0;
    err = mount_session(server);
    if (err)
        return err;
    if (descriptor_named_by(mountpoint) < 0)
        server->mount = mount_identify(AT_FDCWD, mountpoint);

    server->fuse_fd = fuse_session_fd(server->session);
    err = mount_flags_set(server->options, &server->mount);
    broker_adopt_mount(server->mount, server->is_fuseblk, server->device);
    create_publisher(server, others);
    return err ? err : connect_endpoints(server);
}

int server_shake_hands(struct server *server)
{
    int err = sched_call(server->sched, 0, shake_hands, server);
    if (err)
        return err;
    if (server->options->transport == TRANSPORT_URING && !server->uses_ring)
        return log_failure(
            -EOPNOTSUPP, "this kernel does not offer FUSE over io_uring; it needs Linux 6.14 with "
                         "fuse.enable_uring=Y and io_uring allowed, or leave out transport=uring");
    /* Only now, since INIT can only lower it. */
    if (server->may_widen_readahead)
        broker_widen_readahead(server->fuse_fd);
    fcntl(server->fuse_fd, F_SETFL, fcntl(server->fuse_fd, F_GETFL) | O_NONBLOCK);
    return 0;
}

static int open_endpoint(void *argument)
{
    struct endpoint *endpoint = argument;
    dev_listener_start(endpoint);
    if (endpoint->server->uses_ring)
        ring_transport_start(endpoint);
    return 0;
}

void server_start(struct server *server)
{
    is_serving = true;
    remount_init(&server->remount, server->device->read_only);
    reconfigure_init(server);
    /* Backwards, since each listener may call on the next for help. */
    for (unsigned i = server->options->sched.workers; i-- > 0;)
        sched_call(server->sched, i, open_endpoint, &server->endpoints[i]);
}

static int close_endpoint(void *argument)
{
    struct endpoint *endpoint = argument;
    endpoint->is_closing = true;
    dev_listener_stop(endpoint->listener);
    while (endpoint->requests > 0)
        fiber_sleep(NS_PER_MS);
    return 0;
}

void server_stop(struct server *server)
{
    for (unsigned i = 0; i < server->options->sched.workers; i++)
        sched_call(server->sched, i, close_endpoint, &server->endpoints[i]);
    publisher_stop(server->publisher);
}

static int answer_unmount(void *argument)
{
    struct server *server = argument;
    fiber_self()->request = &server->unmount;
    protocol_answer(server, 0);
    fiber_self()->request = NULL;
    return 0;
}

void server_finish_unmount(struct server *server, int error)
{
    char outcome = error ? OUTCOME_FAILED : OUTCOME_CLEAN;
    if (server->outcome_fd >= 0 && write(server->outcome_fd, &outcome, 1) != 1)
        log_line("cannot tell aiosctl how the unmount went: %s", strerror(errno));
    if (server->unmount_worker)
        sched_call(server->sched, server->unmount_worker->index, answer_unmount, server);
}

static void leave_mount(struct server *server)
{
    bool is_mounted =
        server->mount.volume && !server->unmount_worker && server_is_connected(server);
    int job_fd = is_mounted ? broker_start_job(JOB_DETACH, server->fuse_fd) : -ENOTCONN;
    /* Or the unmount would wait for us. A session closes its descriptor. */
    for (unsigned i = 1; i < server->options->sched.workers; i++)
        if (server->endpoints[i].session)
            fuse_session_destroy(server->endpoints[i].session);
    close(server->fuse_fd);
    abandoned_session = server->session;
    int err = broker_await_job(job_fd);
    if (err && err != -ENOTCONN)
        log_line("%s: leaving its dead mount in place, since %s; unmount it yourself",
                 server->options->source,
                 err == -EBUSY ? "another is mounted over it or inside it" : "that was refused");
}

void server_destroy(struct server *server)
{
    if (server->fuse_fd >= 0)
        leave_mount(server);
    else if (server->session)
        fuse_session_destroy(server->session);
    for (unsigned i = 0; server->endpoints && i < server->options->sched.workers; i++) {
        dev_listener_destroy(server->endpoints[i].listener);
        ring_transport_destroy(server->endpoints[i].ring);
    }
    free(server->endpoints);
    owner_guard_destroy(&server->owner_guard);
    int fds[] = {server->requests_fd, server->ended_fd,         server->mount_table_fd,
                 server->outcome_fd,  server->pruner.wanted_fd, server->pruner.job_fd};
    for (size_t i = 0; i < ARRAY_LEN(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
}

void server_kernel_left(struct server *server)
{
    eventfd_write(server->ended_fd, 1);
}

void server_hold_unmount(struct server *server)
{
    server->unmount = *current_request();
    server->unmount_worker = worker_self();
    server_kernel_left(server);
}

bool server_is_connected(const struct server *server)
{
    struct pollfd connection = {.fd = server->fuse_fd};
    return poll(&connection, 1, 0) <= 0;
}

int server_rest(struct server *server)
{
    int err = fs_rest(server->fs);
    claim_refresh_readers(server->device);
    return err;
}

int server_sync(struct server *server)
{
    int err = fs_rest_unless_busy(server->fs);
    claim_refresh_readers(server->device);
    return err;
}

static int rest_on_worker(void *server)
{
    return server_rest(server);
}

void server_rest_from_main(struct server *server)
{
    /* Once the mount is gone, whoever waits for the image should wait for the whole unmount. */
    if (server_is_connected(server))
        sched_call(server->sched, 0, rest_on_worker, server);
}

bool endpoint_has_room(const struct endpoint *endpoint)
{
    const struct options *options = endpoint->server->options;
    uint64_t share = options->fs.cache.bytes / REQUEST_SHARE / options->sched.workers;
    return endpoint->request_bytes < max_u64(share, LEAST_REQUEST_BYTES);
}

void server_dispatch(struct endpoint *endpoint, uint8_t *message, size_t bytes,
                     struct ring_entry *entry)
{
    struct server *server = endpoint->server;
    struct request request = {.endpoint = endpoint, .entry = entry};
    fiber_self()->request = &request;
    /* The kernel names a node only after the reply that gave it, but TSan cannot see into a ring.
     */
    TSAN_ACQUIRE(server);
    COUNT(fuse_requests, 1);
    if (protocol_begins_change(message))
        remount_before_change(server);
    if (protocol_prepare(server, &message, &bytes, &request))
        fuse_session_process_buf(endpoint->session,
                                 &(struct fuse_buf){.mem = message, .size = bytes});
    if (request.borrowed_file)
        fs_return_file(request.borrowed_file);
    fiber_self()->request = NULL;
}
