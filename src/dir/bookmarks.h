/*
 * A listing's cookie has too few bits for a place between names whose hashes collide. Such a place
 * gets a bookmark, and the cookie holds its number. A volume keeps those that were used last.
 *
 * Each call takes the mutex itself, and none suspends.
 */
#pragma once

#include "base/lists.h"
#include "format/htree_node.h"

#include <pthread.h>

/* A directory of a million names needs about 500. */
#define MAX_BOOKMARKS 16384

/* A place in hash order. With an empty name, it is before all names of that hash. */
struct dir_place {
    struct name_hash hash;
    struct name name;
};

struct bookmarks {
    pthread_mutex_t mutex;
    RB_HEAD(bookmark_tree, bookmark) tree;
    TAILQ_HEAD(, bookmark) by_last_use;
    size_t count;
};

int dir_place_compare(const struct dir_place *a, const struct dir_place *b);

void bookmarks_init(struct bookmarks *bookmarks);
void bookmarks_destroy(struct bookmarks *bookmarks);
/* The number that the place has, or else the first free one, from `least` on. */
uint32_t bookmark_put(struct bookmarks *bookmarks, uint32_t dir_ino, uint32_t least,
                      const struct dir_place *place);
/* The place's name is copied to `text`, of EXT2_NAME_LEN bytes. False if there is no such number.
 */
bool bookmark_get(struct bookmarks *bookmarks, uint32_t dir_ino, uint32_t number,
                  struct dir_place *place, char *text);
