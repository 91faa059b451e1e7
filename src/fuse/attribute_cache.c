#include "fuse/attribute_cache.h"

/* An inode's tag is the thread that has asked for its attributes since they last changed, or: */
#define NO_THREAD 0
#define ANY_THREAD UINT32_MAX

/* A thread outside our PID namespace has no id. */
static uint32_t asking_thread(void)
{
    uint32_t thread = current_request()->thread;
    return thread ? thread : ANY_THREAD;
}

struct stat attributes_show(struct server *server, struct inode *inode)
{
    /* Noted first, so that a change is either in the answer or finds the note. */
    uint32_t thread = asking_thread();
    uint32_t earlier = NO_THREAD;
    if (!atomic_compare_exchange_strong(fs_client_tag(inode), &earlier, thread) &&
        earlier != thread)
        *fs_client_tag(inode) = ANY_THREAD;
    struct stat attributes;
    fs_getattr(inode, &attributes);
    owner_guard_show(&server->owner_guard, &attributes);
    return attributes;
}

void attributes_changed(struct server *server, struct inode *inode)
{
    /* A thread has taken its own answers by now, so one that works alone pays nothing. */
    uint32_t shown_to = atomic_exchange(fs_client_tag(inode), NO_THREAD);
    if (shown_to == ANY_THREAD || (shown_to != NO_THREAD && shown_to != asking_thread()))
        attributes_invalidate(server, inode);
}

/* An invalidation of attributes alone takes none of the locks that the caller holds. */
void attributes_invalidate(struct server *server, struct inode *inode)
{
    fuse_lowlevel_notify_inval_inode(server->session, node_id_of(inode), -1, 0);
}
