/* Turning a path into a claimed device. Calls come from fibers, and may suspend. */
#pragma once

#include "base/log.h"
#include "lbio_uring/device.h"

struct ext2_super_block;

enum backend_kind {
    BACKEND_AUTO,
    BACKEND_NVME,
    BACKEND_URING,
    BACKEND_SYNC,
};

struct source_options {
    enum backend_kind backend;
    bool read_only;
    bool may_fall_back_to_read_only; /* if the source cannot be written */
    bool direct_io;                  /* on an image too */
    bool only_looks;                 /* a source that is in use is then no failure */
    bool has_offset;
    uint64_t offset_bytes;
    uint32_t superblock_kib; /* 0 for the usual place */
    char *journal_path;      /* these two name an external journal; NULL and 0 to look for it */
    dev_t journal_number;
    unsigned partition; /* 0 to look for the only ext volume */
};

/* Opens and claims an image, a block device or an NVMe namespace. Logs why it cannot. */
int source_open(struct sched *sched, const char *path, const struct source_options *options,
                struct device **opened);
/*
 * Opens and claims the volume's external journal as its `log_device`, if it has one. One that was
 * not named may be missing. Logs why it fails.
 */
int source_attach_journal(struct device *device, const struct source_options *options,
                          const struct ext2_super_block *volume);
/* Closes the device, and then gives up its claims. Any thread may call it. */
void source_close(struct device *device);

/* For a process that still has the right to open files. */
extern const struct opener DIRECT_OPENER;
/* Whoever gave us such a descriptor, as a container's runtime does, meant to grant no more. */
bool source_is_given_read_only(const struct device *device);
/* Opens and claims a read-only device's source for writing, while reads go on. Logs nothing. */
int source_make_writable(struct device *device, struct reason *refusal);
/* Undoes that, and drops any lease. Nothing may have been written. */
void source_make_read_only(struct device *device);
