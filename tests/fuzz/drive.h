/* The one drive: a base's bytes and some more, quick to put back as they were. */
#pragma once

#include "base.h"
#include "lbio_uring/device.h"

enum {
    LOG_DEVICE_BLOCKS = 1025
};

/* Undoes every change since the last load. */
void drive_load(const struct base *base);
/* For changing the medium directly. */
uint8_t *drive_edit(size_t at, size_t bytes);
/* The process aborts at a write past `end`. */
void drive_allow_writes(uint64_t end);
struct device *drive_open(struct sched *sched, bool read_only);
/* It shows the blocks of the base's journal file, each one place further on. */
void drive_add_log_device(struct device *device);
