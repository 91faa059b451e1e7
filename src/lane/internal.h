/* What the files of this folder share. */
#pragma once

#include "lane/handover.h"
#include "lane/history.h"
#include "lane/lanes.h"
#include "sched/service.h"

/* The daemon's side of one lane. Private to its watcher's worker, except where noted. */
struct lane_end {
    struct handover handover;
    struct watcher *watcher;
    uid_t uid;
    LIST_ENTRY(lane_end) all_link; /* under the mutex of `lanes` */
    LIST_ENTRY(lane_end) watched_link;
    unsigned eagerness;
    bool is_watched;
    bool is_serving;
    bool was_used; /* since the reaper last came by */
};

/* One worker's share of the lanes. */
struct watcher {
    struct poller poller;
    struct lanes *lanes;
    struct worker *worker;
    struct service reaper;
    unsigned lane_count; /* under the mutex of `lanes` */
    atomic_bool is_wanted;
    LIST_HEAD(, lane_end) watched;
    unsigned reads; /* in progress */
    bool is_stopped;
};

struct lanes {
    struct sched *sched;
    struct fs *fs;
    enum lane_mode mode;
    uint64_t id;
    struct watcher *watchers;
    struct history *history;
    atomic_uint count;
    pthread_mutex_t mutex;
    LIST_HEAD(, lane_end) all;
};

/* watcher.c. But for the first, call these on the watcher's worker. */
void watcher_init(struct watcher *watcher, struct lanes *lanes, struct worker *worker);
void watcher_watch(struct lane_end *end);
/* Takes no more requests on it, and wakes its client. It must not be serving one. */
void watcher_close(struct lane_end *end);
void watcher_stop(struct watcher *watcher);
