/* Finding a path to an inode, for messages. It searches directories, so it is slow. */
#include "fs/internal.h"

#include <linux/limits.h>

/* The path grows from the end of `text` towards its start. */
struct path_search {
    uint32_t ino;
    char text[PATH_MAX];
    size_t start;
};

static bool prepend_if_found(void *context, const struct dir_item *item)
{
    struct path_search *search = context;
    if (item->ino != search->ino)
        return true;
    if (item->name.length < search->start) {
        search->start -= item->name.length;
        memcpy(search->text + search->start, item->name.text, item->name.length);
        search->text[--search->start] = '/';
    }
    return false;
}

/* Prepends the name that `*dir_ino` has for the inode, and moves both up a level. */
static bool climb(struct inode_table *table, struct path_search *search, uint32_t *dir_ino)
{
    /* Only one in memory: a directory that has gone since would look like damage. */
    struct inode *dir = inode_find(table, *dir_ino);
    if (!dir)
        return false;
    size_t start = search->start;
    inode_lock_shared(dir);
    if (S_ISDIR(dir->type) && dir->record.links > 0)
        dir_visit_names(dir, prepend_if_found, search);
    inode_unlock(dir);
    search->ino = dir->ino;
    *dir_ino = as_node(dir)->found_in;
    inode_put(dir);
    return search->start < start;
}

char *fs_path_of(struct inode *inode)
{
    struct path_search *search = must_zalloc(sizeof(*search));
    search->ino = inode->ino;
    search->start = sizeof(search->text) - 1;
    uint32_t dir_ino = as_node(inode)->found_in;
    while (search->ino != EXT2_ROOT_INO && climb(inode->table, search, &dir_ino))
        continue;
    char *path = search->ino == EXT2_ROOT_INO ? must_strdup(search->text + search->start) : NULL;
    free(search);
    return path;
}
