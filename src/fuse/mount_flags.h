/* The flags of the kernel's mount that libfuse cannot set, and those that the daemon must obey. */
#pragma once

#include "options/options.h"
#include "source/mount_table.h"

/* The kernel leaves these to a FUSE daemon. */
struct mount_flags {
    enum atime_mode atime;
    bool skips_directory_atime;
    bool syncs_directories;
};

/* On a mount that is not yet served, and which may get another identity. Logs why it fails. */
int mount_flags_set(const struct options *options, struct mount_identity *mount);
/* Of this mount, or else of another of its volume. Changes nothing if the table has neither. */
void mount_flags_read(struct mount_identity mount, struct mount_flags *flags);
