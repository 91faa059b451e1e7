/* The back ends that device_open() chooses from. */
#pragma once

#include "lbio_uring/device.h"

/* Block devices and images, through the ring. */
extern const struct backend uring_backend;
/* The same through blocking system calls, which is the faster way for an image on tmpfs. */
extern const struct backend sync_backend;

/*
 * Switches the device to passthrough on the namespace node at `ng_path`, for the part of it that
 * the claimed block device `block_fd` covers. On failure `why` names the cause.
 */
int nvme_attach(struct device *device, const char *ng_path, int block_fd, const char **why);
