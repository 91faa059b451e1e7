/*
 * The daemon's side of the fast lane: it publishes the maps of files that clients ask for, and
 * withdraws each before it can go stale. It takes no part in a read.
 */
#pragma once

#include "fs/fs.h"
#include "lane/segments.h"

enum lane_mode {
    LANE_ON,
    LANE_OFF,
    LANE_BUSY, /* a client always spins while the device works */
};

struct lane_config {
    enum lane_mode mode;
    struct cache_config cache;
    bool preload;
    struct source_access others;
    dev_t mount_device; /* 0 if that is unknown, and then there is no lane */
};

struct publisher;

/* Before the daemon is confined. Its memory stays untouched until a ticket is asked for. */
struct publisher *publisher_create(struct device *device, const struct lane_config *config);
/* Once the volume is mounted, and before it is served. */
void publisher_watch(struct publisher *publisher, struct fs *fs);
/* From the main thread, once no ticket can be asked for: ends all maps and recalls the source. */
void publisher_stop(struct publisher *publisher);
/* After fs_unmount(). Waits a moment for the clients to let go of the source. */
void publisher_destroy(struct publisher *publisher);

/* For fibers. -EAGAIN if the file cannot have a map now, and -EOPNOTSUPP if none ever can. */
int publisher_issue(struct publisher *publisher, struct fs *fs, struct fs_file *file,
                    struct lane_ticket *ticket);
/* Brings the lane's counters up to what the clients have noted. */
void publisher_collect_counts(struct publisher *publisher);
