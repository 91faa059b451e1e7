/* The types that fs.h hands on to the layers below it, as they are. */
#pragma once

#include "base/util.h"

#include <sys/types.h>
#include <sys/uio.h>

struct cache_config {
    uint64_t bytes;
    bool use_pool;
    bool use_fixed_buffers;
    bool lazy_insert;
};

enum commit_mode {
    COMMIT_AUTO,    /* in one write where that is safe, else overlapped */
    COMMIT_OVERLAP, /* log blocks travel with the data */
    COMMIT_SERIAL,  /* the kernel's order: data, then log */
};

struct name {
    const char *text; /* not terminated */
    size_t length;
};

struct dir_item {
    struct name name;
    uint32_t ino;
    mode_t type;
    uint64_t next_cookie; /* where a listing resumes after this item; 0 is the start */
};

/* Returns false to stop. */
typedef bool dir_visitor(void *context, const struct dir_item *item);

/* Blocks that follow each other both in a file and on the volume. */
struct block_run {
    uint32_t lblk;
    uint32_t count;
    uint64_t pblk;
};

#define MAX_READ_BYTES MIB

/* Receives a read's bytes, while their pages are pinned. */
typedef void read_sink(void *context, const struct iovec *pieces, size_t count);
