/*
 * Seeded, concurrent work. Each actor has files of its own, so their histories are sequential, but
 * all share the directories, the log and a disk that is nearly full.
 */
#pragma once

#include "fs/fs.h"
#include "history.h"
#include "support/test_device.h"

/* Mounts the drive, runs the seed's workload on it, and unmounts. */
int workload_run(struct test_device *drive, unsigned seed, struct fs_config config,
                 struct history *history);
/* Tiny files for mke2fs -d, with which the workload begins if it finds them. */
bool workload_make_old_files(const char *folder);
