/*
 * A worker's io_uring, shared by the device and by whatever brings requests. Only its own thread
 * may touch it.
 *
 * Linux 6.12 can read a deferred uring_cmd from its submission slot long after the submit, and so
 * send whatever the slot holds by then. Slots are therefore not used in rotation: an operation
 * owns one until its completion, and the ring's index array points the kernel to it.
 */
#pragma once

#include "base/util.h"

#include <liburing.h>

enum {
    /* Users keep their operations in flight within their shares. */
    RING_DEVICE_SLOTS = 128,
    RING_CLIENT_SLOTS = 376,
    RING_SLOTS = 512,
    RING_MAX_WATCHES = 2, /* the doorbell, and a poller's */
    RING_BUFFER_SLOTS = 1024,
};

struct ring_op {
    /* Runs in the worker's loop, outside any fiber: it must not suspend. */
    void (*done)(struct ring_op *op, int result);
};

struct ring_watch {
    int fd;
    struct ring_op *op;
};

struct ring {
    /* Where io_uring is forbidden, a plain ring can do nothing but watch descriptors. */
    bool is_plain;
    struct ring_watch watches[RING_MAX_WATCHES];
    unsigned watch_count;

    bool is_restricted; /* set it before opening: the kernel then takes only what the daemon uses */
    struct io_uring uring;
    struct ring_op *owners[RING_SLOTS];
    uint16_t free_slots[RING_SLOTS];
    unsigned free_count;
    bool has_buffer[RING_BUFFER_SLOTS]; /* registered in that slot */
    bool refuses_buffers;
};

int ring_open(struct ring *ring);
void ring_open_plain(struct ring *ring);
/* For reads and writes that raise no interrupt: ring_reap() asks the drive for them. */
int ring_open_iopoll(struct ring *ring);
/* A kernel thread submits for it: that of `sibling`, unless that is NULL. */
int ring_open_sqpoll(struct ring *ring, const struct ring *sibling);
void ring_close(struct ring *ring);

/* Queues a zeroed 128-byte entry for the caller to fill. Leave `user_data` alone; never link. */
struct io_uring_sqe *ring_prepare(struct ring *ring, struct ring_op *op);
/* The operation completes once the descriptor is readable. */
void ring_watch(struct ring *ring, int fd, struct ring_op *op);
void ring_submit(struct ring *ring);
bool ring_is_idle(const struct ring *ring);
/* Submits what is queued and runs the completions that have arrived. Returns how many. */
unsigned ring_reap(struct ring *ring);
/* Sleeps until a completion arrives or the deadline passes. */
void ring_wait(struct ring *ring, uint64_t deadline_ns);
