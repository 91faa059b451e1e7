#include "fuse/server.h"

#include <unistd.h>

/* The kernel refuses ro while a change is on its way, even one that we are about to turn down. */
#define UNDO_PATIENCE_NS (5 * NS_PER_S)
#define UNDO_PAUSE_US 10000

void remount_init(struct remount *remount, bool is_read_only)
{
    remount->has_been_writable = !is_read_only;
    remount->was_shown_read_only = is_read_only;
}

static enum shown_access shown_access(const struct server *server)
{
    enum shown_access access = mount_shown_access(server->mount.volume);
    /* After an unmount, another volume may have our number. */
    return server_is_connected(server) ? access : NOT_SHOWN;
}

static bool is_connected(void *server)
{
    return server_is_connected(server);
}

/* With the mutex held, which it lets go of meanwhile. */
static void attempt(struct server *server)
{
    struct remount *remount = &server->remount;
    struct reason refusal = {0};
    remount->is_attempting = true;
    pthread_mutex_unlock(&remount->mutex);
    bool is_asked = shown_access(server) == SHOWN_WRITABLE;
    if (is_asked)
        broker_allow_writing(server->fuse_fd);
    if (is_asked && fs_make_writable(server->fs, is_connected, server, &refusal) == 0)
        remount->has_been_writable = true;
    pthread_mutex_lock(&remount->mutex);
    if (*refusal.text && strcmp(refusal.text, remount->refusal.text) != 0)
        log_line("%s stays read-only despite the remount: %s", server->options->source,
                 refusal.text);
    if (is_asked)
        remount->refusal = refusal;
    remount->is_attempting = false;
    waitq_wake_all(&remount->attempt_ended);
}

/* If the mount table says rw. Returns the last refusal. */
static struct reason make_writable(struct server *server)
{
    struct remount *remount = &server->remount;
    pthread_mutex_lock(&remount->mutex);
    bool has_waited = remount->is_attempting;
    while (remount->is_attempting)
        waitq_wait(&remount->attempt_ended, &remount->mutex, "the volume to become writable");
    /* An attempt that came to nothing may have read the table before the remount. */
    if (!has_waited || !*remount->refusal.text)
        attempt(server);
    struct reason refusal = remount->refusal;
    pthread_mutex_unlock(&remount->mutex);
    return refusal;
}

void remount_before_change(struct server *server)
{
    if (!server->remount.has_been_writable)
        make_writable(server);
}

struct reason remount_outcome(struct server *server)
{
    /* Otherwise the caller's next step could come while the main thread is undoing the remount. */
    while (server->remount.is_being_followed)
        fiber_sleep(NS_PER_MS);
    struct reason refusal = make_writable(server);
    if (!*refusal.text && (fs_is_read_only(server->fs) || shown_access(server) == SHOWN_READ_ONLY))
        give_reason(&refusal, -EROFS, "it is mounted read-only");
    return refusal;
}

static int set_read_only(struct server *server)
{
    return broker_await_job(broker_start_job(JOB_SET_READ_ONLY, server->fuse_fd));
}

/* So that the mount table tells the truth. False if we have no right to. */
static bool undo_remount(struct server *server)
{
    uint64_t deadline_ns = monotonic_ns() + UNDO_PATIENCE_NS;
    int err;
    while ((err = set_read_only(server)) == -EBUSY && monotonic_ns() < deadline_ns &&
           fs_is_read_only(server->fs))
        usleep(UNDO_PAUSE_US);
    return err == 0;
}

static int try_on_worker(void *server)
{
    return *make_writable(server).text ? -EROFS : 0;
}

static void follow(struct server *server, bool is_read_only)
{
    struct remount *remount = &server->remount;
    if (remount->was_shown_read_only && !is_read_only &&
        sched_call(server->sched, 0, try_on_worker, server) != 0)
        is_read_only = undo_remount(server);
    remount->was_shown_read_only = is_read_only;

    /* Not by a change in the table: a request may have made the volume writable unseen by us. */
    bool must_pause = is_read_only && remount->has_been_writable;
    if (must_pause == remount->are_access_times_paused)
        return;
    remount->are_access_times_paused = must_pause;
    fs_pause_access_times(server->fs, must_pause);
    if (must_pause)
        server_rest_from_main(server);
}

void remount_follow(struct server *server)
{
    server->remount.is_being_followed = true;
    enum shown_access access = shown_access(server);
    if (access != NOT_SHOWN)
        follow(server, access == SHOWN_READ_ONLY);
    server->remount.is_being_followed = false;
}
