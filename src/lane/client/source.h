/* Reading the source, with this process's own rights. Call all of this under a shield. */
#pragma once

#include "queue.h"

struct source {
    const struct mount *mount;
    /* Copies, since the maps may turn to zeros or to another mount's at any time. */
    uint64_t mount_serial;
    struct lane_source layout;
    struct transfer_limits limits;
    struct lane_switches switches;
    struct queue *queue;
    struct hold *hold; /* NULL with a brief open */
    int fd;            /* the hold's registered file, or a descriptor, or -1 */
    uint64_t ctime_ns; /* of the node, before a brief open by the ring */
    bool has_failed;
    bool has_sent_fixed;
};

/* source.c */

/* -EAGAIN if it may work next time. */
int source_begin(struct source *source, const struct ticket *ticket);
/* The offset is in the volume. It, the memory and the length are aligned to `lba_bytes`. */
void source_add(struct source *source, uint64_t offset, uint8_t *memory, size_t bytes);
void source_submit(struct source *source);
/* True if all that was added has been read. */
bool source_wait(struct source *source);
void source_end(struct source *source);

/* hold.c */

bool hold_is_possible(const struct source *source);
int hold_take(const struct source *source);
void hold_release(struct queue *queue, unsigned number);
/* Makes every thread let go of its devices; before Linux 6.7, only this one. */
void hold_release_all(void);

/* brief_open.c */

int brief_begin(struct source *source, const struct ticket *ticket);
bool brief_read(struct source *source, uint64_t offset, uint8_t *memory, size_t bytes);
void brief_end(struct source *source);
