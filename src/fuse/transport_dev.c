/*
 * Requests from /dev/fuse. Worker 0 always listens. If all did, each request would wake them all,
 * so a worker listens only from when the one before it falls behind until it next goes to sleep.
 */
#include "base/log.h"
#include "fuse/server.h"

#include <linux/fuse.h>
#include <sys/mman.h>
#include <unistd.h>

#define BUFFER_BYTES (MAX_WRITE_BYTES + REQUEST_HEADROOM_BYTES)
/* A request starts so far into a buffer that the data of a WRITE is aligned. */
#define LEAD_BYTES                                                                                 \
    (PAYLOAD_ALIGNMENT - sizeof(struct fuse_in_header) - sizeof(struct fuse_write_in))
/* Up to here a request is copied out, so that one which waits does not pin a whole buffer. */
#define SMALL_REQUEST_BYTES (20 * KIB)
#define MAX_SPARE_BYTES (4 * MIB)

enum {
    MAX_REQUESTS = 256,
    /* Requests from different clients, found back to back, before help is called. */
    BACKLOG_FOR_HELP = 8,
    REQUESTS_PER_TURN = 16,
};

/* At the start of the memory that holds its request. */
struct message {
    struct dev_listener *listener;
    uint8_t *data;
    size_t bytes;
    size_t resident_bytes; /* of a buffer: the most that it has held. 0 for a copy. */
    size_t held_bytes;     /* as counted in the endpoint */
    SLIST_ENTRY(message) spare_link;
};

struct dev_listener {
    struct poller poller;
    struct endpoint *endpoint;
    atomic_bool is_listening;
    atomic_bool is_full; /* so the next worker must go on listening, even asleep */
    struct ring_op readable;
    bool is_armed;
    bool has_ended;
    unsigned backlog;
    pid_t last_sender;
    SLIST_HEAD(, message) spares; /* the first takes the next request */
    size_t spare_bytes;
};

static void add_spare(struct dev_listener *listener, struct message *buffer)
{
    SLIST_INSERT_HEAD(&listener->spares, buffer, spare_link);
    listener->spare_bytes += buffer->resident_bytes;
}

static struct message *take_spare(struct dev_listener *listener)
{
    struct message *buffer = SLIST_FIRST(&listener->spares);
    SLIST_REMOVE_HEAD(&listener->spares, spare_link);
    listener->spare_bytes -= buffer->resident_bytes;
    return buffer;
}

/* Not from the heap, which would keep what a burst has used. */
static struct message *map_buffer(void)
{
    struct message *buffer = must_map(LEAD_BYTES + BUFFER_BYTES);
    *buffer = (struct message){.data = (uint8_t *)buffer + LEAD_BYTES,
                               .resident_bytes = PAYLOAD_ALIGNMENT};
    return buffer;
}

static void unmap_buffer(struct message *buffer)
{
    munmap(buffer, LEAD_BYTES + BUFFER_BYTES);
}

static struct message *copy_out(const struct message *buffer)
{
    bool must_align = protocol_is_direct_write(buffer->data);
    size_t lead = must_align ? LEAD_BYTES : round_up(sizeof(*buffer), _Alignof(max_align_t));
    struct message *copy = must_align ? must_alloc_aligned(PAYLOAD_ALIGNMENT, lead + buffer->bytes)
                                      : must_alloc(lead + buffer->bytes);
    *copy = (struct message){.data = memcpy((uint8_t *)copy + lead, buffer->data, buffer->bytes),
                             .bytes = buffer->bytes};
    return copy;
}

static bool has_room(const struct dev_listener *listener)
{
    return listener->endpoint->requests < MAX_REQUESTS && endpoint_has_room(listener->endpoint);
}

static void serve(void *argument)
{
    struct message *message = argument;
    struct dev_listener *listener = message->listener;
    server_dispatch(listener->endpoint, message->data, message->bytes, NULL);
    listener->endpoint->request_bytes -= message->held_bytes;
    if (message->resident_bytes == 0)
        free(message);
    else if (listener->spare_bytes < MAX_SPARE_BYTES)
        add_spare(listener, message);
    else
        unmap_buffer(message);
    listener->endpoint->requests--;
    if (listener->is_full)
        listener->is_full = !has_room(listener);
}

static void call_for_help(struct dev_listener *listener)
{
    struct endpoint *next = listener->endpoint + 1;
    struct server *server = listener->endpoint->server;
    listener->backlog = 0;
    if (next < server->endpoints + server->options->sched.workers && !server->uses_ring &&
        !atomic_exchange(&next->listener->is_listening, true))
        worker_nudge(next->worker);
}

static void start_request(struct dev_listener *listener, size_t bytes)
{
    struct message *message = SLIST_FIRST(&listener->spares);
    message->bytes = bytes;
    if (bytes > SMALL_REQUEST_BYTES) {
        take_spare(listener);
        message->resident_bytes = max_u64(message->resident_bytes, bytes);
    } else {
        message = copy_out(message);
    }
    message->listener = listener;
    message->held_bytes =
        max_u64(message->resident_bytes, bytes) + protocol_reply_bytes(message->data);
    listener->endpoint->request_bytes += message->held_bytes;
    listener->endpoint->requests++;

    if (!has_room(listener))
        listener->is_full = true;

    pid_t sender = protocol_sender(message->data);
    if ((sender != listener->last_sender && ++listener->backlog == BACKLOG_FOR_HELP) ||
        listener->is_full)
        call_for_help(listener);
    listener->last_sender = sender;
    fiber_spawn(listener->endpoint->worker, "a request", serve, message);
}

static void became_readable(struct ring_op *op, int result UNUSED)
{
    CONTAINER_OF(op, struct dev_listener, readable)->is_armed = false;
}

static bool can_take_requests(const struct dev_listener *listener)
{
    return listener->is_listening && !listener->has_ended && has_room(listener);
}

static void arm(struct dev_listener *listener)
{
    if (listener->is_armed || !can_take_requests(listener))
        return;
    listener->is_armed = true;
    struct endpoint *endpoint = listener->endpoint;
    ring_watch(&endpoint->worker->ring, endpoint->server->requests_fd, &listener->readable);
}

static bool take_request(struct dev_listener *listener)
{
    struct server *server = listener->endpoint->server;
    /* Beside the ring, only FORGETs come this way: not worth a system call on every turn. */
    if (!can_take_requests(listener) || (server->uses_ring && listener->is_armed))
        return false;
    if (SLIST_EMPTY(&listener->spares))
        add_spare(listener, map_buffer());

    ssize_t bytes =
        read(listener->endpoint->fuse_fd, SLIST_FIRST(&listener->spares)->data, BUFFER_BYTES);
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

/* While requests are in progress, more are likely to be waiting. A lone one is served at once. */
static bool poll_device(struct poller *poller)
{
    struct dev_listener *listener = CONTAINER_OF(poller, struct dev_listener, poller);
    unsigned most = listener->endpoint->requests > 0 ? REQUESTS_PER_TURN : 1;
    unsigned taken = 0;
    while (taken < most && take_request(listener))
        taken++;
    return taken > 0;
}

static bool is_hot(struct poller *poller)
{
    struct dev_listener *listener = CONTAINER_OF(poller, struct dev_listener, poller);
    return can_take_requests(listener) && !listener->endpoint->server->uses_ring;
}

static void before_sleep(struct poller *poller)
{
    struct dev_listener *listener = CONTAINER_OF(poller, struct dev_listener, poller);
    struct endpoint *endpoint = listener->endpoint;
    if (endpoint->worker->index > 0 && listener->is_listening) {
        /* In this order, so that a call for help at this moment is not lost. */
        listener->is_listening = false;
        if (endpoint[-1].listener->is_full)
            listener->is_listening = true;
    }
    arm(listener);
}

void dev_listener_start(struct endpoint *endpoint)
{
    struct dev_listener *listener = endpoint->listener = must_alloc(sizeof(*listener));
    *listener = (struct dev_listener){
        .poller = {.poll = poll_device, .is_hot = is_hot, .before_sleep = before_sleep},
        .endpoint = endpoint,
        .is_listening = endpoint->worker->index == 0,
        .readable.done = became_readable,
    };
    worker_add_poller(&listener->poller);
}

void dev_listener_stop(struct dev_listener *listener)
{
    worker_remove_poller(&listener->poller);
}

void dev_listener_destroy(struct dev_listener *listener)
{
    while (listener && !SLIST_EMPTY(&listener->spares))
        unmap_buffer(take_spare(listener));
    free(listener);
}
