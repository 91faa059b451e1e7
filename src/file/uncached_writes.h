/*
 * Recent writes that went past the client's cache, and that none of its pages shows yet.
 *
 * The kernel drops the pages before such a write and again after it. A page that is mapped in
 * between lacks the write, and if it is stored to, its writeback would undo that. So writeback
 * skips these ranges. Only the latest few matter, since the write is still in progress then.
 *
 * Each call needs its range of the file locked, and does not suspend.
 */
#pragma once

#include "file/state.h"
#include "lbio_uring/device.h"

struct uncached_writes *uncached_writes_create(void);
void uncached_writes_add(struct inode *inode, uint64_t offset, uint64_t bytes);
/* The client is about to get pages that have all of this range. */
void uncached_writes_forget(struct inode *inode, uint64_t offset, uint64_t bytes);
/* The first part of the range that such a write covers. Without one, the range's empty end. */
struct byte_range uncached_writes_find(struct inode *inode, uint64_t offset, uint64_t bytes);
