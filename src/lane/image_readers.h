/* Who has the image open for a read on the lane, going by the marks that clients leave. */
#pragma once

#include "lane/protocol.h"
#include "lbio_uring/device.h"

struct image_readers {
    struct lane_marks *_Atomic own; /* NULL until a client can have any */
    struct lane_marks **former;     /* of earlier mounts, whose readers were stopped in mid-read */
    size_t former_count;
    _Atomic uint64_t killed_are_gone_at_ns;
};

/* Before the daemon is confined. Zero `*readers` first. */
void image_readers_find_former(struct image_readers *readers, const struct device *device);
void image_readers_adopt(struct image_readers *readers, const struct device *device,
                         struct lane_marks *marks);
/* It also frees the marks of those who were killed. */
bool image_readers_exist(struct image_readers *readers);
void image_readers_destroy(struct image_readers *readers);
