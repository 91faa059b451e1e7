/*
 * FUSE over io_uring, from Linux 6.14. The kernel has a queue for each possible CPU, and hands a
 * request to an entry of its caller's queue. A worker serves the queues of the CPUs that it is
 * pinned to. An entry is held until its reply, so a queue gets more as its last one is taken,
 * while the worker's requests hold no more memory than they may.
 */
#include "base/counters.h"
#include "base/log.h"
#include "fuse/server.h"

#include <linux/fuse.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>

#define ENTRY_BYTES (REQUEST_HEADROOM_BYTES + MAX_WRITE_BYTES)
/*
 * Each entry keeps KEPT_BYTES of its payload in memory. Together they keep MAX_EXCESS_BYTES more.
 */
#define KEPT_BYTES (128 * KIB)
#define MAX_EXCESS_BYTES (8 * MIB)

enum {
    COMMAND_REGISTER = 1,
    COMMAND_COMMIT_AND_FETCH = 2,
    /* Half of a worker's slots, so that every queue has some to grow by. */
    MAX_QUEUES_PER_WORKER = RING_CLIENT_SLOTS / 2,
    MAX_ENTRIES_PER_QUEUE = 64,
};

/* The kernel's structures, which Debian 12's headers lack. */
struct entry_header {
    union {
        struct fuse_in_header in;
        struct fuse_out_header out;
        uint8_t room[128];
    };
    uint8_t operation[128];
    uint64_t flags;
    uint64_t commit_id;
    uint32_t payload_bytes;
    uint32_t padding;
    uint64_t reserved;
};

struct entry_command {
    uint64_t flags;
    uint64_t commit_id;
    uint16_t queue_id;
    uint8_t padding[6];
};

struct ring_queue {
    struct ring_transport *transport;
    uint16_t id;
    unsigned entries;
    unsigned idle; /* with the kernel */
};

struct ring_entry {
    struct ring_op op;
    struct ring_queue *queue;
    struct entry_header header;
    struct iovec buffers[2];
    uint8_t *memory;     /* headroom, then the payload */
    size_t excess_bytes; /* resident, beyond KEPT_BYTES */
    LIST_ENTRY(ring_entry) link;
};

struct ring_transport {
    struct endpoint *endpoint;
    LIST_HEAD(, ring_entry) entries;
    size_t excess_bytes;
    unsigned entry_count;
    unsigned queue_count;
    struct ring_queue queues[MAX_QUEUES_PER_WORKER];
};

unsigned ring_transport_count_queues(void)
{
    FILE *file = fopen("/sys/devices/system/cpu/possible", "re");
    if (!file)
        return 0;
    char line[64] = "";
    bool is_one_range = fgets(line, sizeof(line), file) && line[0] == '0' && !strchr(line, ',');
    fclose(file);
    const char *dash = strchr(line, '-');
    return is_one_range ? (dash ? strtoul(dash + 1, NULL, 10) : 0) + 1 : 0;
}

bool ring_transport_is_possible(const struct server *server)
{
    unsigned cpus = server->ring_queues;
    unsigned workers = server->options->sched.workers;
    return cpus > 0 && cpus <= CPU_SETSIZE && div_round_up(cpus, workers) <= MAX_QUEUES_PER_WORKER;
}

uint8_t *ring_transport_payload(const struct ring_entry *entry)
{
    return entry->memory + REQUEST_HEADROOM_BYTES;
}

static void hand_to_kernel(struct ring_entry *entry, uint32_t command)
{
    struct endpoint *endpoint = entry->queue->transport->endpoint;
    struct io_uring_sqe *sqe = ring_prepare(&endpoint->worker->ring, &entry->op);
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = endpoint->server->fuse_fd;
    sqe->cmd_op = command;
    sqe->addr = (uintptr_t)entry->buffers;
    sqe->len = ARRAY_LEN(entry->buffers);
    *(struct entry_command *)sqe->cmd =
        (struct entry_command){.commit_id = entry->header.commit_id, .queue_id = entry->queue->id};
    entry->queue->idle++;
}

static void add_entry(struct ring_queue *queue);

static void keep_an_entry_idle(struct ring_queue *queue)
{
    if (queue->idle == 0 && endpoint_has_room(queue->transport->endpoint))
        add_entry(queue);
}

/* Puts the headers in front of the payload, which makes the message that /dev/fuse would give. */
static void serve(void *argument)
{
    struct ring_entry *entry = argument;
    struct endpoint *endpoint = entry->queue->transport->endpoint;
    const struct entry_header *header = &entry->header;
    size_t operation_bytes = header->in.len - sizeof(header->in) - header->payload_bytes;
    operation_bytes = min_u64(operation_bytes, sizeof(header->operation));
    uint8_t *message = ring_transport_payload(entry) - operation_bytes - sizeof(header->in);
    memcpy(mempcpy(message, &header->in, sizeof(header->in)), header->operation, operation_bytes);
    COUNT(fuse_ring_requests, 1);
    size_t held_bytes = header->in.len + protocol_reply_bytes(message);
    endpoint->request_bytes += held_bytes;
    keep_an_entry_idle(entry->queue);
    server_dispatch(endpoint, message, header->in.len, entry);
    bool was_full = !endpoint_has_room(endpoint);
    endpoint->request_bytes -= held_bytes;
    for (unsigned i = 0; was_full && i < endpoint->ring->queue_count; i++)
        keep_an_entry_idle(&endpoint->ring->queues[i]);
    endpoint->requests--;
}

static void remove_entry(struct ring_entry *entry)
{
    struct ring_transport *transport = entry->queue->transport;
    entry->queue->entries--;
    transport->entry_count--;
    transport->excess_bytes -= entry->excess_bytes;
    LIST_REMOVE(entry, link);
    munmap(entry->memory, ENTRY_BYTES);
    free(entry);
}

/* An entry that has served is registered again, so that its queue cannot run dry. */
static void replace_failed_entry(struct ring_entry *entry, int error)
{
    struct ring_queue *queue = entry->queue;
    bool has_served = entry->header.commit_id != 0;
    if (log_allowed())
        log_line("FUSE over io_uring: the kernel returned an entry: %s", strerror(-error));
    /* When it refuses a queue's first entry, the kernel goes back to /dev/fuse. */
    if (!has_served && queue->entries == 1)
        queue->transport->endpoint->server->uses_ring = false;
    if (!has_served) {
        remove_entry(entry);
        return;
    }
    entry->header.commit_id = 0;
    hand_to_kernel(entry, COMMAND_REGISTER);
}

static void entry_returned(struct ring_op *op, int result)
{
    struct ring_entry *entry = CONTAINER_OF(op, struct ring_entry, op);
    struct endpoint *endpoint = entry->queue->transport->endpoint;
    entry->queue->idle--;
    if (endpoint->is_closing || result == -ENOTCONN || result == -ECONNABORTED)
        return;
    if (result < 0) {
        replace_failed_entry(entry, result);
        return;
    }
    endpoint->requests++;
    fiber_spawn(endpoint->worker, "a request", serve, entry);
}

static void add_entry(struct ring_queue *queue)
{
    struct ring_transport *transport = queue->transport;
    if (transport->entry_count == RING_CLIENT_SLOTS || queue->entries == MAX_ENTRIES_PER_QUEUE)
        return;
    struct ring_entry *entry = must_zalloc(sizeof(*entry));
    entry->op.done = entry_returned;
    entry->queue = queue;
    entry->memory = must_map(ENTRY_BYTES);
    entry->buffers[0] = (struct iovec){&entry->header, sizeof(entry->header)};
    entry->buffers[1] = (struct iovec){ring_transport_payload(entry), MAX_WRITE_BYTES};
    LIST_INSERT_HEAD(&transport->entries, entry, link);
    transport->entry_count++;
    queue->entries++;
    hand_to_kernel(entry, COMMAND_REGISTER);
}

/* Any entry may get a large request, so a deep queue would in time have all of them resident. */
static void trim_payload(struct ring_entry *entry, size_t request_bytes, size_t reply_bytes)
{
    struct ring_transport *transport = entry->queue->transport;
    size_t needed = round_up(max_u64(reply_bytes, KEPT_BYTES), KEPT_BYTES);
    size_t resident = max_u64(KEPT_BYTES + entry->excess_bytes, max_u64(request_bytes, needed));
    if (transport->excess_bytes > MAX_EXCESS_BYTES && resident > needed) {
        madvise(ring_transport_payload(entry) + needed, MAX_WRITE_BYTES - needed, MADV_DONTNEED);
        resident = needed;
    }
    transport->excess_bytes += resident - KEPT_BYTES - entry->excess_bytes;
    entry->excess_bytes = resident - KEPT_BYTES;
}

void ring_transport_reply(struct ring_entry *entry, const struct iovec *pieces, int count)
{
    struct entry_header *header = &entry->header;
    size_t request_bytes = header->payload_bytes;
    memcpy(&header->out, pieces[0].iov_base, sizeof(header->out));
    header->payload_bytes = header->out.len - sizeof(header->out);
    ASSERT(header->payload_bytes <= MAX_WRITE_BYTES);
    uint8_t *at = ring_transport_payload(entry);
    for (int i = 1; i < count; at += pieces[i++].iov_len)
        if (pieces[i].iov_len > 0 && pieces[i].iov_base != at)
            memcpy(at, pieces[i].iov_base, pieces[i].iov_len);
    trim_payload(entry, request_bytes, header->payload_bytes);
    hand_to_kernel(entry, COMMAND_COMMIT_AND_FETCH);
    ring_submit(&worker_self()->ring);
}

void ring_transport_start(struct endpoint *endpoint)
{
    struct ring_transport *transport = endpoint->ring = must_zalloc(sizeof(*transport));
    transport->endpoint = endpoint;
    cpu_set_t allowed;
    cpu_set_t ours;
    CPU_ZERO(&ours);
    unsigned cpus = endpoint->server->ring_queues;
    for (unsigned cpu = endpoint->worker->index; cpu < cpus;
         cpu += endpoint->server->options->sched.workers) {
        struct ring_queue *queue = &transport->queues[transport->queue_count++];
        *queue = (struct ring_queue){.transport = transport, .id = cpu};
        add_entry(queue);
        CPU_SET(cpu, &ours);
    }
    /* If none of our CPUs is allowed, this fails, and the worker runs where it may. */
    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
        CPU_AND(&ours, &ours, &allowed);
        sched_setaffinity(0, sizeof(ours), &ours);
    }
    ring_submit(&endpoint->worker->ring);
}

void ring_transport_destroy(struct ring_transport *transport)
{
    struct ring_entry *next = transport ? LIST_FIRST(&transport->entries) : NULL;
    for (struct ring_entry *entry; (entry = next);) {
        next = LIST_NEXT(entry, link);
        remove_entry(entry);
    }
    free(transport);
}
