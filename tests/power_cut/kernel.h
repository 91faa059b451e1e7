/* Kernel ext4 on an image in memory. The mounts and the loop devices end with the process. */
#pragma once

#include "support/image.h"
#include "trace.h"

#define KERNEL_MOUNTPOINT "/tmp"

/* Call it before any thread starts: it enters a mount namespace of its own. */
int kernel_attach(const struct image *image);
/* Mounted read-write, the kernel recovers the volume. */
int kernel_mount(bool read_only);
int kernel_unmount(void);
/* Mounts and unmounts, and adds what the kernel sent to an empty trace, good until the next call.
 */
int kernel_trace_recovery(struct trace *trace);
