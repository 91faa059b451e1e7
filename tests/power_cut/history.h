/* What a workload did to each file, and when, on the test drive's clock. */
#pragma once

#include "base/util.h"

#define MAX_FILE_BYTES (384 * KIB)
#define DIRECTORIES 3
/* The one xattr that files have. It needs a block of its own, or under ea_inode an inode. */
#define XATTR_NAME "user.big"
#define MAX_XATTR_BYTES 5000
extern size_t xattr_bytes;

enum event_kind {
    EVENT_NAMED, /* created, renamed or linked */
    EVENT_REMOVED,
    EVENT_WRITTEN,
    EVENT_ZEROED,
    EVENT_TRUNCATED,
    EVENT_MODE_SET,
    EVENT_XATTR_SET,
    EVENT_DATA_SYNCED,  /* promises the contents, and that the file exists */
    EVENT_NAMES_SYNCED, /* promises its attributes, and its name or that it has none */
};

struct event {
    enum event_kind kind;
    uint64_t began_at;
    uint64_t ended_at;
    uint64_t offset; /* for a truncation, the size */
    uint64_t bytes;
    const uint8_t *data;   /* of a write, or of the xattr unless that was removed */
    unsigned permissions;  /* after the event */
    bool carries_contents; /* this name is never seen without all that was written before */
    bool is_replacement;   /* this removal is a rename's, so another file takes the name */
    char path[32];
};

struct file_history {
    uint32_t ino;
    uint32_t generation;
    struct event *events;
    size_t count;
    size_t capacity;
};

/* A call that promises all that had ended before it began. */
struct volume_sync {
    uint64_t began_at;
    uint64_t ended_at;
};

struct history {
    struct file_history **files;
    size_t count;
    size_t capacity;
    struct volume_sync *syncs;
    size_t sync_count;
    size_t sync_capacity;
    bool has_bad_read; /* a file did not read back as it was written */
};

struct file_history *history_add_file(struct history *history, uint32_t ino, uint32_t generation);
void history_add_event(struct file_history *file, const struct event *event);
void history_add_sync(struct history *history, struct volume_sync sync);
void history_free(struct history *history);
