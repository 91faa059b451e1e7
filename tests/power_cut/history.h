/* What a workload did to each file, and when, on the test drive's clock. */
#pragma once

#include "fs/fs.h"
#include "support/test_device.h"

#define MAX_FILE_BYTES (384 * KIB)
#define DIRECTORIES 3

enum event_kind {
    EVENT_NAMED, /* created or renamed */
    EVENT_REMOVED,
    EVENT_WRITTEN,
    EVENT_ZEROED,
    EVENT_TRUNCATED,
    EVENT_DATA_SYNCED,  /* promises the contents, and that the file exists */
    EVENT_NAMES_SYNCED, /* promises its name, or that it has none */
};

struct event {
    enum event_kind kind;
    uint64_t began_at;
    uint64_t ended_at;
    uint64_t offset; /* for a truncation, the size */
    uint64_t bytes;
    const uint8_t *data;
    char path[32];
};

struct file_history {
    uint32_t ino;
    uint32_t generation;
    struct event *events;
    size_t count;
    size_t capacity;
};

struct history {
    struct file_history **files;
    size_t count;
    size_t capacity;
};

/* Mounts the drive, runs the seed's workload on it, and unmounts. */
int workload_run(struct test_device *drive, unsigned seed, struct fs_config config,
                 struct history *history);
/* Tiny files for mke2fs -d, with which the workload begins if it finds them. */
bool workload_make_old_files(const char *folder);
void history_free(struct history *history);

/* Compares a mounted tree with what may be there after a cut at `cut_at`. Logs what is wrong. */
bool history_allows(const struct history *history, uint64_t cut_at, const char *root);
