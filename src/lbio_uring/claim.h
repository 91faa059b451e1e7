/*
 * Keeping others off a volume. Claims live on descriptors that no ring knows, so they end with the
 * process at once. The first, `claim_fds[0]`, is the image or the block device itself. Each call
 * logs why it fails.
 */
#pragma once

#include "lbio_uring/device.h"

/* Read-only mounts of an image share it. */
int claim_image(struct device *device);
int claim_block_device(struct device *device, const char *path);

/*
 * Writes of a killed aiosfs can still be in flight after its claim has gone. They keep its I/O
 * descriptor open, and a lock on that with it: this waits for the lock and takes it.
 */
int claim_after_stray_writes(struct device *device);

/* N for /proc/self/fd/N and /dev/fd/N, else -1. */
int descriptor_named_by(const char *path);
/* Like open(), but where an inherited descriptor may not be opened anew, it is copied. Logs
 * nothing. */
int open_source(const char *path, int flags);
int log_open_failure(const struct device *device, const char *path, int error);
