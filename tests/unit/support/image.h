/* An ext4 image in memory that e2fsprogs can work on as well. */
#pragma once

#include "base/util.h"

enum {
    OUTPUT_BYTES = 4096
};

struct image {
    int fd;
    char path[64];
    uint8_t *bytes;
    size_t size;
};

void image_create(struct image *image, size_t size);
void image_destroy(struct image *image);

/*
 * Runs a command, given as words with single spaces between, with the image as its last argument.
 * Returns its exit status, and shows its output if that is above `quiet_up_to`.
 */
int image_run(const struct image *image, const char *command, int quiet_up_to);
/* The same, with the start of its output in `output`. */
int image_run_quietly(const struct image *image, const char *command, char output[OUTPUT_BYTES]);
/* As ext4, unless the options have -t. */
void image_format(struct image *image, const char *mke2fs_options);
/* e2fsck's exit status, without repairs. */
int image_check(const struct image *image);
