#include "fuse/server.h"

#include <linux/fuse.h>

/* The answer comes as a request, for which all workers might be too busy. */
#define PATIENCE_NS (5 * NS_PER_S)
/* The ring transport looks these up among the kernel's own, which are even and count from 2. */
#define FIRST_UNIQUE (UINT64_C(1) << 62)

struct peek {
    uint64_t node;
    uint64_t offset;
    void *buffer;
    size_t room;
    ssize_t result;
    LIST_ENTRY(peek) link;
};

static int ask(const struct server *server, const struct peek *peek, uint64_t unique)
{
    struct fuse_notify_retrieve_out body = {
        .notify_unique = unique, .nodeid = peek->node, .offset = peek->offset, .size = peek->room};
    struct fuse_out_header header = {.len = sizeof(header) + sizeof(body),
                                     .error = FUSE_NOTIFY_RETRIEVE};
    struct iovec pieces[] = {{&header, sizeof(header)}, {&body, sizeof(body)}};
    return writev(server->fuse_fd, pieces, ARRAY_LEN(pieces)) < 0 ? -errno : 0;
}

ssize_t peek_pages(struct server *server, struct inode *inode, uint64_t offset, void *buffer,
                   size_t bytes)
{
    struct peeks *peeks = &server->peeks;
    /* A ring's entry must also hold the answer's header. */
    size_t most =
        min_u64(server->max_write_bytes, MAX_WRITE_BYTES - 1) / getpagesize() * getpagesize();
    struct peek peek = {
        .node = node_id_of(inode),
        .offset = offset,
        .buffer = buffer,
        .room = min_u64(bytes, most),
        .result = -ETIMEDOUT,
    };
    pthread_mutex_lock(&peeks->mutex);
    LIST_INSERT_HEAD(&peeks->waiting, &peek, link);
    uint64_t unique = FIRST_UNIQUE + 2 * peeks->count++;
    pthread_mutex_unlock(&peeks->mutex);

    int err = most > 0 ? ask(server, &peek, unique) : -EINVAL;
    uint64_t deadline_ns = monotonic_ns() + PATIENCE_NS;
    pthread_mutex_lock(&peeks->mutex);
    while (!err && peek.result < 0 && monotonic_ns() < deadline_ns)
        waitq_wait_until(&peeks->answered, &peeks->mutex, "the kernel's pages", deadline_ns);
    LIST_REMOVE(&peek, link);
    pthread_mutex_unlock(&peeks->mutex);
    return err ? err : peek.result;
}

/*
 * Matches by node and offset, not by the request's number, which the first kernels with the ring
 * transport replace.
 */
void peek_take_answer(struct server *server, const uint8_t *message)
{
    const struct fuse_in_header *header = (const struct fuse_in_header *)message;
    const struct fuse_notify_retrieve_in *answer = (const void *)(header + 1);
    struct peeks *peeks = &server->peeks;
    pthread_mutex_lock(&peeks->mutex);
    struct peek *peek;
    LIST_FOREACH (peek, &peeks->waiting, link) {
        if (peek->node == header->nodeid && peek->offset == answer->offset && peek->result < 0) {
            peek->result = (ssize_t)min_u64(answer->size, peek->room);
            memcpy(peek->buffer, answer + 1, peek->result);
        }
    }
    waitq_wake_all(&peeks->answered);
    pthread_mutex_unlock(&peeks->mutex);
}
