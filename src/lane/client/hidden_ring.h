/*
 * An io_uring that the program cannot see: the kernel knows it by a number that this thread has
 * registered. Debian 12's liburing cannot make one without a descriptor. Call all of this under a
 * shield.
 */
#pragma once

#include "client.h"

/* IORING_OP_FUTEX_WAIT, of Linux 6.7. */
#define OP_FUTEX_WAIT 51

enum {
    /* A page of them: before Linux 6.10, a ring in our memory may not span two. */
    RING_ENTRIES = 32
};

struct hidden_ring {
    unsigned number;
    uint8_t *indexes; /* and the completions; `layout` says where */
    uint8_t *entries;
    struct io_uring_params layout;
    unsigned prepared_tail;
    bool has_fixed_buffer;
    bool is_linux_6_7; /* or later */
};

/* With room for so many registered files. `fixed_buffer` may be empty. */
bool hidden_ring_open(struct hidden_ring *ring, unsigned files, struct iovec fixed_buffer);
/* As the thread ends. The kernel ends the ring with it. */
void hidden_ring_unmap(struct hidden_ring *ring);
/* A zeroed entry, of which RING_ENTRIES can wait to be submitted. */
struct io_uring_sqe *hidden_ring_prepare(struct hidden_ring *ring);
bool hidden_ring_is_submitted(const struct hidden_ring *ring);
void hidden_ring_enter(struct hidden_ring *ring, unsigned waits_for);
/* Withdraws an entry that the kernel has not taken, or returns NULL. */
const struct io_uring_sqe *hidden_ring_take_back(struct hidden_ring *ring);
/* False if there is no completion. */
bool hidden_ring_reap(struct hidden_ring *ring, uint64_t *tag, int *result);
