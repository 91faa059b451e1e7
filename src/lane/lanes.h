/*
 * The daemon's end of the fast lane. A worker watches a lane for as long as it is awake anyway. A
 * client that finds its lane unwatched reads through FUSE, and that read has it watched again.
 */
#pragma once

#include "fs/fs.h"
#include "lane/protocol.h"
#include "sched/worker.h"

enum lane_mode {
    LANE_ON,
    LANE_OFF,
    LANE_BUSY, /* a worker never sleeps while it has a lane */
};

struct lanes;

struct lanes *lanes_create(struct sched *sched, struct fs *fs, enum lane_mode mode);
/* From outside the workers, once no other call can come. Waits for the reads in progress. */
void lanes_destroy(struct lanes *lanes);

/* These are for fibers. */
int lanes_issue_token(struct lanes *lanes, struct fs_file *file, struct lane_token *token);
/* -EDQUOT if that user, or the mount, has all the lanes that it may. */
int lanes_join(struct lanes *lanes, uid_t uid, struct lane_join *join);
/* True while this worker watches any lane. */
bool lanes_are_watched_here(const struct lanes *lanes);
/* After each read through FUSE. */
void lanes_note_ordinary_read(struct lanes *lanes);
