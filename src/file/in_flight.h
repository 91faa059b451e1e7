/* File data on its way to the device: the limit on it, and what follows when a write ends. */
#pragma once

#include "file/state.h"
#include "lbio_uring/lbio.h"

/* A run of dirty pages that has its blocks. */
struct data_write {
    struct inode *inode;
    struct extent run;
    enum io_op op;
    struct transaction *ordered_with; /* whose commit waits for it, or NULL */
    bool is_exposed;                  /* that transaction makes the blocks readable */
    bool is_overwrite;                /* of blocks whose other sectors can stay as they are */
    int error;                        /* if not 0, the pages are lost and nothing is sent */
};

/* On a zeroed file table, which reads may already be using. */
void in_flight_start(struct file_table *files);
void in_flight_stop(struct file_table *files);

/* Puts the pages under writeback and sends them, without waiting for the device. */
void in_flight_submit(const struct data_write *write);
/* Call it at the end of every write in place. It does not suspend. */
void in_flight_note_result(struct inode *inode, enum io_op op, int error);
/* Between steps of writeback: keeps the device's queue short, so that no fsync waits behind it. */
void in_flight_wait_for_room(struct file_table *files);
/* Waits for all that was submitted before the call. Returns the flush ticket that covers it. */
uint64_t in_flight_drain(struct file_table *files);
/* device_flush_through(); a failure aborts the journal. */
int in_flight_flush(struct volume *volume, uint64_t ticket);

/* The drive's write rate, as measured while it had a queue. */
uint64_t in_flight_bytes_per_s(const struct file_table *files);
/* Signalled whenever pages stop being dirty or under writeback. */
struct notifier *in_flight_progress(const struct file_table *files);
/* True if the file's map may name blocks that were never written, and hold another file's bytes. */
bool file_is_unreadable(const struct inode *inode);
