/* What sysfs says about block devices and their relatives. Paths are PATH_MAX bytes. */
#pragma once

#include "base/util.h"

#include <limits.h>
#include <sys/stat.h>

enum {
    SYSFS_SECTOR_BYTES = 512
};

bool sysfs_is_partition(int block_fd);
int sysfs_partition_start(int block_fd, uint64_t *sector);
/* A queue limit of the whole disk, or `fallback`. */
uint64_t sysfs_queue_number(int block_fd, const char *name, uint64_t fallback);
/* Whether such a setting reads `text`, or `fallback`. */
bool sysfs_queue_says(int block_fd, const char *name, const char *text, bool fallback);

/* For a setting that is read again and again, by a process that can open nothing by then. */
int sysfs_queue_open(int block_fd, const char *name);
uint64_t sysfs_setting_number(int setting_fd, uint64_t fallback);
bool sysfs_setting_says(int setting_fd, const char *text, bool fallback);

/* Of a FUSE mount, by its st_dev. It takes root, and does nothing otherwise. */
void sysfs_set_readahead(dev_t mount, bool is_fuseblk, unsigned kib);

/* /dev/ngXnY for a namespace's block device or partition. False for any other device. */
bool sysfs_ng_sibling(int block_fd, char *path);
/* /dev/nvmeXnY for a namespace's character device. False for any other device. */
bool sysfs_block_sibling(dev_t ng_device, char *path);

/* The file behind a loop device, or behind the loop device of a partition. */
bool sysfs_loop_backing_file(int block_fd, char *path);
/* Calls `visit` with each loop device on `image`, until it returns an error. */
int sysfs_each_loop_on(const struct stat *image, int (*visit)(void *context, const char *path),
                       void *context);
