/*
 * Short inodes. Old tools leave too little of a slot to the extra fields, which hold nanoseconds
 * and the years after 2038. As in Linux, such an inode is expanded when it is next changed.
 */
#pragma once

#include "inode/inode.h"

/*
 * Call it before setting a time, with the inode locked exclusively and no handle. It may move
 * xattrs to a block. Where they have nowhere to go the inode stays short, and its times are
 * clamped.
 */
void inode_expand(struct inode *inode, enum space_class space_class);
