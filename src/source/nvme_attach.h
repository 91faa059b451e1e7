/* Deciding whether a namespace can be driven by passthrough, and setting that up. */
#pragma once

#include "lbio_uring/device.h"

/*
 * Switches the device to passthrough on the namespace node at `ng_path`, for the part of it that
 * the claimed block device `block_fd` covers. On failure `why` names the cause, and
 * -EOPNOTSUPP means that passthrough cannot be trusted with this drive or kernel.
 */
int nvme_attach(struct device *device, const char *ng_path, int block_fd, const char **why);
