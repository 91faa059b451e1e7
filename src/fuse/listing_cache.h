/*
 * Keeps the kernel's cache of listings true. Left to itself, Linux gets these wrong:
 * - It looks for a change only at the start of a listing that it holds whole. So one reader can
 *   complete a stale listing under another, and a seek can land in one.
 * - A directory that has moved keeps its old "..".
 * - If a listing fills its last page exactly, a reader whose place is not in it is told that it has
 *   come to the end. So we follow how the pages fill, and let no such listing be kept.
 */
#pragma once

#include "fuse/server.h"

/* One reply. */
struct listing_reply {
    struct inode *dir;
    uint64_t cookie;   /* after its last entry so far */
    uint64_t progress; /* of the kernel's cache */
};

struct listing_reply listing_begin_reply(struct inode *dir, uint64_t cookie);
void listing_add_entry(struct listing_reply *reply, const struct dir_item *item);
/* Before the reply is sent. It may suspend. */
void listing_end_reply(struct server *server, const struct listing_reply *reply, bool is_empty);
/*
 * Only from a request for which the kernel has locked the inode exclusively, since the call waits
 * for the listing's pages. It does nothing to other kinds of inode.
 */
void listing_invalidate(struct server *server, struct inode *dir);
