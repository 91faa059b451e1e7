/*
 * The FUSE server. libfuse mounts and decodes requests; our transports fetch them and carry the
 * replies. Each request is a fiber on the worker that fetched it.
 */
#pragma once

#include "fuse/options.h"

#define MAX_WRITE_BYTES MIB
/* More than the headers of any request. */
#define REQUEST_HEADROOM_BYTES (4 * KIB)

struct server {
    struct options *options;
    struct sched *sched;
    struct device *device;
    struct fs *fs;
    struct lanes *lanes;
    struct fuse_session *session;
    int fuse_fd;
    int ended_fd;         /* an eventfd, signalled when the kernel lets go of the mount */
    uint64_t added_flags; /* agreed with the kernel behind the back of libfuse */
    size_t max_write_bytes;
    atomic_bool uses_ring;
    struct station *stations;
};

/* One worker's share of the serving. Private to that worker, except where noted. */
struct station {
    struct server *server;
    struct worker *worker;
    unsigned requests; /* in progress */
    bool is_closing;
    struct dev_listener *listener;
    struct ring_transport *ring;
};

/* What a handler's fiber knows of its request beyond what libfuse passes on. */
struct request {
    uint64_t unique;
    uint32_t opcode;
    uint32_t thread;
    bool drops_setid;
    bool is_tmpfile;
    struct ring_entry *entry; /* where the reply goes; NULL for /dev/fuse */
};

static inline struct request *current_request(void)
{
    return fiber_self()->request;
}

/* A node's id is its inode's address, which the kernel's lookups keep valid. */
static inline struct inode *server_inode(const struct server *server, uint64_t node)
{
    return node == FUSE_ROOT_ID ? fs_root(server->fs) : (struct inode *)(uintptr_t)node;
}

/* server.c. These log why they fail. */
int server_create(struct server *server, struct options *options);
/* Mounts, and settles the transport. Requests wait in the kernel until server_start(). */
int server_mount(struct server *server);
void server_start(struct server *server);
/* Takes no more requests, and waits for those in progress. */
void server_stop(struct server *server);
/* After the workers have ended. */
void server_destroy(struct server *server);
void server_kernel_left(struct server *server);
/* Handles one request, on its fiber. */
void server_dispatch(struct station *station, uint8_t *message, size_t bytes,
                     struct ring_entry *entry);

/* protocol.c: all that libfuse 3.14 lacks. */
extern const struct fuse_custom_io PROTOCOL_IO;
/* Fills in `request`, and rewrites the message as libfuse expects it. False if it is answered. */
bool protocol_prepare(struct server *server, uint8_t **message, size_t *bytes,
                      struct request *request);
pid_t protocol_sender(const uint8_t *message);
/* 0 for any request but a WRITE. */
size_t protocol_write_bytes(const uint8_t *message);

/* transport_dev.c */
void dev_listener_start(struct station *station);
void dev_listener_destroy(struct dev_listener *listener);

/* transport_ring.c */
bool ring_transport_is_possible(unsigned workers);
void ring_transport_start(struct station *station);
void ring_transport_reply(struct ring_entry *entry, const struct iovec *pieces, int count);
void ring_transport_destroy(struct ring_transport *transport);

/* stats.c */
void stats_format(const struct server *server, bool as_json, char *text, size_t capacity);
