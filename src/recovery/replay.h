/*
 * Replay of Linux's fast commits. It is ours because e2fsck 1.47.0's loses files.
 *
 * The records are applied by the ordinary code, on one fiber and so without locks, while an overlay
 * keeps all writes from the device. What the overlay then holds goes to the log as one transaction,
 * which takes their place. A failure or a power cut before that leaves them as they were.
 */
#pragma once

#include "inode/inode.h"

/* Afterwards the volume must be opened again, and unless it is read-only, its log replayed. */
int fast_commits_replay(struct inode_table *inodes, struct journal *journal,
                        const struct fast_commits *commits);
