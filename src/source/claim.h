/*
 * Keeping others off a volume. No descriptor that holds a claim is registered with a ring, so the
 * claims end with the process; an image's lasts while a write to it is still in flight. The first,
 * `claim_fds[0]`, is the image or the block device itself. Each claim logs why it fails.
 */
#pragma once

#include "source/source.h"

/* Shared with other mounts, until claim_volume(). */
int claim_image(struct device *device);
int claim_block_device(struct device *device, const char *path);
/* Gives up the exclusive claim on a block device, for a fuseblk mount to take. Logs nothing. */
bool claim_hand_over(struct device *device);
/* If that mount was refused. */
int claim_take_back(struct device *device);
/* Those who read the block device go through its page cache, which passthrough leaves stale. */
void claim_refresh_readers(struct device *device);

/*
 * Once the volume is located: claims its part of the source, or all of an image that it begins.
 * Writes of a killed aiosfs can still be in flight after its claim has gone. They keep its I/O
 * descriptor open, and a lock on that with it: this waits for the lock and takes it.
 */
int claim_volume(struct device *device);

/* For a volume that other hosts may write: an image on a network filesystem is read afresh. */
void claim_bypass_network_cache(struct device *device);

/* True if some process has a POSIX record lock on the source. */
bool claim_meets_process_lock(const struct device *device);

/*
 * Moves a reader's claim to `fd`, the same source opened for writing, which then takes the place of
 * the device's descriptors. On failure the reader's claim stands. Closes `fd`, and logs nothing.
 */
int claim_for_writing(struct device *device, int fd);
/* The way back, to `fd` opened for reading. If that is negative, only the locks change. */
void claim_for_reading(struct device *device, int fd);

/*
 * A write lease: whoever opens the image waits until it is dropped, and this process gets SIGIO.
 * False for a block device, if anyone else has the image open, or if the host refuses. Logs
 * nothing.
 */
bool claim_lease(struct device *device);
/* Tries for a moment, since reads in flight, ours or a client's, keep it open. May suspend. */
bool claim_lease_after_reopening(struct device *device);
/* False too once someone waits for it, and after the kernel has tired of waiting for us. */
bool claim_lease_is_intact(const struct device *device);
/* Harmless without a lease. */
void claim_drop_lease(struct device *device);

/* On a fiber. False, with no pause, once the deadline has passed. */
bool pause_before_retry(uint64_t deadline_ns);
/* N for /proc/self/fd/N and /dev/fd/N, else -1. */
int descriptor_named_by(const char *path);
/* Like open(), but where an inherited descriptor may not be opened anew, it is copied. Logs
 * nothing. */
int open_source(const char *path, int flags);
int log_open_failure(const struct device *device, const char *path, int error);
