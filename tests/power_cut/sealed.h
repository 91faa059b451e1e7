/* Verity files and an encrypted folder, which aiosfs can only remove. e2fsck judges the outcome. */
#pragma once

#include "fs/fs.h"
#include "support/image.h"

/* The volume must have extents and both features, and no checksums. */
void sealed_make(struct image *image);
/* A file of that kind, or else their folder. Does nothing once that has gone. */
int sealed_remove_one(struct fs *fs, bool is_encrypted);
