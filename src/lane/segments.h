/* Making the lane's shared memory, for those users who could read all of the source anyway. */
#pragma once

#include "lane/protocol.h"
#include "lbio_uring/device.h"

struct segments {
    struct lane_maps *maps;
    struct lane_notes *notes;
    int maps_id;
};

/* What other users can do to the source. */
struct source_access {
    mode_t readers; /* S_IRGRP and S_IROTH, each if all such users can reach it and read it */
    gid_t group;
    bool has_guarded_path; /* see struct lane_source */
};

/* Call it before the mount exists, which may cover a folder on the way to the source. */
struct source_access segments_find_access(const struct device *device);
/* Fills in what the maps say of each other. `maps` stays NULL if the kernel refuses. */
void segments_create(struct segments *segments, struct source_access others);
bool segments_describe_source(struct segments *segments, const struct device *device);
/* Frees all memory but the marks too, whoever is still attached. */
void segments_destroy(struct segments *segments);
