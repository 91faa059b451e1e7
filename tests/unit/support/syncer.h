/* An fsync on a fiber of its own, so that a test can look at it half way. */
#pragma once

#include "mounted.h"

struct syncer {
    struct mounted *mounted;
    struct fs_file *file;
    struct task task;
};

void start_sync(struct syncer *syncer, struct mounted *mounted, struct fs_file *file);
/* One block that is synced, and a second that is only written. */
struct fs_file *file_with_an_append(struct mounted *mounted, const char *name);
