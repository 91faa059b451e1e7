/*
 * The library that aiosfs-run preloads. It lives in a program that knows nothing of it, so it keeps
 * no descriptor open, calls no malloc and takes no lock that a signal could leave held. Whenever it
 * is unsure, it leaves the read to the ordinary system call.
 */
#pragma once

#include "lane/protocol.h"

#include <fcntl.h>
#include <signal.h>

#define PER_THREAD static _Thread_local __attribute__((tls_model("initial-exec")))
#define AT_POSITION ((off_t)-1)
#define NOT_TAKEN ((ssize_t)-2)

/* A read, as the program asked for it. */
struct call {
    int fd;
    const struct iovec *vectors;
    int count;
    off_t offset;        /* or AT_POSITION */
    bool has_own_vector; /* `vectors` is ours, and so safe to look at */
};

/* choice.c */

/* True for most reads of a descriptor that has lately had no use for the lane. It is cheap. */
bool is_resting(int fd);
/* The call's result, with errno set, or NOT_TAKEN. */
ssize_t try_lane(struct call call);
void note_seek(int fd, off_t position);
void note_close(int fd);

/* mounts.c */

enum {
    MAX_MOUNTS = 8
};

/* Both addresses stay mapped for good, but may come to show another mount, or zeros. */
struct mount {
    const struct lane_maps *_Atomic maps;
    struct lane_notes *_Atomic notes;
    atomic_bool is_joined; /* both show the same mount */
};

/* A ticket whose mount is attached. */
struct ticket {
    const struct mount *mount; /* NULL for none */
    const struct lane_file *map;
    uint64_t generation;
};

/* False if this process may not use it. */
bool mounts_admit(const struct lane_ticket *issued, struct ticket *ticket);
/* True if all that was read from the map and the source since the ticket was issued is right. */
bool ticket_is_valid(const struct ticket *ticket);
unsigned mount_number(const struct mount *mount);
void mount_count(const struct mount *mount, enum lane_count kind, uint64_t amount);
/* Under a shield: keeps its segments in place until mount_release(). False if they are changing. */
bool mount_retain(const struct mount *mount);
void mount_release(void);
/* Under a shield: gives up every mount's segments. */
void mounts_forget(void);

/* descriptors.c */

/* What the kernel says that a descriptor leads to, at this moment. */
struct identity {
    uint64_t device;
    uint64_t mount;
    uint64_t ino;
    uint64_t ctime_ns;
    uint64_t size;
};

struct known_file {
    struct identity identity;
    struct ticket ticket;
    bool is_direct;
};

enum ticket_state {
    TICKET_HELD,
    TICKET_NOT_NOW,
    TICKET_REFUSED, /* and the next will be too */
};

/* Fills in `is_direct`. False unless it is open for reading only. */
bool is_read_only(int fd, struct known_file *file);
/* What was behind this number, if that has a valid ticket. It makes no system call. */
bool recall(int fd, struct known_file *file);
/* Another thread may put another file behind a descriptor at any time, and past this library. */
bool is_as_recalled(int fd, const struct known_file *file);
/* After is_read_only(): fills in the rest. A file's first read gets none: it would not pay. */
enum ticket_state ticket_for(int fd, struct known_file *file);
/* Asks the daemon, whatever is remembered. */
bool ticket_renew(int fd, struct known_file *file);
void ticket_forget(int fd);

/* read.c */

struct lane_read {
    struct call call; /* with vectors that are safe to look at */
    struct known_file file;
    uint64_t offset;
    size_t bytes;
};

enum lane_outcome {
    LANE_READ_DELIVERED,
    LANE_READ_REPEATED, /* and so left to the kernel */
    LANE_READ_DECLINED,
    LANE_READ_REFUSED, /* and the next will be too */
};

/* Sets `*result` if it has done the read, which it may have in the ordinary way. */
enum lane_outcome read_on_lane(const struct lane_read *request, ssize_t *result);

/* repeats.c */

enum residency {
    IN_KERNEL,
    NOT_IN_KERNEL,
    /* Before Linux 6.5; and for a file that the caller may not write, as with mincore(). */
    KERNEL_WILL_NOT_SAY,
};

enum residency residency_of(int fd, uint64_t offset, size_t bytes);
/* True if the kernel should make this read, and so cache it. */
bool is_for_the_kernel(const struct lane_read *request);
void note_bypass(const struct lane_read *request);

/* nodes.c */

#define NODE_OPEN_FLAGS (O_RDONLY | O_NOFOLLOW | O_NOCTTY)

/* A ring's file cannot be checked, so its path is: before the open, and after it. */
bool node_is_at(const struct lane_node *node, const char *path, uint64_t *ctime_ns);
/* A descriptor or a negative errno. Only where there is no other thread to see it. */
int node_open(const struct lane_node *node, const char *path, int flags);
/* Closing a descriptor of the node would then drop the program's POSIX locks on it. */
bool node_may_be_locked(const struct lane_node *node);
/* Before the program takes such a lock. The daemon looks for those from before an exec. */
void note_process_lock(int fd);

/* process.c */

/* Between these two no handler runs and no cancellation acts, so nothing is left half done. */
struct shield {
    sigset_t mask;
    int cancel_state;
};

void shield_raise(struct shield *shield);
void shield_lower(const struct shield *shield);
/* These two fail on a bad address, as a system call would. */
bool copy_checked(void *to, const void *from, size_t bytes);
bool are_writable(const struct iovec *vectors, int count);
/* Past this library, and any other that is preloaded. */
void close_own(int fd);
