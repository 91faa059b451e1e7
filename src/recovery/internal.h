/* What the files of the fast-commit replay share. */
#pragma once

#include "dir/links.h"
#include "format/fast_commit.h"
#include "inode/expand.h"
#include "inode/orphan.h"
#include "inode/quota.h"
#include "recovery/replay.h"

/* An inode number that the records mention. Linux may have used it for several files in turn. */
struct replayed_inode {
    RB_ENTRY(replayed_inode) node;
    uint32_t ino;
    struct inode *inode;                          /* NULL while the number is free */
    const struct fast_commit_record *description; /* its inode, in the fast commit being applied */
    const struct fast_commit_record *born_at;     /* earlier records are about a former file */
    const struct fast_commit_record *found_name; /* one that it had before its record was applied */
    uint64_t size_before;                        /* in the last whole transaction */
    bool has_listed_spare;
};

struct replay {
    struct inode_table *inodes;
    struct volume *volume;
    struct fast_commit_record *records;
    size_t count;
    const struct fast_commit_record *commit_start;
    RB_HEAD(replayed_inodes, replayed_inode) files;
};

/* A range of a regular file, as the newest record of it says, or blocks past the file's end. */
struct replayed_range {
    RB_ENTRY(replayed_range) node;
    STAILQ_ENTRY(replayed_range) link;
    struct inode *inode;
    struct extent range;
};

/* No two of its pieces overlap within a file. */
struct replay_outcome {
    RB_HEAD(replayed_ranges, replayed_range) by_place;
    STAILQ_HEAD(, replayed_range) newest_first;
};

RB_PROTOTYPE(replayed_ranges, replayed_range, node, compare_pieces)

/* replay.c */
/* Logs the problem, and returns -EUCLEAN. */
int replay_refuse(const struct replay *replay, const char *problem);

/* inodes.c */
int replayed_inode_get(struct replay *replay, uint32_t ino, struct replayed_inode **file);
/* Makes the file as its description says, in place of any former one. */
int replayed_inode_describe(struct replay *replay, struct replayed_inode *file);
int replay_load_orphans(struct replay *replay);
/* Deletes the inodes that have no name. */
void replay_drop_nameless(struct replay *replay);
void replay_release_inodes(struct replay *replay);

/* names.c: all but the ranges. */
int replay_names(struct replay *replay);

/* outcome.c: release it whatever the result. */
int replay_outcome_find(struct replay *replay, struct replay_outcome *outcome);
void replay_outcome_release(struct replay_outcome *outcome);

/* ranges.c */
/* First of all: new directory and tree blocks must not take the place of the files' data. */
int replay_set_ranges_aside(struct replay *replay);
int replay_ranges(struct replay *replay);
