/*
 * The FUSE server. libfuse mounts and decodes requests; our transports fetch them and carry the
 * replies. Each request is a fiber on the worker that fetched it.
 */
#pragma once

#include "broker/broker.h"
#include "confine/confine.h"
#include "format/ext4.h"
#include "fuse/peek.h"
#include "fuse/prune.h"
#include "fuse/reconfigure.h"
#include "fuse/remount.h"
#include "fuse/replacement.h"
#include "options/options.h"
#include "source/mount_table.h"

#define MAX_WRITE_BYTES MIB
/* More than the headers of any request. */
#define REQUEST_HEADROOM_BYTES (4 * KIB)
/* Of the data in a request or a reply, so that any device can use it in place. */
#define PAYLOAD_ALIGNMENT (4 * KIB)

/* What a handler's fiber knows of its request beyond what libfuse passes on. */
struct request {
    struct endpoint *endpoint;
    uint64_t unique;
    uint64_t node;
    struct inode *inode; /* of `node`; NULL if the request is for an open file, or needs none */
    struct fs_file *borrowed_file; /* for a request without a handle */
    uint32_t opcode;
    uint32_t thread;
    bool drops_setid;
    bool is_tmpfile;
    struct ring_entry *entry; /* where the reply goes; NULL for /dev/fuse */
};

struct server {
    struct options *options;
    struct sched *sched;
    struct device *device;
    struct fs *fs;
    struct publisher *publisher;
    struct fuse_session *session; /* that made the mount */
    int fuse_fd;
    int requests_fd;      /* readable when `fuse_fd` is, but does not keep it open */
    int ended_fd;         /* an eventfd, signalled when the kernel lets go of the mount */
    uint64_t added_flags; /* agreed with the kernel behind the back of libfuse */
    size_t max_write_bytes;
    atomic_bool uses_ring;
    unsigned ring_queues;
    struct confinement confinement;
    struct endpoint *endpoints;
    struct owner_guard owner_guard;
    struct vacancies vacancies;

    bool is_fuseblk;
    bool stores_whole_seconds;   /* INIT is answered before there is an `fs` to ask */
    struct mount_identity mount; /* unknown if our caller made it */
    int mount_table_fd;
    struct remount remount;
    struct reconfiguration reconfiguration;
    int outcome_fd;                /* see control.h */
    struct request unmount;        /* the DESTROY that umount waits for */
    struct worker *unmount_worker; /* that must answer it, or NULL */

    bool can_skip_opendir;
    atomic_bool caches_listings;
    atomic_bool has_unseen_opens; /* so a request may come without a handle */
    atomic_bool skips_opens;      /* for good, once the kernel has been told to */
    bool may_widen_readahead;
    struct peeks peeks;
    struct pruner pruner;
    /* Counts of the WRITEs that carry the kernel's dirty pages. */
    _Atomic uint64_t cached_writes_begun;
    _Atomic uint64_t cached_writes_ended;
};

/* One worker's share of the serving. Private to that worker, except where noted. */
struct endpoint {
    CACHE_ALIGNED struct server *server;
    struct worker *worker;
    /*
     * One for each worker: every request locks its session in libfuse, and its descriptor in the
     * kernel.
     */
    struct fuse_session *session;
    int fuse_fd;
    unsigned requests;    /* in progress */
    size_t request_bytes; /* that those requests hold, or their replies will */
    bool is_closing;
    struct dev_listener *listener;
    struct ring_transport *ring;
};

static inline struct request *current_request(void)
{
    return fiber_self()->request;
}

/* A node's id is its inode's number, except that FUSE has a number of its own for the root. */
static inline uint64_t node_id_of(const struct inode *inode)
{
    uint32_t ino = fs_inode_number(inode);
    return ino == EXT2_ROOT_INO ? FUSE_ROOT_ID : ino;
}

/* NULL unless the kernel has looked it up. */
static inline struct inode *server_inode(const struct server *server, uint64_t node)
{
    return node == FUSE_ROOT_ID ? fs_root(server->fs) : fs_inode_by_number(server->fs, node);
}

/* server.c. These log why they fail. */
int server_create(struct server *server, struct options *options);
/* Mounts, and opens all that serving takes, so that the daemon can then be confined. */
int server_mount(struct server *server);
/* Settles the transport. Requests wait in the kernel until server_start(). */
int server_shake_hands(struct server *server);
void server_start(struct server *server);
/* Takes no more requests, and waits for those in progress. */
void server_stop(struct server *server);
/* Lets a waiting umount return, and tells aiosctl how it went. Call it once the source is free. */
void server_finish_unmount(struct server *server, int error);
/* After the workers have ended. Detaches the mount, if it is still there. */
void server_destroy(struct server *server);
void server_kernel_left(struct server *server);
/* On the fiber of a DESTROY: leaves it unanswered until server_finish_unmount(). */
void server_hold_unmount(struct server *server);
bool server_is_connected(const struct server *server);
/* On a fiber: leaves the volume clean for whoever looks at the source. */
int server_rest(struct server *server);
/* For syncfs(). The same, unless that would hold everyone up behind a long change. */
int server_sync(struct server *server);
/* server_rest() from the main thread, unless the mount has gone. */
void server_rest_from_main(struct server *server);
/* False while the endpoint's requests hold all the memory that they may. It then takes no more. */
bool endpoint_has_room(const struct endpoint *endpoint);
/* Handles one request, on its fiber. */
void server_dispatch(struct endpoint *endpoint, uint8_t *message, size_t bytes,
                     struct ring_entry *entry);

/* protocol.c: all that libfuse 3.14 lacks. */
extern const struct fuse_custom_io PROTOCOL_IO;
/* Fills in `request`, and rewrites the message as libfuse expects it. False if it is answered. */
bool protocol_prepare(struct server *server, uint8_t **message, size_t *bytes,
                      struct request *request);
/* Replies to the current request with 0 or a negative errno. */
void protocol_answer(struct server *server, int error);
pid_t protocol_sender(const uint8_t *message);
/* True if the request would change the volume. */
bool protocol_begins_change(const uint8_t *message);
/* The bytes that the request asks for; 0 unless it is a READ or a listing. */
size_t protocol_reply_bytes(const uint8_t *message);
bool protocol_is_direct_write(const uint8_t *message);

/* transport_dev.c */
void dev_listener_start(struct endpoint *endpoint);
void dev_listener_stop(struct dev_listener *listener);
void dev_listener_destroy(struct dev_listener *listener);

/* transport_ring.c */
/* 0 if it cannot be known: with a queue missing, the kernel would hold every request for ever. */
unsigned ring_transport_count_queues(void);
bool ring_transport_is_possible(const struct server *server);
void ring_transport_start(struct endpoint *endpoint);
/* Room for MAX_WRITE_BYTES. A reply's data that is already there is not copied. */
uint8_t *ring_transport_payload(const struct ring_entry *entry);
void ring_transport_reply(struct ring_entry *entry, const struct iovec *pieces, int count);
void ring_transport_destroy(struct ring_transport *transport);

/* stats.c */
void stats_format(const struct server *server, bool as_json, char *text, size_t capacity);
