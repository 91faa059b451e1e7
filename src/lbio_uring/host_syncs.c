#include "lbio_uring/host_syncs.h"

void host_sync_begin(struct lbio *request)
{
    bool syncs =
        request->op == IO_WRITE_FUA || request->op == IO_FLUSH || request->op == IO_FLUSH_RANGE;
    request->is_host_sync = syncs && device_is_cached_image(request->device);
    if (!request->is_host_sync)
        return;
    struct host_syncs *all = &request->device->host_syncs;
    pthread_mutex_lock(&all->mutex);
    request->sync.began_at = ++all->clock;
    LIST_INSERT_HEAD(&all->in_flight, request, sync.link);
    pthread_mutex_unlock(&all->mutex);
}

/*
 * With the mutex held. Syncs of the request's own batch do not count: they share its result anyway.
 */
static int outcome(const struct host_syncs *all, const struct lbio *request)
{
    if (all->last_failure_at > request->sync.began_at)
        return -EIO;
    const struct lbio *other;
    LIST_FOREACH (other, &all->in_flight, sync.link)
        if (other->batch != request->batch && other->sync.began_at < request->sync.ended_at)
            return -EINPROGRESS;
    return 0;
}

int host_sync_end(struct lbio *request, int error)
{
    struct host_syncs *all = &request->device->host_syncs;
    pthread_mutex_lock(&all->mutex);
    LIST_REMOVE(request, sync.link);
    request->sync.ended_at = ++all->clock;
    if (error) {
        all->last_failure_at = all->clock;
        /* The page may have been one that a later flush is to cover. */
        request->device->flush_error = -EIO;
    }
    waitq_wake_all(&all->one_ended);
    int result = outcome(all, request);
    pthread_mutex_unlock(&all->mutex);
    return result;
}

int host_sync_await_others(struct lbio *request)
{
    struct host_syncs *all = &request->device->host_syncs;
    pthread_mutex_lock(&all->mutex);
    int result;
    while ((result = outcome(all, request)) == -EINPROGRESS)
        waitq_wait(&all->one_ended, &all->mutex, "other syncs of the image");
    pthread_mutex_unlock(&all->mutex);
    return result;
}
