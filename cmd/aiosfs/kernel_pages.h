/*
 * Mapped pages, and all writes under writeback_cache, may still be in the kernel when a signal
 * stops us. A child asks for them: a thread of ours that waited on our own mount could not be
 * killed.
 */
#pragma once

#include "fuse/server.h"

struct page_collector {
    pid_t pid;
    int done_fd; /* readable once it has finished; -1 if it could not start */
};

struct page_collector kernel_pages_collect(const struct server *server);
/* Once `done_fd` is readable. False if it found no way into the mount. */
bool kernel_pages_were_collected(struct page_collector *collector);
