#include "fuse/listing_cache.h"

bool listings_may_be_cached(const struct server *server)
{
    return server->can_skip_opendir && server->options->fs.atime != ATIME_STRICT;
}

/* Every use of a cached listing begins at its first page. Without that, the kernel starts anew. */
void listing_invalidate(struct server *server, struct inode *dir)
{
    if (fs_take_listed(dir))
        fuse_lowlevel_notify_inval_inode(server->session, node_id_of(dir), 0, 1);
}
