/* The sound volumes that damage starts from, and where their structures lie. */
#pragma once

#include "format/superblock.h"
#include "support/image.h"

#include <stdio.h>

enum {
    BASE_COUNT = 5
};

/* The kinds of structure. A fuzz target is a set of them. */
enum structure {
    SUPERBLOCK = 1 << 0,
    DESCRIPTORS = 1 << 1,
    INODES = 1 << 2,
    EXTENTS = 1 << 3,
    DIRECTORIES = 1 << 4,
    XATTRS = 1 << 5,
    JOURNAL = 1 << 6,
    FAST_COMMITS = 1 << 7, /* only in the base `fast` */
    FEATURES = 1 << 8,     /* only in the base `features` */
    LOG_DEVICE = 1 << 9,   /* no structure of its own: the journal is reached as if external */
};

struct region {
    char name[48];
    unsigned structures;
    uint32_t at;
    uint32_t bytes;
    uint32_t ino;           /* of its owner, if any */
    uint32_t free_count_at; /* of a bitmap: the count that must agree with it */
    bool is_big_endian;
};

struct base {
    const char *name;
    struct image image;
    struct geometry geometry;
    struct region *regions;
    size_t region_count;
    size_t region_capacity;
    uint32_t log_start; /* of transactions that are replayed only if a patch says so */
};

/* Made on first use. */
const struct base *base_get(unsigned index);
/* NULL if there is none. */
const struct base *base_named(const char *name);

/* survey.c */
/* Lists the regions, and zeroes every checksum; see hooks.c. */
void base_survey(struct base *base);
struct region *base_add_region(struct base *base, unsigned structures, const void *start,
                               size_t bytes, const char *format, ...) PRINTF_LIKE(5);
/* NULL if there is none. */
const struct region *base_find_region(const struct base *base, const char *name);
uint32_t base_ino(const struct base *base, const char *region_name);
uint8_t *base_file_block(const struct base *base, uint32_t ino, uint32_t lblk);

/* features.c */
/* Destroy `source` once debugfs has run the script. */
void features_add_files(FILE *script, struct image *source);
void features_survey(struct base *base);

/* log.c */
void base_write_log(struct base *base, uint32_t journal_features, uint32_t start);

/* fast_log.c */
void base_write_fast_commits(struct base *base, uint32_t position, uint32_t sequence);
