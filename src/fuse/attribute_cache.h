/*
 * Keeps the kernel's cache of attributes true. The kernel caches an answer only when the thread
 * that asked runs again, which may be after another thread's change. Most changes do not make it
 * discard such a late answer, so it would stand until attr_timeout. An invalidation from us does.
 */
#pragma once

#include "fuse/server.h"

/* The attributes for the reply to the current request. */
struct stat attributes_show(struct server *server, struct inode *inode);
/* After a change that the kernel knows of, and before the reply: discards late answers. */
void attributes_changed(struct server *server, struct inode *inode);
/* After a change that the kernel does not expect. */
void attributes_invalidate(struct server *server, struct inode *inode);
