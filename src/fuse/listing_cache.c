#include "fuse/listing_cache.h"

#include <linux/fuse.h>
#include <unistd.h>

/* Progress is 0, or this bit, the bytes in the last page, and above them the cookie that is next.
 */
#define IS_LISTED 1
#define FILL_SHIFT 1
#define COOKIE_SHIFT 20
#define DROP_POLL_NS (20 * NS_PER_US)

static size_t last_page_bytes(uint64_t progress)
{
    return progress % (1U << COOKIE_SHIFT) >> FILL_SHIFT;
}

struct listing_reply listing_begin_reply(struct inode *dir, uint64_t cookie)
{
    return (struct listing_reply){dir, cookie, *fs_client_listing(dir) | IS_LISTED};
}

/* As the kernel does: it keeps only the entry that is next, and none spans two pages. */
void listing_add_entry(struct listing_reply *reply, const struct dir_item *item)
{
    if (reply->cookie == reply->progress >> COOKIE_SHIFT) {
        size_t bytes = FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET + item->name.length);
        size_t fill = last_page_bytes(reply->progress) + bytes;
        fill = fill > (size_t)getpagesize() ? bytes : fill;
        reply->progress = item->next_cookie << COOKIE_SHIFT | fill << FILL_SHIFT | IS_LISTED;
    }
    reply->cookie = item->next_cookie;
}

struct first_page {
    struct fuse_session *session;
    uint64_t node;
};

/* Every use of a cached listing begins there. Without that page, the kernel starts anew. */
static void *drop(void *argument)
{
    const struct first_page *page = argument;
    fuse_lowlevel_notify_inval_inode(page->session, page->node, 0, 1);
    return NULL;
}

/* Another reader may hold the page, while it waits for this worker to serve a fault. */
static void drop_on_another_thread(struct first_page *page)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, drop, page) != 0) {
        drop(page);
        return;
    }
    while (pthread_tryjoin_np(thread, NULL) == EBUSY)
        fiber_sleep(DROP_POLL_NS);
}

void listing_end_reply(struct server *server, const struct listing_reply *reply, bool is_empty)
{
    if (!server->caches_listings)
        return;
    *fs_client_listing(reply->dir) = reply->progress;
    bool is_safe = reply->cookie == reply->progress >> COOKIE_SHIFT &&
                   last_page_bytes(reply->progress) != (size_t)getpagesize();
    if (is_empty && !is_safe)
        drop_on_another_thread(&(struct first_page){server->session, node_id_of(reply->dir)});
}

void listing_invalidate(struct server *server, struct inode *dir)
{
    _Atomic uint64_t *progress = fs_client_listing(dir);
    if (*progress != 0 && atomic_exchange(progress, 0) != 0)
        drop(&(struct first_page){server->session, node_id_of(dir)});
}
