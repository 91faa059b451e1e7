/*
 * Showing the daemon that this thread has its image open. The mark is the thread's id, in a word of
 * the notes that it names as its pending robust futex. So Linux takes the id out if it is killed.
 */
#pragma once

#include "client.h"

/* One thread's. It starts as zeros. */
struct image_mark {
    uint32_t thread;
    struct robust_list_head *robust_list; /* the C library's */
    struct robust_list *former_pending;
    _Atomic uint32_t *word;
};

/* Under a shield, until it is cleared. -EAGAIN if it may work next time. */
int image_mark_set(struct image_mark *mark, const struct mount *mount);
void image_mark_clear(struct image_mark *mark);
