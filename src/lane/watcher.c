/* Finding requests on lanes, and answering them. A client may write anything there at any time. */
#include "base/counters.h"
#include "lane/internal.h"

#include <sched.h>

struct delivery {
    struct lane *lane;
    size_t bytes;
    bool is_whole;
};

/* The end of a file is left to the kernel, which has its own idea of the size. */
static void deliver(void *context, const struct iovec *pieces, size_t count)
{
    struct delivery *delivery = context;
    uint8_t *next = delivery->lane->data;
    for (size_t i = 0; i < count; i++)
        next = mempcpy(next, pieces[i].iov_base, pieces[i].iov_len);
    delivery->is_whole = next == delivery->lane->data + delivery->bytes;
}

static enum lane_state read_for(struct lane_end *end)
{
    struct lanes *lanes = end->watcher->lanes;
    struct lane *lane = end->handover.memory;
    struct fs_token token = {lane->token_number, lane->token_secret};
    struct delivery delivery = {.lane = lane, .bytes = lane->bytes};
    uint64_t offset = lane->offset;
    if (delivery.bytes == 0 || delivery.bytes > LANE_MAX_BYTES || offset > INT64_MAX)
        return LANE_DECLINED;
    struct carried_read read = {.offset = offset, .bytes = delivery.bytes};
    int err = fs_read_by_token(lanes->fs, token, offset, read.bytes, deliver, &delivery, &read.ino);
    if (err || !delivery.is_whole)
        return err == -EBADF ? LANE_BAD_TOKEN : LANE_DECLINED;
    read.needed_device = fiber_self()->request_began_ns == 0;
    atomic_store_explicit(&lane->advice, history_advise(lanes->history, &read, &end->eagerness),
                          memory_order_relaxed);
    COUNT(lane_reads, 1);
    COUNT(lane_read_bytes, delivery.bytes);
    return LANE_DELIVERED;
}

static void announce(struct lane *lane, enum lane_state answer)
{
    lane->state = answer;
    if (lane->client_sleeps)
        lane_futex(lane, FUTEX_WAKE, 1, NULL);
}

static void serve(void *argument)
{
    struct lane_end *end = argument;
    struct lane *lane = end->handover.memory;
    struct fiber *fiber = fiber_self();
    fiber->submit_latency = LATENCY_READ_SUBMIT;
    uint64_t start_ns = fiber->request_began_ns = monotonic_ns();
    enum lane_state answer = read_for(end);
    watcher_watch(end);
    COUNT(lane_declined, answer != LANE_DELIVERED);
    announce(lane, answer);
    latency_record(LATENCY_READ, monotonic_ns() - start_ns);
    end->is_serving = false;
    end->watcher->reads--;
}

static bool take_request(struct lane_end *end)
{
    _Atomic uint32_t *state = &end->handover.memory->state;
    if (end->is_serving || end->watcher->is_stopped || *state != LANE_ASKED ||
        !atomic_compare_exchange_strong(state, &(uint32_t){LANE_ASKED}, LANE_TAKEN))
        return false;
    end->is_serving = true;
    end->watcher->reads++;
    fiber_spawn(end->watcher->worker, "a read on a lane", serve, end);
    return true;
}

void watcher_watch(struct lane_end *end)
{
    struct watcher *watcher = end->watcher;
    worker_add_poller(&watcher->poller);
    end->was_used = true;
    end->handover.memory->wants_watching = false;
    worker_linger();
    if (end->is_watched)
        return;
    LIST_INSERT_HEAD(&watcher->watched, end, watched_link);
    end->is_watched = true;
    end->handover.memory->is_watched = true;
}

static void unwatch(struct lane_end *end)
{
    if (end->is_watched)
        LIST_REMOVE(end, watched_link);
    end->is_watched = false;
    end->handover.memory->is_watched = false;
}

static void watch_the_wanted(struct watcher *watcher)
{
    pthread_mutex_lock(&watcher->lanes->mutex);
    struct lane_end *end;
    LIST_FOREACH (end, &watcher->lanes->all, all_link)
        if (end->watcher == watcher && end->handover.memory->wants_watching)
            watcher_watch(end);
    pthread_mutex_unlock(&watcher->lanes->mutex);
}

static bool is_hot(struct poller *poller)
{
    return !LIST_EMPTY(&CONTAINER_OF(poller, struct watcher, poller)->watched);
}

static bool poll_lanes(struct poller *poller)
{
    struct watcher *watcher = CONTAINER_OF(poller, struct watcher, poller);
    bool has_found = watcher->is_wanted && atomic_exchange(&watcher->is_wanted, false);
    if (has_found)
        watch_the_wanted(watcher);
    struct lane_end *end;
    LIST_FOREACH (end, &watcher->watched, watched_link)
        has_found |= take_request(end);
    if (has_found || watcher->lanes->mode != LANE_BUSY || !is_hot(poller))
        return has_found;
    sched_yield();
    return true;
}

static void before_sleep(struct poller *poller)
{
    struct watcher *watcher = CONTAINER_OF(poller, struct watcher, poller);
    struct lane_end *end;
    while ((end = LIST_FIRST(&watcher->watched))) {
        unwatch(end);
        if (take_request(end))
            worker_nudge(watcher->worker);
    }
}

void watcher_init(struct watcher *watcher, struct lanes *lanes, struct worker *worker)
{
    watcher->poller =
        (struct poller){.poll = poll_lanes, .is_hot = is_hot, .before_sleep = before_sleep};
    watcher->lanes = lanes;
    watcher->worker = worker;
}

void watcher_close(struct lane_end *end)
{
    unwatch(end);
    announce(end->handover.memory, LANE_CLOSED);
}

void watcher_stop(struct watcher *watcher)
{
    watcher->is_stopped = true;
    while (watcher->reads > 0)
        fiber_sleep(NS_PER_MS);
    worker_remove_poller(&watcher->poller);
}
