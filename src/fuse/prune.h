/*
 * Keeps the inodes in memory within their limit. Each stays for as long as the kernel caches it,
 * and the kernel feels no pressure from our memory, so we ask it to forget some.
 *
 * The asking is the main thread's: the kernel may have to wait for a worker meanwhile.
 */
#pragma once

#include "base/util.h"

struct server;

struct pruner {
    atomic_bool is_wanted;
    int wanted_fd; /* an eventfd, signalled when `is_wanted` is set */
    unsigned next_part;
    unsigned parts_tried; /* since the inodes were last within their limit */
    uint64_t next_step_ns;
    bool kernel_lacks_prune;
    int job_fd; /* of the broker's job that is at work; else negative */
    bool has_given_up;
};

/* From a worker, as the kernel is given an inode. */
void pruner_note_lookup(struct server *server);
/* Returns the milliseconds until it should be called again, or -1 to wait for `wanted_fd`. */
int pruner_step(struct server *server);
