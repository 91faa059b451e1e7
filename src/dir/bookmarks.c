#include "dir/bookmarks.h"

struct bookmark {
    RB_ENTRY(bookmark) node;
    TAILQ_ENTRY(bookmark) link;
    uint64_t key; /* the directory, then the number */
    struct dir_place place;
    char text[];
};

static int compare_keys(const struct bookmark *a, const struct bookmark *b)
{
    return compare_u64(a->key, b->key);
}

RB_DEFINE(bookmark_tree, bookmark, node, compare_keys)

int dir_place_compare(const struct dir_place *a, const struct dir_place *b)
{
    if (a->hash.major != b->hash.major)
        return compare_u64(a->hash.major, b->hash.major);
    if (a->hash.minor != b->hash.minor)
        return compare_u64(a->hash.minor, b->hash.minor);
    if (a->name.length != b->name.length)
        return compare_u64(a->name.length, b->name.length);
    return memcmp(a->name.text, b->name.text, a->name.length);
}

void bookmarks_init(struct bookmarks *bookmarks)
{
    *bookmarks = (struct bookmarks){.mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&bookmarks->by_last_use);
}

void bookmarks_destroy(struct bookmarks *bookmarks)
{
    struct bookmark *bookmark;
    struct bookmark *next;
    TAILQ_FOREACH_SAFE(bookmark, &bookmarks->by_last_use, link, next)
    free(bookmark);
}

static struct dir_place copy_place(const struct dir_place *place, char *text)
{
    memcpy(text, place->name.text, place->name.length);
    return (struct dir_place){place->hash, {text, place->name.length}};
}

static struct bookmark *find(struct bookmarks *bookmarks, uint64_t key)
{
    return RB_FIND(bookmark_tree, &bookmarks->tree, &(struct bookmark){.key = key});
}

static void note_use(struct bookmarks *bookmarks, struct bookmark *bookmark)
{
    TAILQ_REMOVE(&bookmarks->by_last_use, bookmark, link);
    TAILQ_INSERT_TAIL(&bookmarks->by_last_use, bookmark, link);
}

static void drop_oldest(struct bookmarks *bookmarks)
{
    struct bookmark *oldest = TAILQ_FIRST(&bookmarks->by_last_use);
    TAILQ_REMOVE(&bookmarks->by_last_use, oldest, link);
    RB_REMOVE(bookmark_tree, &bookmarks->tree, oldest);
    bookmarks->count--;
    free(oldest);
}

static void add(struct bookmarks *bookmarks, uint64_t key, const struct dir_place *place)
{
    if (bookmarks->count == MAX_BOOKMARKS)
        drop_oldest(bookmarks);
    struct bookmark *bookmark = must_alloc(sizeof(*bookmark) + place->name.length);
    bookmark->key = key;
    bookmark->place = copy_place(place, bookmark->text);
    RB_INSERT(bookmark_tree, &bookmarks->tree, bookmark);
    TAILQ_INSERT_TAIL(&bookmarks->by_last_use, bookmark, link);
    bookmarks->count++;
}

uint32_t bookmark_put(struct bookmarks *bookmarks, uint32_t dir_ino, uint32_t least,
                      const struct dir_place *place)
{
    uint64_t key = join_halves(least, dir_ino);
    pthread_mutex_lock(&bookmarks->mutex);
    struct bookmark *bookmark = find(bookmarks, key);
    while (bookmark && bookmark->key == key && dir_place_compare(&bookmark->place, place) != 0) {
        bookmark = RB_NEXT(bookmark_tree, &bookmarks->tree, bookmark);
        key++;
    }
    if (bookmark && bookmark->key == key)
        note_use(bookmarks, bookmark);
    else
        add(bookmarks, key, place);
    pthread_mutex_unlock(&bookmarks->mutex);
    return (uint32_t)key;
}

bool bookmark_get(struct bookmarks *bookmarks, uint32_t dir_ino, uint32_t number,
                  struct dir_place *place, char *text)
{
    pthread_mutex_lock(&bookmarks->mutex);
    struct bookmark *bookmark = find(bookmarks, join_halves(number, dir_ino));
    if (bookmark) {
        note_use(bookmarks, bookmark);
        *place = copy_place(&bookmark->place, text);
    }
    pthread_mutex_unlock(&bookmarks->mutex);
    return bookmark;
}
