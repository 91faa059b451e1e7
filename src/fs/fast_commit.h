/*
 * Replay of Linux's fast commits. It is ours because e2fsck 1.47.0's loses files.
 *
 * The records are applied by the ordinary code, on one fiber and so without locks, while an overlay
 * keeps all writes from the device. What the overlay then holds goes to the log as one transaction,
 * which takes their place. A failure or a power cut before that leaves them as they were.
 */
#pragma once

#include "format/fast_commit.h"
#include "fs/internal.h"

/* An inode number that the records mention. Linux may have used it for several files in turn. */
struct fast_file {
    RB_ENTRY(fast_file) node;
    uint32_t ino;
    struct inode *inode;                   /* NULL while the number is free */
    const struct fast_record *description; /* its inode, in the fast commit being applied */
    const struct fast_record *born_at;     /* earlier records are about a former file */
    const struct fast_record *found_name;  /* one that it had before its record was applied */
    uint64_t size_before;                  /* in the last whole transaction */
    bool has_listed_spare;
};

struct fast_replay {
    struct fs *fs;
    struct volume *volume;
    struct fast_record *records;
    size_t count;
    const struct fast_record *commit_start;
    RB_HEAD(fast_files, fast_file) files;
};

/* A range of a regular file, as the newest record of it says, or blocks past the file's end. */
struct fast_piece {
    RB_ENTRY(fast_piece) node;
    STAILQ_ENTRY(fast_piece) link;
    struct inode *inode;
    struct extent range;
};

/* No two of its pieces overlap within a file. */
struct fast_outcome {
    RB_HEAD(fast_pieces, fast_piece) by_place;
    STAILQ_HEAD(, fast_piece) newest_first;
};

RB_PROTOTYPE(fast_pieces, fast_piece, node, compare_pieces)

/* fast_commit.c */
/* Afterwards the volume must be opened again, and unless it is read-only, its log replayed. */
int fast_commits_replay(struct fs *fs, const struct fast_commits *commits);
/* Logs the problem, and returns -EUCLEAN. */
int fast_refuse(const struct fast_replay *replay, const char *problem);

/* fast_files.c */
int fast_file_get(struct fast_replay *replay, uint32_t ino, struct fast_file **file);
/* Makes the file as its description says, in place of any former one. */
int fast_file_describe(struct fast_replay *replay, struct fast_file *file);
int fast_files_load_orphans(struct fast_replay *replay);
/* Deletes those that have no name. */
void fast_files_drop_nameless(struct fast_replay *replay);
void fast_files_release(struct fast_replay *replay);

/* fast_names.c: all but the ranges. */
int fast_apply_names(struct fast_replay *replay);

/* fast_outcome.c: release it whatever the result. */
int fast_outcome_find(struct fast_replay *replay, struct fast_outcome *outcome);
void fast_outcome_release(struct fast_outcome *outcome);

/* fast_ranges.c */
/* First of all: new directory and tree blocks must not take the place of the files' data. */
int fast_set_ranges_aside(struct fast_replay *replay);
int fast_apply_ranges(struct fast_replay *replay);
