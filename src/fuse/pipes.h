/*
 * Fetches requests from /dev/fuse through a pipe. Unless a write is O_DIRECT, the kernel hands over
 * its pages by reference, so the listener can leave the copying of a large one to another worker. A
 * small request costs a system call more than by read().
 */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <sys/types.h>

enum {
    PIPE_COUNT = 4
};

struct request_pipe {
    int read_fd;
    int write_fd;
    _Atomic size_t held_bytes;
};

/* One listener's. Set the first two fields, and zero the rest. */
struct request_pipes {
    int fuse_fd;
    size_t max_write_bytes;
    struct request_pipe pipes[PIPE_COUNT];
    unsigned open_count;
    bool cannot_open;
};

/*
 * NULL if all hold a request, or none is to be had. A pipe for writes of more than 512 KiB takes
 * CAP_SYS_RESOURCE, or a raised fs.pipe-max-size.
 */
struct request_pipe *pipes_find_empty(struct request_pipes *pipes);
void pipes_close(struct request_pipes *pipes);

/* Like read(), but what follows the first `head_bytes` of the request stays in the pipe. */
ssize_t pipe_fetch(const struct request_pipes *pipes, struct request_pipe *pipe, uint8_t *head,
                   size_t head_bytes);
/* Empties the pipe. Any thread may call it. */
void pipe_take_rest(struct request_pipe *pipe, uint8_t *rest);
