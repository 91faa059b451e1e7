/* Who gets a lane, on which worker, and for how long. */
#include "base/counters.h"
#include "lane/internal.h"

/* A lane that was not used for this long is closed, so a client need not say that it has ended. */
#define IDLE_NS NS_PER_S

enum {
    MAX_LANES = 256,
    MAX_LANES_OF_USER = 64,
    /* Every worker that has a lane spins, so the first ones are filled before the next is used. */
    LANES_FOR_WORKER = 4,
};

static struct watcher *choose_watcher(struct lanes *lanes)
{
    struct watcher *best = lanes->watchers;
    for (unsigned i = 1; i < lanes->sched->config.workers; i++)
        if (best->lane_count >= LANES_FOR_WORKER &&
            lanes->watchers[i].lane_count < best->lane_count)
            best = &lanes->watchers[i];
    return best;
}

static bool may_have_another(const struct lanes *lanes, uid_t uid)
{
    unsigned own = 0;
    const struct lane_end *end;
    LIST_FOREACH (end, &lanes->all, all_link)
        own += end->uid == uid;
    return own < MAX_LANES_OF_USER && lanes->count < MAX_LANES;
}

/* Returns how many of this watcher's lanes are left. */
static unsigned close_idle_lanes(struct watcher *watcher, bool closes_all)
{
    struct lanes *lanes = watcher->lanes;
    struct lane_end *end;
    struct lane_end *next;
    pthread_mutex_lock(&lanes->mutex);
    LIST_FOREACH_SAFE(end, &lanes->all, all_link, next)
    {
        if (end->watcher != watcher)
            continue;
        bool was_used = end->was_used || end->is_serving;
        end->was_used = false;
        if (!closes_all && (was_used || handover_is_pending(&end->handover)))
            continue;
        watcher_close(end);
        handover_end(&end->handover);
        LIST_REMOVE(end, all_link);
        watcher->lane_count--;
        lanes->count--;
        free(end);
    }
    unsigned left = watcher->lane_count;
    pthread_mutex_unlock(&lanes->mutex);
    return left;
}

static void reaper_main(void *argument)
{
    struct watcher *watcher = argument;
    uint64_t due_ns = NO_DEADLINE;
    while (service_wait(&watcher->reaper, due_ns)) {
        uint64_t now_ns = monotonic_ns();
        if (now_ns >= due_ns)
            due_ns = close_idle_lanes(watcher, false) > 0 ? now_ns + IDLE_NS : NO_DEADLINE;
        else if (due_ns == NO_DEADLINE)
            due_ns = now_ns + IDLE_NS;
    }
}

struct lanes *lanes_create(struct sched *sched, struct fs *fs, enum lane_mode mode)
{
    struct lanes *lanes = must_alloc(sizeof(*lanes));
    *lanes = (struct lanes){
        .sched = sched,
        .fs = fs,
        .mode = mode,
        .id = (uint64_t)random_u32() << 32 | random_u32() | 1,
        .watchers = must_zalloc(sched->config.workers * sizeof(struct watcher)),
        .history = must_zalloc(sizeof(struct history)),
    };
    for (unsigned i = 0; i < sched->config.workers; i++)
        watcher_init(&lanes->watchers[i], lanes, &sched->workers[i]);
    return lanes;
}

static int end_watcher(void *argument)
{
    struct watcher *watcher = argument;
    service_stop(&watcher->reaper);
    watcher_stop(watcher);
    close_idle_lanes(watcher, true);
    return 0;
}

void lanes_destroy(struct lanes *lanes)
{
    for (unsigned i = 0; i < lanes->sched->config.workers; i++)
        sched_call(lanes->sched, i, end_watcher, &lanes->watchers[i]);
    free(lanes->history);
    free(lanes->watchers);
    free(lanes);
}

int lanes_issue_token(struct lanes *lanes, struct fs_file *file, struct lane_token *token)
{
    struct fs_token issued = {0};
    uint32_t ino = 0;
    int err =
        lanes->mode == LANE_OFF ? -EOPNOTSUPP : fs_issue_token(lanes->fs, file, &issued, &ino);
    *token = (struct lane_token){lanes->id, issued.number, issued.secret, ino};
    return err;
}

struct admission {
    struct watcher *watcher;
    uid_t uid;
    struct lane_join *join;
};

static int admit(void *argument)
{
    const struct admission *admission = argument;
    struct watcher *watcher = admission->watcher;
    struct lanes *lanes = watcher->lanes;
    struct lane_end *end = must_alloc(sizeof(*end));
    *end = (struct lane_end){.watcher = watcher, .uid = admission->uid};
    pthread_mutex_lock(&lanes->mutex);
    int err = may_have_another(lanes, end->uid) ? handover_begin(&end->handover, admission->join)
                                                : -EDQUOT;
    if (!err) {
        LIST_INSERT_HEAD(&lanes->all, end, all_link);
        watcher->lane_count++;
        lanes->count++;
    }
    pthread_mutex_unlock(&lanes->mutex);
    if (err) {
        free(end);
        return err;
    }
    if (!watcher->reaper.run)
        service_start(&watcher->reaper, watcher->worker, "the lane reaper", reaper_main, watcher);
    service_kick(&watcher->reaper);
    watcher_watch(end);
    COUNT(lane_joins, 1);
    return 0;
}

int lanes_join(struct lanes *lanes, uid_t uid, struct lane_join *join)
{
    if (lanes->mode == LANE_OFF || join->version != LANE_VERSION)
        return -EOPNOTSUPP;
    pthread_mutex_lock(&lanes->mutex);
    struct admission admission = {choose_watcher(lanes), uid, join};
    pthread_mutex_unlock(&lanes->mutex);
    return sched_call(lanes->sched, admission.watcher->worker->index, admit, &admission);
}

void lanes_note_ordinary_read(struct lanes *lanes)
{
    if (lanes->count == 0)
        return;
    pthread_mutex_lock(&lanes->mutex);
    struct lane_end *end;
    LIST_FOREACH (end, &lanes->all, all_link)
        if (end->handover.memory->wants_watching &&
            !atomic_exchange(&end->watcher->is_wanted, true))
            worker_nudge(end->watcher->worker);
    pthread_mutex_unlock(&lanes->mutex);
}

bool lanes_are_watched_here(const struct lanes *lanes)
{
    return !LIST_EMPTY(&lanes->watchers[worker_self()->index].watched);
}
