/*
 * Orphans: inodes that a mount after a crash must delete, or finish truncating.
 *
 * We record them on the superblock's list even where the volume has an orphan file. The kernel and
 * e2fsck read both, and the file only spares the kernel a contended lock.
 */
#pragma once

#include "inode/inode.h"

/* Both do nothing if the inode is already as asked, or is a ghost. */
int orphan_add(struct handle *handle, struct inode *inode);
int orphan_remove(struct handle *handle, struct inode *inode);
/* For an inode that leaves memory while an error keeps it on the list. Aborts the journal. */
void orphan_abandon(struct inode *inode);

bool orphans_exist(struct inode_table *table);

/* At mount: takes a reference to every orphan on disk. They are then on `table->orphans`. */
int orphans_load(struct inode_table *table);
/* Forgets the orphans, and leaves the list on disk as it is. The references stay. */
void orphans_unload(struct inode_table *table);
