#include "fuse/pipes.h"

#include "fuse/server.h"

#include <fcntl.h>
#include <unistd.h>

static void close_pipe(const struct request_pipe *pipe)
{
    close(pipe->read_fd);
    close(pipe->write_fd);
}

static bool open_pipe(struct request_pipe *pipe, size_t max_write_bytes)
{
    int fds[2];
    if (pipe2(fds, O_CLOEXEC | O_NONBLOCK) != 0)
        return false;
    pipe->read_fd = fds[0];
    pipe->write_fd = fds[1];
    /* The kernel fails a request that does not fit. Headers take a page, and sizes double. */
    int bytes = (int)(2 * max_write_bytes);
    bool is_large_enough = fcntl(pipe->write_fd, F_SETPIPE_SZ, bytes) >= bytes;
    if (!is_large_enough)
        close_pipe(pipe);
    return is_large_enough;
}

struct request_pipe *pipes_find_empty(struct request_pipes *pipes)
{
    for (unsigned i = 0; i < pipes->open_count; i++)
        if (pipes->pipes[i].held_bytes == 0)
            return &pipes->pipes[i];
    if (pipes->open_count == PIPE_COUNT || pipes->cannot_open)
        return NULL;
    pipes->cannot_open = !open_pipe(&pipes->pipes[pipes->open_count], pipes->max_write_bytes);
    return pipes->cannot_open ? NULL : &pipes->pipes[pipes->open_count++];
}

void pipes_close(struct request_pipes *pipes)
{
    while (pipes->open_count > 0)
        close_pipe(&pipes->pipes[--pipes->open_count]);
}

static void take(struct request_pipe *pipe, uint8_t *into, size_t bytes)
{
    ASSERT(read(pipe->read_fd, into, bytes) == (ssize_t)bytes);
    pipe->held_bytes -= bytes;
}

ssize_t pipe_fetch(const struct request_pipes *pipes, struct request_pipe *pipe, uint8_t *head,
                   size_t head_bytes)
{
    /* No more, since the kernel sizes a batch of FORGETs by it. */
    size_t capacity = pipes->max_write_bytes + REQUEST_HEADROOM_BYTES;
    ssize_t bytes = splice(pipes->fuse_fd, NULL, pipe->write_fd, NULL, capacity, 0);
    if (bytes > 0) {
        pipe->held_bytes = bytes;
        take(pipe, head, min_u64(bytes, head_bytes));
    }
    return bytes;
}

void pipe_take_rest(struct request_pipe *pipe, uint8_t *rest)
{
    take(pipe, rest, pipe->held_bytes);
}
