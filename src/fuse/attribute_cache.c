#include "fuse/attribute_cache.h"

/* Values of an inode's `shown_to` that are no thread's id. */
#define NO_THREAD 0
#define ANY_THREAD UINT32_MAX

/* A thread outside our PID namespace has no id. */
static uint32_t asking_thread(void)
{
    uint32_t thread = current_request()->thread;
    return thread ? thread : ANY_THREAD;
}

struct stat attributes_show(const struct server *server, struct inode *inode)
{
    /* Noted first, so that a change is either in the answer or finds the note. */
    uint32_t thread = asking_thread();
    uint32_t earlier = NO_THREAD;
    if (!atomic_compare_exchange_strong(&inode->shown_to, &earlier, thread) && earlier != thread)
        inode->shown_to = ANY_THREAD;
    struct stat attributes;
    fs_getattr(inode, &attributes);
    owners_show(&server->options->owners, &attributes);
    return attributes;
}

void attributes_changed(struct server *server, struct inode *inode)
{
    /* A thread has taken its own answers by now, so one that works alone pays nothing. */
    uint32_t shown_to = atomic_exchange(&inode->shown_to, NO_THREAD);
    if (shown_to == ANY_THREAD || (shown_to != NO_THREAD && shown_to != asking_thread()))
        attributes_invalidate(server, inode);
}

/* An invalidation of attributes alone takes none of the locks that the caller holds. */
void attributes_invalidate(struct server *server, struct inode *inode)
{
    fuse_ino_t node = inode == fs_root(server->fs) ? FUSE_ROOT_ID : (uintptr_t)inode;
    fuse_lowlevel_notify_inval_inode(server->session, node, -1, 0);
}
