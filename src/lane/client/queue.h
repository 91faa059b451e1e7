/*
 * A thread's own block layer: a ring, its tags and a pool of pages. The kernel knows the ring by
 * its registered number, so it has no descriptor. Call all of this under a shield.
 */
#pragma once

#include "client.h"
#include "sched/spin.h"
#include "waiting.h"

#define POOL_BYTES (MIB + 4 * KIB)

enum {
    QUEUE_TAGS = 32,
    /* Plus the mount's number, which is also that of its registered file. */
    TAG_OF_RECALL = QUEUE_TAGS,
    TAG_OF_RELEASE = TAG_OF_RECALL + MAX_MOUNTS,
    TAG_OF_USER_WATCH = TAG_OF_RELEASE + MAX_MOUNTS,
    TAG_OF_USER_CHANGE,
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
    struct io_uring ring;
    bool has_ring;
    bool lacks_ring; /* since the kernel refused one */
    bool has_fixed_buffer;
    bool watches_user;
    bool cannot_watch_user; /* before Linux 6.7 */
    struct hold holds[MAX_MOUNTS];
    struct command commands[QUEUE_TAGS];
    unsigned tags_used; /* none is reused before all are done; see sched/ring.h */
    unsigned pending;
    int failure; /* since queue_wait(): a negative errno, or else an NVMe status or a short count */
    uint64_t submitted_ns;
    struct waiting waiting;
    struct spin_governor governor;
};

/* queue.c */

/* This thread's, if it has one or `makes_one`. A child process starts with an empty one. */
struct queue *queue_of_thread(bool makes_one);
/* With forks held off. */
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

/* source.c: reading a volume, by the ring or else by a descriptor that lasts for one read. */

struct source {
    const struct mount *mount;
    /* Copies, since the maps may turn to zeros or to another mount's at any time. */
    uint64_t mount_serial;
    struct lane_source layout;
    struct transfer_limits limits;
    struct lane_switches switches;
    struct queue *queue;
    struct hold *hold; /* NULL with a descriptor */
    int fd;            /* the registered file's number, with a hold */
    bool has_failed;
    bool has_sent_fixed;
};

/* -EAGAIN if it may work next time. */
int source_begin(struct source *source, const struct ticket *ticket);
/* The offset is in the volume. It, the memory and the length are aligned to `lba_bytes`. */
void source_add(struct source *source, uint64_t offset, uint8_t *memory, size_t bytes);
void source_submit(struct source *source);
/* True if all that was added has been read. */
bool source_wait(struct source *source);
void source_end(struct source *source);
/* Makes every thread let go of its devices; before Linux 6.7, only this one. */
void source_release_all(void);
