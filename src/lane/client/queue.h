/*
 * A thread's own block layer: a ring, its tags and a pool of pages. Call all of this under a
 * shield.
 */
#pragma once

#include "hidden_ring.h"
#include "image_mark.h"
#include "sched/spin.h"

#define POOL_BYTES (MIB + 4 * KIB)

enum {
    QUEUE_TAGS = RING_ENTRIES,
    /* Plus the mount's number, which is also that of its registered file. */
    TAG_OF_RECALL = QUEUE_TAGS,
    TAG_OF_SIGN = TAG_OF_RECALL + MAX_MOUNTS,
    TAG_OF_RELEASE = TAG_OF_SIGN + MAX_MOUNTS,
    TAG_OF_USER_WATCH = TAG_OF_RELEASE + MAX_MOUNTS,
    TAG_OF_USER_CHANGE,
    TAG_OF_CLOSE,
    /* The registered file of a brief open. */
    BRIEF_FILE = MAX_MOUNTS,
};

/* A device that is registered with the ring. */
struct hold {
    uint64_t mount_serial; /* that all of this is about */
    bool is_held;
    bool is_passthrough;
    bool avoids_passthrough;
    bool avoids_fixed_buffer;
    bool takes_fixed_buffer;
};

struct command {
    struct iovec memory;
    int expected; /* its result if all goes well */
};

struct queue {
    _Alignas(4096) uint8_t pool[POOL_BYTES];
    struct hidden_ring ring;
    bool has_ring;
    bool lacks_ring; /* since the kernel refused one */
    bool watches_user;
    struct image_mark image_mark;
    struct hold holds[MAX_MOUNTS];
    struct command commands[QUEUE_TAGS];
    unsigned tags_used; /* none is reused before all are done; see sched/ring.h */
    unsigned pending;
    int failure; /* since queue_wait(): a negative errno, or else an NVMe status or a short count */
    uint64_t submitted_ns;
    uint64_t measured_until_ns;
    struct spin_governor governor;
};

/* This thread's, if it has one or `makes_one`. A child process starts with an empty one. */
struct queue *queue_of_thread(bool makes_one);
bool queue_open_ring(struct queue *queue, bool registers_pool);
/* The registered buffer that holds all of that memory, or -1. */
int queue_fixed_buffer(const struct queue *queue, struct iovec memory);
/* A zeroed entry. Only those with a tag below QUEUE_TAGS are waited for. */
struct io_uring_sqe *queue_prepare(struct queue *queue, unsigned tag);
/* The same under the next tag, of which one must be free. */
struct io_uring_sqe *queue_prepare_command(struct queue *queue, struct command command);
void queue_submit(struct queue *queue);
/* Submits what is left, frees every tag, and returns 0 or a failure. */
int queue_wait(struct queue *queue, enum lane_waiting how);
