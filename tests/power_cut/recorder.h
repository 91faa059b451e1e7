/*
 * Sees what the kernel writes and flushes, without device-mapper: a FUSE server presents the image
 * as a file, and a loop device over that file turns each flush into an fsync.
 */
#pragma once

#include "support/image.h"
#include "trace.h"

/*
 * Returns a descriptor of the file, or a negative errno. The server is a process that ends with the
 * file's last use. Call it before any thread starts, and in a private mount namespace; `folder` is
 * covered for a moment.
 */
int recorder_start(const struct image *image, const char *folder);
/* Forgets what was recorded. */
void recorder_clear(void);
/* Adds what was recorded to the trace, which may be used until the next recorder_clear(). */
void recorder_add_to(struct trace *trace);
