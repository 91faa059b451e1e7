/*
 * The library that aiosfs-run preloads. It lives in a program that knows nothing of it, so it keeps
 * no descriptor open, waits for no lock and calls no malloc. Whenever it is unsure, it leaves the
 * read to the ordinary system call.
 */
#pragma once

#include "lane/protocol.h"

#include <sys/uio.h>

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

/* What the kernel says that a descriptor leads to, at this moment. */
struct identity {
    uint64_t device;
    uint64_t mount;
    uint64_t ino;
    uint64_t ctime_ns;
    uint64_t swaps; /* tells a file that stayed from one that dup2() took away and brought back */
};

/* choice.c */
/* True for most reads of a descriptor that has lately had no use for the lane. It is cheap. */
bool is_resting(int fd);
/* The call's result, with errno set, or NOT_TAKEN. */
ssize_t try_lane(struct call call);

/* tokens.c */
enum token_state {
    TOKEN_HELD,
    TOKEN_NOT_YET, /* it would not pay for one read */
    TOKEN_REFUSED,
};

struct known_file {
    struct identity identity;
    uint64_t size;
    bool is_direct;
    struct lane_token token;
};

/* All but the token. False unless it is open only for reading, and may be on a FUSE mount. */
bool describe(int fd, struct known_file *file);
/* What was behind this number, if that got a token. It makes no system call. */
bool recall(int fd, struct known_file *file);
bool is_as_recalled(int fd, const struct known_file *file);
/* Another thread may put another file behind a descriptor at any time. */
bool is_still(int fd, const struct identity *identity);
/* Fills in the token for the identity. */
enum token_state token_for(int fd, struct known_file *file);
void token_forget(int fd);
/* Call it before another file is put behind the number. */
void note_swap(int fd);
bool was_swapped(int fd, const struct identity *since);

/* read.c */
struct lane_read {
    struct call call; /* with vectors that are safe to look at */
    struct known_file file;
    uint64_t offset;
    size_t bytes;
    bool is_recalled; /* `file` is a guess, to be checked while the device works */
    bool was_evicted; /* the kernel once held these bytes, and had no room for them */
};

enum lane_outcome {
    LANE_READ_DELIVERED,
    LANE_READ_DECLINED,
    LANE_READ_UNWATCHED, /* the ordinary read will wake the worker */
    LANE_READ_REFUSED,   /* and the next will be too */
};

/* Sets `*result` if it has done the read, which it may have in the ordinary way. */
enum lane_outcome read_on_lane(const struct lane_read *request, ssize_t *result);

/* lanes.c. Block signals and cancellation from the claim to the release. */
struct own_lane;
/* A lane that the daemon is watching; else NULL, and `*is_refused` says if there will be none. */
struct own_lane *lane_claim(int fd, const struct known_file *file, bool *is_refused);
/* False if the daemon has stopped watching. */
bool lane_ask(struct own_lane *own, const struct lane_token *token, uint64_t offset, size_t bytes);
/* LANE_CLOSED also stands for no answer. `*answered` is good until the release. */
enum lane_state lane_await(struct own_lane *own, const struct lane **answered);
void lane_release(struct own_lane *own);

/* join.c: NULL on failure. */
struct lane *lane_join(int fd, const struct identity *identity);

/* process.c: zeroed memory, the same for all threads, that is zero again in a child. May be NULL.
 */
void *process_memory(void *_Atomic *place, size_t bytes);
/* These two fail on a bad address, as a system call would. */
bool copy_checked(void *to, const void *from, size_t bytes);
bool are_writable(const struct iovec *vectors, int count);
