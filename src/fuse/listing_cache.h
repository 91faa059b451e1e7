/*
 * Keeps the kernel's cache of listings true. The kernel looks for a change only at the start of a
 * listing that it holds whole. So one reader can complete a stale listing under another, a seek can
 * land in one, and a directory that has moved keeps its old "..".
 */
#pragma once

#include "fuse/server.h"

/* A cached listing moves no access time. */
bool listings_may_be_cached(const struct server *server);
/*
 * Only from a request for which the kernel has locked the inode exclusively: the call waits for the
 * listing's pages. It does nothing to other kinds of inode.
 */
void listing_invalidate(struct server *server, struct inode *dir);
