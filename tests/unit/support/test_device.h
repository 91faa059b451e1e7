/*
 * A drive in memory. It completes commands out of order, can hold or fail any of them, and keeps a
 * trace of all that it was sent. It aborts if a buffer changes under a write.
 */
#pragma once

#include "lbio_uring/lbio.h"

#define NEVER UINT64_MAX

struct command {
    enum io_op op;
    uint64_t offset;
    uint32_t bytes;
    uint8_t *data; /* of a write */
    /* On the drive's own clock, which ticks at every event. */
    uint64_t sent_at;
    uint64_t done_at;
    bool has_failed;
    bool is_for_log_device;
    /* Counters as they stood when it was sent. */
    uint64_t pages_indexed;
    uint64_t pool_refills;

    struct lbio *request;
    struct test_device *drive;
    struct worker *worker;
    TAILQ_ENTRY(command) in_flight_link;
};

typedef bool command_filter(const struct command *command);

struct test_device {
    struct device *device;
    uint8_t *medium; /* what a read sees; the caller's */
    /* Tests with one worker may set these at any time. Atomic, since every teardown clears them. */
    command_filter *_Atomic holds;
    command_filter *_Atomic fails;

    pthread_mutex_t mutex;
    unsigned random_state;
    bool has_seen_racing_writes; /* two to one sector, in flight together */
    uint64_t clock;
    struct command **trace;
    size_t count;
    size_t capacity;
    TAILQ_HEAD(, command) in_flight;
};

struct test_device *test_device_create(struct sched *sched, uint8_t *medium, size_t bytes,
                                       unsigned seed);
/* The journal stays where it is on the medium, but is reached through a second device. */
void test_device_add_log_device(struct test_device *drive);
void test_device_destroy(struct test_device *drive);
/* Moves the clock on, so that a test can place its own events among the commands. */
uint64_t test_device_tick(struct test_device *drive);

/* The first command from trace position `from` on that matches, or NULL. */
struct command *test_device_find(struct test_device *drive, size_t from, command_filter *matches);
size_t test_device_count(struct test_device *drive, size_t from, command_filter *matches);

bool is_any(const struct command *command);
bool is_read(const struct command *command);
bool is_write(const struct command *command);
bool is_flush(const struct command *command);
bool is_descriptor_write(const struct command *command);
bool is_commit_write(const struct command *command);
