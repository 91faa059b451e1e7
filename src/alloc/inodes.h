/* The inode allocator: files stay near their directory, and top-level directories spread out. */
#pragma once

#include "alloc/volume.h"

/* Both bitmaps and a descriptor block. */
#define INODE_ALLOC_CREDITS 3

struct inode_grant {
    uint32_t ino;
    bool is_block_unused; /* its block of the inode table has never held an inode */
    uint32_t skipped;     /* the slots just before it that never have */
};

/* The free ones, without those under a damaged bitmap. */
uint32_t inode_numbers_usable(const struct volume *volume);
int inode_number_allocate(struct handle *handle, struct volume *volume, uint32_t parent_ino,
                          bool is_directory, struct inode_grant *grant);
int inode_number_free(struct handle *handle, struct volume *volume, uint32_t ino,
                      bool is_directory);

/* For a replay, where Linux has chosen the number. */
int inode_number_is_used(struct volume *volume, uint32_t ino, bool *is_used);
int inode_number_claim(struct handle *handle, struct volume *volume, uint32_t ino,
                       bool is_directory, struct inode_grant *grant);
