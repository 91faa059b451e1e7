/* Kernel ext4 on an image in memory. The mount and the loop device end with the process. */
#pragma once

#include "support/image.h"

#define KERNEL_MOUNTPOINT "/tmp"

/* Call it before any thread starts: it enters a mount namespace of its own. */
int kernel_attach(const struct image *image);
/* Mounted read-write, the kernel recovers the volume. */
int kernel_mount(bool read_only);
int kernel_unmount(void);
