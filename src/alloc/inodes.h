/* The inode allocator: files stay near their directory, and top-level directories spread out. */
#pragma once

#include "alloc/volume.h"

/* Both bitmaps and a descriptor block. */
#define INODE_ALLOC_CREDITS 3

struct inode_grant {
    uint32_t ino;
    bool is_block_unused; /* its block of the inode table has never held an inode */
    uint32_t skipped;     /* the slots just before it that have never been used */
};

/* Counts the free numbers, without those under a damaged bitmap. */
uint32_t inode_numbers_usable(const struct volume *volume);
int inode_number_allocate(struct handle *handle, struct volume *volume, uint32_t parent_ino,
                          bool is_directory, struct inode_grant *grant);
int inode_number_free(struct handle *handle, struct volume *volume, uint32_t ino,
                      bool is_directory);

/* As for blocks: shows the number as free on the disk, while it stays in use. */
int inode_number_disown(struct handle *handle, struct volume *volume, uint32_t ino,
                        bool is_directory);
/* Not for a directory. */
int inode_number_reown(struct handle *handle, struct volume *volume, uint32_t ino);
void inode_number_free_disowned(struct volume *volume, uint32_t ino);
/* For the quarantine. */
void inode_number_end_hold(struct volume *volume, uint32_t ino);

/* For a replay, where Linux has chosen the number. */
int inode_number_is_used(struct volume *volume, uint32_t ino, bool *is_used);
int inode_number_claim(struct handle *handle, struct volume *volume, uint32_t ino,
                       bool is_directory, struct inode_grant *grant);
