/* The blocks of directories and symlinks, which are metadata and go through the journal. */
#pragma once

#include "inode/inode.h"

#define CONTENTS_ADD_CREDITS (MAP_STEP_CREDITS + 1)

/* A hole, or a block past the end, is damage. */
int contents_read(struct inode *inode, uint32_t lblk, const struct buffer_type *type,
                  struct page **buffer);
/* Allocates a block and returns it zeroed. The caller journals it, and stores the inode. */
int contents_add(struct handle *handle, struct inode *inode, uint32_t lblk, enum block_kind kind,
                 enum space_class space_class, struct page **buffer);

/* For an inode that was created with the target's length as its size. */
int symlink_write(struct handle *handle, struct inode *inode, const char *target,
                  enum space_class space_class);
/* A terminated copy, to free(). */
int symlink_read(struct inode *inode, char **target);
