/* The back ends that source_open() chooses from. */
#pragma once

#include "lbio_uring/device.h"

/* Block devices and images, through the ring. */
extern const struct backend uring_backend;
/* The same through blocking system calls, which is the faster way for an image on tmpfs. */
extern const struct backend sync_backend;

/* Fills in a read, a write or a flush of `fd`, which is the source or its block device. */
void uring_describe(const struct lbio *request, int fd, struct io_uring_sqe *sqe);
