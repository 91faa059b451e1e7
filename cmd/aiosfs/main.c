/* aiosfs: mounts a volume, serves it, and leaves it clean. */
#include "access.h"
#include "base/log.h"
#include "daemon.h"
#include "watch.h"

#include <bsd/unistd.h>
#include <fcntl.h>

struct opening {
    struct server *server;
    struct fs_verdict verdict;
};

static int open_device(void *argument)
{
    struct opening *opening = argument;
    struct server *server = opening->server;
    return open_and_settle_access(server->sched, server->options, &server->device,
                                  &opening->verdict);
}

/* The command line goes over the superblock. */
static void take_volume_defaults(struct server *server, const struct fs_verdict *verdict)
{
    struct options *options = server->options;
    stored_options_apply(server->device->path, verdict, &options->fs);
    ext4_options_apply(&options->ext4, &options->fs);
    server->stores_whole_seconds = verdict->geometry.wanted_extra_bytes == 0;
}

static int mount_volume(void *argument)
{
    struct server *server = argument;
    int err = fs_mount(server->device, &server->options->fs, &server->fs);
    if (err)
        return err;
    publisher_watch(server->publisher, server->fs);
    err = owner_guard_init(&server->owner_guard, &server->options->owners, server->fs);
    if (err)
        fs_unmount(server->fs);
    return err;
}

static int unmount_volume(void *argument)
{
    struct server *server = argument;
    int err = fs_unmount(server->fs);
    if (err)
        log_line("%s: not everything could be written; run e2fsck", server->options->source);
    return err;
}

/* All that can refuse comes before the first write to the source. */
static int start_serving(struct server *server)
{
    struct opening opening = {.server = server};
    int err = sched_call(server->sched, 0, open_device, &opening);
    if (!err)
        err = server_mount(server);
    if (err)
        return err;
    if (server->options->confines)
        server->confinement = confine(server->device);
    take_volume_defaults(server, &opening.verdict);
    err = server_shake_hands(server);
    return err ? err : sched_call(server->sched, 0, mount_volume, server);
}

static int serve(struct server *server, int ready_fd)
{
    int signal_fd = daemon_catch_signals();
    int err = signal_fd < 0 ? signal_fd : sched_start(&server->options->sched, &server->sched);
    if (err)
        return err;
    int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    err = start_serving(server);
    if (!err) {
        server_start(server);
        daemon_ready(ready_fd, null_fd);
        watch_until_end(server, signal_fd);
        server_stop(server);
        err = sched_call(server->sched, 0, unmount_volume, server);
    }
    if (server->publisher)
        publisher_destroy(server->publisher);
    if (server->device)
        source_close(server->device);
    close(null_fd);
    close(signal_fd);
    return err;
}

static int serve_with_lock_file(struct server *server, int ready_fd)
{
    const struct options *options = server->options;
    char *lock_path = NULL;
    int err = options->has_oom_score ? daemon_set_oom_score(options->oom_score) : 0;
    if (!err && options->lock_path)
        err = daemon_create_lock_file(options->lock_path, &lock_path);
    if (!err && (err = broker_start(options, lock_path, ready_fd)) && lock_path)
        unlink(lock_path);
    if (!err) {
        err = serve(server, ready_fd);
        broker_remove_lock_file();
    }
    free(lock_path);
    if (server->sched) {
        server_finish_unmount(server, err);
        sched_stop(server->sched);
    }
    return err;
}

/* Were one of these closed, the source could take its number and receive our messages. */
static void fill_standard_descriptors(void)
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    if (fd >= 0)
        close(fd);
}

int main(int argc, char **argv)
{
    fill_standard_descriptors();
    setproctitle_init(argc, argv, environ);
    struct options options;
    int exit_code;
    if (options_parse(argc, argv, &options, &exit_code)) {
        struct server server;
        if (server_create(&server, &options) == 0) {
            int ready_fd = options.foreground ? -1 : daemon_fork();
            bool can_serve = options.foreground || ready_fd >= 0;
            exit_code = can_serve && serve_with_lock_file(&server, ready_fd) == 0
                            ? EXIT_SUCCESS
                            : EXIT_MOUNT_FAILED;
        }
        server_destroy(&server);
        broker_stop();
    }
    options_free(&options);
    return exit_code;
}
