/* Link counts, which follow the names. Every inode that is passed is locked exclusively. */
#pragma once

#include "dir/dir.h"
#include "inode/ghost.h"

void count_subdirectory(struct inode *dir, int change);
/* Before the handle for drop_link(), which needs the holdings' credits. */
void survey_if_last_link(struct inode *inode, struct holdings *holdings);
/* Takes one name from the inode and stores it. Losing its last name makes it a ghost. */
int drop_link(struct handle *handle, struct inode *inode, const struct holdings *holdings);
/* Removes the name, and drops its link, under a handle of its own. */
int remove_link(struct dir_spot *spot, struct inode *victim);
/* Stores a new inode, as a ghost unless it got a name. Returns `result` or its own failure. */
int node_finish(struct handle *handle, struct inode *inode, bool has_name, int result);
