#include "watch.h"

#include "base/log.h"

#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum {
    CLOSE_CHECK_INTERVAL_MS = 50
};

struct watch {
    struct server *server;
    bool is_asked_to_stop;
    bool may_stop;
    /* Mapped pages, and all writes under writeback_cache, may still be in the kernel. */
    int collector_fd; /* of the broker's job that asks for them; else negative */
};

static void announce_wait_for_files(struct server *server)
{
    server_rest_from_main(server);
    log_line("%s: the mount is out of reach, and its open files may have unwritten pages; "
             "stopping once they are closed",
             server->options->source);
}

static void begin_to_stop(struct watch *watch)
{
    watch->is_asked_to_stop = true;
    if (!fs_client_may_hold_writes(watch->server->fs))
        return;
    watch->collector_fd = broker_start_job(JOB_COLLECT_PAGES, watch->server->fuse_fd);
    if (watch->collector_fd < 0)
        announce_wait_for_files(watch->server);
}

static void end_collecting(struct watch *watch)
{
    watch->may_stop = broker_await_job(watch->collector_fd) == 0;
    watch->collector_fd = -1;
    if (!watch->may_stop)
        announce_wait_for_files(watch->server);
}

static void take_signal(struct watch *watch, int signal_fd)
{
    struct signalfd_siginfo received;
    if (read(signal_fd, &received, sizeof(received)) <= 0)
        return;
    if (received.ssi_signo == SIGIO)
        server_rest_from_main(watch->server); /* someone waits for our lease on the image */
    else if (received.ssi_signo == SIGUSR1)
        sched_dump(watch->server->sched);
    else if (!watch->is_asked_to_stop)
        begin_to_stop(watch);
}

void watch_until_end(struct server *server, int signal_fd)
{
    struct watch watch = {
        .server = server,
        .collector_fd = -1,
    };
    while (!watch.may_stop) {
        struct pollfd events[] = {{server->ended_fd, POLLIN, 0},
                                  {signal_fd, POLLIN, 0},
                                  {server->mount_table_fd, POLLPRI, 0},
                                  {watch.collector_fd, POLLIN, 0},
                                  {server->pruner.wanted_fd, POLLIN, 0}};
        int pruner_ms = pruner_step(server);
        poll(events, ARRAY_LEN(events),
             watch.is_asked_to_stop ? CLOSE_CHECK_INTERVAL_MS : pruner_ms);
        if (events[0].revents)
            return;
        if (events[1].revents)
            take_signal(&watch, signal_fd);
        if (events[2].revents) {
            remount_follow(server);
            reconfigure_follow_flags(server);
        }
        if (events[3].revents)
            end_collecting(&watch);
        watch.may_stop |= watch.is_asked_to_stop && watch.collector_fd < 0 &&
                          !fs_client_may_hold_writes(server->fs);
    }
}
