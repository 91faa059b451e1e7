/* What passes between the daemon and the broker, and what the broker knows. */
#pragma once

#include "broker/broker.h"

enum request_kind {
    REQUEST_ADOPT_MOUNT,
    REQUEST_SYSLOG, /* the only one without a reply */
    REQUEST_HAS_GROUP,
    REQUEST_REMOVE_LOCK_FILE,
    REQUEST_REOPEN,    /* the descriptor that comes with it */
    REQUEST_OPEN_LOOP, /* on that descriptor's image; it starts a job */
    /* The connection comes with these. */
    REQUEST_WIDEN_READAHEAD,
    REQUEST_ALLOW_WRITING,
    REQUEST_START_JOB,
};

enum {
    MAX_SOURCES = 3 /* the volume's, its block device under passthrough, and its journal's */
};

struct source_identity {
    dev_t device;
    ino_t ino;
    bool may_be_written;
};

struct adopted_mount {
    struct mount_identity identity;
    bool is_fuseblk;
    bool has_been_writable;
    struct source_identity sources[MAX_SOURCES];
};

/* The reply is an int, and perhaps a descriptor. */
struct broker_request {
    enum request_kind kind;
    union {
        struct adopted_mount mount;
        char line[LOG_LINE_BYTES];
        struct {
            pid_t thread;
            gid_t gid;
        } member;
        struct {
            int flags;
            unsigned index; /* of the loop device, among those on the image */
        } open;
        unsigned job;
    };
};

struct broker {
    const struct options *options;
    const char *lock_path; /* or NULL */
    bool has_mount;
    struct adopted_mount mount;
    unsigned running_jobs;
};

/* message.c. `fd` is -1 for none. False if the other side has gone, or sent another length. */
bool message_send(int socket_fd, const void *message, size_t bytes, int fd);
bool message_receive(int socket_fd, void *message, size_t bytes, int *fd);

/* A negative errno; else 0, or with `is_descriptor` one that is passed on and closed. */
void result_send(int socket_fd, int result, bool is_descriptor);
int result_receive(int socket_fd);

/* requests.c */
_Noreturn void broker_main(int socket_fd, struct broker *broker);

/* jobs.c */
bool is_live_connection(int fd);
/* In a child, whose only descriptors are `fuse_fd` and one for the result. */
int job_run(const struct broker *broker, enum mount_job job, int fuse_fd);
void clear_away_dead_mount(const struct broker *broker);
