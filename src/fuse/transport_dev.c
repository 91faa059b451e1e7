/*
 * Requests from /dev/fuse. Worker 0 always listens. If all did, each request would wake them all,
 * so a worker listens only from when the one before it falls behind until it next goes to sleep.
 */
#include "base/counters.h"
#include "base/log.h"
#include "fuse/pipes.h"
#include "fuse/server.h"

#include <unistd.h>

#define BUFFER_BYTES (MAX_WRITE_BYTES + REQUEST_HEADROOM_BYTES)
/* Up to here a request is copied out, so that one which waits does not pin a whole buffer. */
#define SMALL_REQUEST_BYTES (20 * KIB)
/* How long after a write that was passed on the next is expected. */
#define BULK_PAUSE_NS (20 * NS_PER_MS)

enum {
    MAX_REQUESTS = 256,
    SPARE_BUFFERS = 4,
    /* Requests from different clients, found back to back, before help is called. */
    BACKLOG_FOR_HELP = 8,
    QUIET_TURNS = 64,
    TURNS_BETWEEN_QUIET_LOOKS = 16,
};

struct message {
    struct dev_listener *listener;
    size_t bytes;
    struct request_pipe *pipe; /* if not NULL, it holds all after SMALL_REQUEST_BYTES */
    _Alignas(16) uint8_t data[];
};

struct dev_listener {
    struct poller poller;
    struct station *station;
    atomic_bool is_listening;
    struct ring_op readable;
    bool is_armed;
    bool has_ended;
    unsigned backlog;
    unsigned turns_since_request;
    pid_t last_sender;
    struct message *spares[SPARE_BUFFERS];
    unsigned spare_count;
    uint64_t expects_bulk_until_ns;
    struct request_pipes pipes;
};

static int dispatch(void *argument)
{
    struct message *message = argument;
    if (message->pipe)
        pipe_take_rest(message->pipe, message->data + SMALL_REQUEST_BYTES);
    server_dispatch(message->listener->station, message->data, message->bytes, NULL);
    return 0;
}

/* If this CPU fell idle, the syncing program would be woken on it, and wait behind the writer. */
static int dispatch_and_stay_awake(void *message)
{
    worker_stay_awake();
    dispatch(message);
    worker_stay_awake();
    return 0;
}

/*
 * Worker 0 is the one that hears the next fsync. A bulk write would keep it busy, and the reply
 * would draw the writer to its CPU.
 */
static bool should_pass_on(const struct message *message)
{
    const struct station *station = message->listener->station;
    const struct server *server = station->server;
    return station->worker->index == 0 && server->options->sched.workers > 1 &&
           fs_write_would_delay_syncs(server->fs, protocol_write_bytes(message->data));
}

static void serve(void *argument)
{
    struct message *message = argument;
    struct dev_listener *listener = message->listener;
    if (should_pass_on(message)) {
        struct sched *sched = listener->station->server->sched;
        COUNT(fuse_passed_on_writes, 1);
        COUNT(fuse_piped_writes, message->pipe != NULL);
        sched_call(sched, sched_background_worker(sched)->index, dispatch_and_stay_awake, message);
        listener->expects_bulk_until_ns = monotonic_ns() + BULK_PAUSE_NS;
    } else {
        dispatch(message);
    }
    if (message->bytes > SMALL_REQUEST_BYTES && listener->spare_count < SPARE_BUFFERS)
        listener->spares[listener->spare_count++] = message;
    else
        free(message);
    listener->station->requests--;
}

static void call_for_help(struct dev_listener *listener)
{
    struct station *next = listener->station + 1;
    struct server *server = listener->station->server;
    listener->backlog = 0;
    if (next < server->stations + server->options->sched.workers && !server->uses_ring &&
        !atomic_exchange(&next->listener->is_listening, true))
        worker_nudge(next->worker);
}

static void start_request(struct dev_listener *listener, size_t bytes)
{
    struct message *message = listener->spares[listener->spare_count - 1];
    if (bytes > SMALL_REQUEST_BYTES)
        listener->spare_count--;
    else
        message = memcpy(must_alloc(sizeof(*message) + bytes), message, sizeof(*message) + bytes);
    message->listener = listener;
    message->bytes = bytes;

    pid_t sender = protocol_sender(message->data);
    if (sender != listener->last_sender && ++listener->backlog == BACKLOG_FOR_HELP)
        call_for_help(listener);
    listener->last_sender = sender;
    listener->turns_since_request = 0;
    listener->station->requests++;
    fiber_spawn(listener->station->worker, "a request", serve, message);
}

static void became_readable(struct ring_op *op, int result UNUSED)
{
    CONTAINER_OF(op, struct dev_listener, readable)->is_armed = false;
}

static bool can_take_requests(const struct dev_listener *listener)
{
    return listener->is_listening && !listener->has_ended &&
           listener->station->requests < MAX_REQUESTS;
}

static void arm(struct dev_listener *listener)
{
    if (listener->is_armed || !can_take_requests(listener))
        return;
    listener->is_armed = true;
    struct station *station = listener->station;
    ring_watch(&station->worker->ring, station->server->fuse_fd, &listener->readable);
}

/* While all the work comes by lane, each look here only delays it. */
static bool gives_way_to_lanes(struct dev_listener *listener)
{
    struct poller *lanes = listener->station->worker->pollers[POLLER_LANES];
    unsigned turns = ++listener->turns_since_request;
    return turns > QUIET_TURNS && turns % TURNS_BETWEEN_QUIET_LOOKS != 0 && lanes &&
           lanes->is_hot(lanes);
}

/* Like read(). While writes are being passed on, it spares the listener their copying. */
static ssize_t fetch(struct dev_listener *listener, struct message *message)
{
    bool expects_bulk = monotonic_ns() < listener->expects_bulk_until_ns;
    struct request_pipe *pipe = expects_bulk ? pipes_find_empty(&listener->pipes) : NULL;
    message->pipe = NULL;
    if (pipe) {
        ssize_t bytes = pipe_fetch(&listener->pipes, pipe, message->data, SMALL_REQUEST_BYTES);
        if (bytes > (ssize_t)SMALL_REQUEST_BYTES)
            message->pipe = pipe;
        /* After any other error read() has the last word, since a sandbox may forbid splice(). */
        if (bytes > 0 || errno == EAGAIN)
            return bytes;
    }
    return read(listener->station->server->fuse_fd, message->data, BUFFER_BYTES);
}

static bool poll_device(struct poller *poller)
{
    struct dev_listener *listener = CONTAINER_OF(poller, struct dev_listener, poller);
    struct server *server = listener->station->server;
    /* Beside the ring, only FORGETs come this way: not worth a system call on every turn. */
    if (!can_take_requests(listener) || (server->uses_ring && listener->is_armed) ||
        gives_way_to_lanes(listener))
        return false;
    if (listener->spare_count == 0)
        listener->spares[listener->spare_count++] =
            must_alloc(sizeof(struct message) + BUFFER_BYTES);

    ssize_t bytes = fetch(listener, listener->spares[listener->spare_count - 1]);
    if (bytes > 0) {
        start_request(listener, bytes);
        return true;
    }
    if (errno != EAGAIN && errno != EINTR && errno != ENOENT) {
        if (errno != ENODEV && errno != ECONNABORTED)
            log_line("cannot read /dev/fuse: %s", strerror(errno));
        listener->has_ended = true;
        server_kernel_left(server);
    }
    listener->backlog = 0;
    if (server->uses_ring)
        arm(listener);
    return false;
}

static bool is_hot(struct poller *poller)
{
    struct dev_listener *listener = CONTAINER_OF(poller, struct dev_listener, poller);
    return can_take_requests(listener) && !listener->station->server->uses_ring;
}

static void before_sleep(struct poller *poller)
{
    struct dev_listener *listener = CONTAINER_OF(poller, struct dev_listener, poller);
    if (listener->station->worker->index == 0)
        arm(listener);
    else
        listener->is_listening = false;
}

void dev_listener_start(struct station *station)
{
    struct dev_listener *listener = station->listener = must_alloc(sizeof(*listener));
    *listener = (struct dev_listener){
        .poller = {poll_device, is_hot, before_sleep},
        .station = station,
        .is_listening = station->worker->index == 0,
        .readable.done = became_readable,
        .pipes = {.fuse_fd = station->server->fuse_fd,
                  .max_write_bytes = station->server->max_write_bytes},
    };
    station->worker->pollers[POLLER_FUSE] = &listener->poller;
}

void dev_listener_destroy(struct dev_listener *listener)
{
    if (!listener)
        return;
    for (unsigned i = 0; i < listener->spare_count; i++)
        free(listener->spares[i]);
    pipes_close(&listener->pipes);
    free(listener);
}
