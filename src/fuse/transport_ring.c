/*
 * FUSE over io_uring, from Linux 6.14. The kernel has a queue for each possible CPU, and hands a
 * request to an entry of its caller's queue. A worker serves the queues of the CPUs that it is
 * pinned to. An entry is held until its reply, so a queue gets more as its last one is taken.
 */
#include "base/counters.h"
#include "base/log.h"
#include "fuse/server.h"

#include <linux/fuse.h>
#include <sched.h>
#include <stdio.h>

enum {
    COMMAND_REGISTER = 1,
    COMMAND_COMMIT_AND_FETCH = 2,
    /* Half of a worker's slots, so that every queue has some to grow by. */
    MAX_QUEUES_PER_WORKER = RING_FUSE_SLOTS / 2,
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
    uint8_t *memory; /* headroom, then the payload */
    SLIST_ENTRY(ring_entry) link;
};

struct ring_transport {
    struct station *station;
    SLIST_HEAD(, ring_entry) entries;
    unsigned entry_count;
    struct ring_queue queues[MAX_QUEUES_PER_WORKER];
};

/* 0 if it cannot be known: with a queue missing, the kernel would hold every request for ever. */
static unsigned possible_cpus(void)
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

bool ring_transport_is_possible(unsigned workers)
{
    unsigned cpus = possible_cpus();
    return cpus > 0 && cpus <= CPU_SETSIZE && div_round_up(cpus, workers) <= MAX_QUEUES_PER_WORKER;
}

static uint8_t *payload_of(const struct ring_entry *entry)
{
    return entry->memory + REQUEST_HEADROOM_BYTES;
}

static void hand_to_kernel(struct ring_entry *entry, uint32_t command)
{
    struct station *station = entry->queue->transport->station;
    struct io_uring_sqe *sqe = ring_prepare(&station->worker->ring, &entry->op);
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = station->server->fuse_fd;
    sqe->cmd_op = command;
    sqe->addr = (uintptr_t)entry->buffers;
    sqe->len = ARRAY_LEN(entry->buffers);
    *(struct entry_command *)sqe->cmd =
        (struct entry_command){.commit_id = entry->header.commit_id, .queue_id = entry->queue->id};
    entry->queue->idle++;
}

/* Puts the headers in front of the payload, which makes the message that /dev/fuse would give. */
static void serve(void *argument)
{
    struct ring_entry *entry = argument;
    struct station *station = entry->queue->transport->station;
    const struct entry_header *header = &entry->header;
    size_t operation_bytes = header->in.len - sizeof(header->in) - header->payload_bytes;
    operation_bytes = min_u64(operation_bytes, sizeof(header->operation));
    uint8_t *message = payload_of(entry) - operation_bytes - sizeof(header->in);
    memcpy(mempcpy(message, &header->in, sizeof(header->in)), header->operation, operation_bytes);
    COUNT(fuse_ring_requests, 1);
    server_dispatch(station, message, header->in.len, entry);
    station->requests--;
}

static void add_entry(struct ring_queue *queue);

static void entry_returned(struct ring_op *op, int result)
{
    struct ring_entry *entry = CONTAINER_OF(op, struct ring_entry, op);
    struct ring_queue *queue = entry->queue;
    struct station *station = queue->transport->station;
    queue->idle--;
    if (station->is_closing || result == -ENOTCONN || result == -ECONNABORTED)
        return;
    if (result < 0) {
        /* When it refuses an entry, the kernel goes back to /dev/fuse. */
        bool never_served = entry->header.commit_id == 0;
        if (never_served && queue->entries == 1)
            station->server->uses_ring = false;
        if (log_allowed())
            log_line("FUSE over io_uring: the kernel returned an entry: %s", strerror(-result));
        if (!never_served)
            add_entry(queue);
        return;
    }
    station->requests++;
    fiber_spawn(station->worker, "a request", serve, entry);
    if (queue->idle == 0)
        add_entry(queue);
}

static void add_entry(struct ring_queue *queue)
{
    struct ring_transport *transport = queue->transport;
    if (transport->entry_count == RING_FUSE_SLOTS || queue->entries == MAX_ENTRIES_PER_QUEUE)
        return;
    struct ring_entry *entry = must_zalloc(sizeof(*entry));
    entry->op.done = entry_returned;
    entry->queue = queue;
    entry->memory =
        must_alloc_aligned(REQUEST_HEADROOM_BYTES, REQUEST_HEADROOM_BYTES + MAX_WRITE_BYTES);
    entry->buffers[0] = (struct iovec){&entry->header, sizeof(entry->header)};
    entry->buffers[1] = (struct iovec){payload_of(entry), MAX_WRITE_BYTES};
    SLIST_INSERT_HEAD(&transport->entries, entry, link);
    transport->entry_count++;
    queue->entries++;
    hand_to_kernel(entry, COMMAND_REGISTER);
}

void ring_transport_reply(struct ring_entry *entry, const struct iovec *pieces, int count)
{
    struct entry_header *header = &entry->header;
    memcpy(&header->out, pieces[0].iov_base, sizeof(header->out));
    header->payload_bytes = header->out.len - sizeof(header->out);
    ASSERT(header->payload_bytes <= MAX_WRITE_BYTES);
    uint8_t *at = payload_of(entry);
    for (int i = 1; i < count; i++)
        if (pieces[i].iov_len > 0)
            at = mempcpy(at, pieces[i].iov_base, pieces[i].iov_len);
    hand_to_kernel(entry, COMMAND_COMMIT_AND_FETCH);
    ring_submit(&worker_self()->ring);
}

void ring_transport_start(struct station *station)
{
    struct ring_transport *transport = station->ring = must_zalloc(sizeof(*transport));
    transport->station = station;
    cpu_set_t allowed;
    cpu_set_t ours;
    CPU_ZERO(&ours);
    struct ring_queue *queue = transport->queues;
    unsigned cpus = possible_cpus();
    for (unsigned cpu = station->worker->index; cpu < cpus;
         cpu += station->server->options->sched.workers) {
        *queue = (struct ring_queue){.transport = transport, .id = cpu};
        add_entry(queue++);
        CPU_SET(cpu, &ours);
    }
    /* If none of them is allowed, this fails, and the worker runs where it may. */
    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
        CPU_AND(&ours, &ours, &allowed);
        sched_setaffinity(0, sizeof(ours), &ours);
    }
    ring_submit(&station->worker->ring);
}

void ring_transport_destroy(struct ring_transport *transport)
{
    while (transport && !SLIST_EMPTY(&transport->entries)) {
        struct ring_entry *entry = SLIST_FIRST(&transport->entries);
        SLIST_REMOVE_HEAD(&transport->entries, link);
        free(entry->memory);
        free(entry);
    }
    free(transport);
}
