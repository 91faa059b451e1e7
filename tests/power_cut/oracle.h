/*
 * What a file may be like after a crash. After a power cut, all that came before a finished sync is
 * certain; after a kill, all that had returned. Each later operation that had begun may have
 * happened, in whole or byte by byte, or not at all.
 */
#pragma once

#include "history.h"

struct crash {
    uint64_t at;
    bool is_kill; /* and no power cut followed */
};

/* A file's history, as it stood at a crash. */
struct expectation {
    const struct file_history *file;
    bool is_kill;
    size_t begun; /* this many events had begun */
    /* And this many are certain, as to each of these. */
    size_t certain_contents;
    size_t certain_names;
};

struct found_file {
    const char *path;
    const uint8_t *contents;
    uint64_t size;
    unsigned permissions;
    const uint8_t *xattr; /* xattr_bytes, or NULL */
};

struct expectation expect_after(const struct history *history, const struct file_history *file,
                                struct crash crash);
bool must_exist(const struct expectation *expected);
/* The path that a rename over this file must have left to one of the two, or NULL. */
const char *path_being_replaced(const struct expectation *expected);

/* These log what is wrong. */
bool file_is_allowed(const struct expectation *expected, const struct found_file *found);
/* Without a crash: the contents are exactly what all of the events made them. */
bool contents_are_current(const struct file_history *file, const struct found_file *found);
