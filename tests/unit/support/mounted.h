/* A fresh volume on the test drive, driven through fs.h without FUSE. */
#pragma once

#include "fs/internal.h"
#include "image.h"
#include "task.h"
#include "test_device.h"

#define BLOCK (4 * KIB)
/* What tests write to files, so that their data stands out in the trace. */
#define FILLER 0x5a

struct mounted {
    struct image image;
    struct test_device *drive;
    struct fs_config config;
    struct fs *fs;
};

extern const struct caller ROOT;

bool is_data_write(const struct command *command);
bool is_one_write_commit(const struct command *command);

/* For cmocka. The teardown unmounts, and fails unless e2fsck is content. */
int mounted_setup(void **state);
int mounted_teardown(void **state);
#define mounted_test(name) cmocka_unit_test_setup_teardown(name, mounted_setup, mounted_teardown)

/* Mounts again with `config`, which leaves every cache cold. */
void remount(struct mounted *mounted);
/* Mends the drive, and remounts; the unmount must report a failure. */
void expect_unclean_unmount(struct mounted *mounted);
/* Opens a file in the root for reading and writing, and makes it if need be. */
struct fs_file *open_file(struct mounted *mounted, const char *name);
void write_bytes(struct mounted *mounted, struct fs_file *file, uint64_t offset, size_t bytes,
                 uint8_t value);
/* The bytes read, or an error. */
ssize_t read_into(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes,
                  uint8_t *buffer);
/* The same with O_DIRECT, into a buffer that is aligned to a block. */
ssize_t read_directly(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes,
                      uint8_t *buffer);
/* Whatever is needed again must then come from the drive, or from the journal. */
void evict_everything(struct fs *fs);
