/*
 * Ghosts: inodes that have lost their last name but are still in use. The disk shows a ghost as
 * deleted, and only memory keeps its number and its blocks from being handed out. So a crash leaves
 * nothing to clean up, and a ghost's end changes nothing on the disk.
 *
 * An inode that is too large or too damaged to become a ghost in one step becomes an orphan
 * instead, as do all under quota or ea_inode. A ghost that has grown too large to be named in one
 * step becomes an orphan first.
 */
#pragma once

#include "inode/inode.h"

/* What it takes to move an inode's blocks into or out of the bitmaps. */
struct holdings {
    struct map_blocks blocks;
    unsigned credits; /* for the handle that does so */
    int error;        /* why that cannot be done, or 0; -EFBIG if it is too much for one handle */
};

/* These need the inode locked exclusively from the survey on. Free the holdings either way. */
void holdings_survey(struct inode *inode, struct holdings *holdings);
void holdings_free(struct holdings *holdings);

/* For an inode that has no links: makes it a ghost, or else an orphan. */
int ghost_make(struct handle *handle, struct inode *inode, const struct holdings *holdings);
/* For an inode that is getting a name: undoes ghost_make(). The caller stores it. */
int ghost_revive(struct handle *handle, struct inode *inode, const struct holdings *holdings);
/*
 * For a regular file whose survey gave -EFBIG. It becomes an empty orphan, and then takes its data
 * back into a new map, over as many transactions as that needs. Hold no handle. After a failure it
 * is still a ghost, or else the journal is aborted; either way it can be read.
 */
int ghost_make_orphan(struct inode *inode, const struct holdings *holdings);
/* At a ghost's last inode_put(), which may come while the volume rests. */
void ghost_release(struct inode *inode);
