/*
 * What a client of the fast lane and the daemon share. docs/fast-lane.md has the whole story.
 *
 * A lane is a piece of shared memory that carries one read at a time. Whatever goes wrong on it,
 * the client makes the ordinary system call, so nothing here has to explain a failure.
 */
#pragma once

#include "base/util.h"

#include <linux/futex.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define LANE_VERSION 1
#define LANE_MAX_BYTES (128 * KIB)
#define LANE_STRETCH_BYTES (128 * KIB)

/* The right to read one open file, until that is closed. */
struct lane_token {
    uint64_t daemon; /* whose lanes take it */
    uint64_t number;
    uint64_t secret;
    uint64_t ino; /* since another thread may swap the file behind a descriptor while we ask */
};

enum lane_state {
    LANE_IDLE,
    LANE_ASKED, /* the daemon takes it, or the client takes it back */
    LANE_TAKEN,
    /* The answers. */
    LANE_DELIVERED,
    LANE_DECLINED,
    LANE_BAD_TOKEN,
    LANE_CLOSED,
};

/* What the client should have the kernel cache, after a delivery. */
enum lane_advice {
    LANE_KEEP_NOTHING,
    LANE_KEEP_READ,
    LANE_KEEP_STRETCH, /* and the rest of the aligned LANE_STRETCH_BYTES in which it begins */
};

/* The daemon trusts none of it, not even what it wrote itself. */
struct lane {
    _Atomic uint32_t state;
    _Atomic uint32_t client_sleeps; /* on `state`, as a futex */
    /*
     * After clearing this flag the daemon looks at `state` once more. After asking, the client
     * looks at this flag.
     */
    _Atomic uint32_t is_watched;
    _Atomic uint32_t wants_watching;

    _Atomic uint64_t token_number;
    _Atomic uint64_t token_secret;
    _Atomic uint64_t offset;
    _Atomic uint64_t bytes;
    _Atomic uint32_t advice;

    _Alignas(4096) uint8_t data[LANE_MAX_BYTES];
};

/* The daemon sends a lane's memory to the datagram socket that the client names. */
struct lane_join {
    uint64_t version;
    uint64_t mailbox;
    /* The answer, by which the client knows that datagram from a stranger's. */
    uint64_t sender_uid;
    uint64_t memory_ino;
};

/* ioctls on a regular file that is open for reading. */
#define LANE_GET_TOKEN _IOR(0xa5, 0xb0, struct lane_token)
#define LANE_JOIN _IOWR(0xa5, 0xb1, struct lane_join)

static inline socklen_t lane_mailbox_address(uint64_t mailbox, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    /* Abstract, so it leaves no file behind. */
    int length = snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1,
                          "aiosfs-lane-%016" PRIx64, mailbox);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

static inline long lane_futex(struct lane *lane, int operation, uint32_t value,
                              const struct timespec *timeout)
{
    return syscall(SYS_futex, &lane->state, operation, value, timeout, NULL, 0);
}
