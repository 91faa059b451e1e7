/* Whoever lists a directory often goes on to its subdirectories, so those are fetched meanwhile. */
#include "fs/internal.h"

enum {
    MAX_FETCHERS = 16
};

struct fetcher {
    struct fs *fs;
    size_t count;
    struct inode *dirs[];
};

static void fetch_directories(void *argument)
{
    struct fetcher *fetcher = argument;
    for (size_t i = 0; i < fetcher->count; i++) {
        inode_lock_shared(fetcher->dirs[i]);
        dir_fetch_ahead(fetcher->dirs[i]);
        inode_unlock(fetcher->dirs[i]);
        inode_put(fetcher->dirs[i]);
    }
    fetcher->fs->directory_fetchers--;
    free(fetcher);
}

void fs_expect_listings(struct fs *fs, struct inode *const *inodes, size_t count)
{
    struct fetcher *fetcher = must_alloc(sizeof(*fetcher) + count * sizeof(*inodes));
    *fetcher = (struct fetcher){.fs = fs};
    for (size_t i = 0; i < count && fs->directory_fetchers < MAX_FETCHERS; i++) {
        if (S_ISDIR(inodes[i]->type) && !as_node(inodes[i])->is_listed) {
            inode_hold(inodes[i]);
            fetcher->dirs[fetcher->count++] = inodes[i];
        }
    }
    if (fetcher->count == 0) {
        free(fetcher);
        return;
    }
    fs->directory_fetchers++;
    fiber_spawn(worker_self(), "fetching directories", fetch_directories, fetcher);
}

void wait_for_directory_fetchers(struct fs *fs)
{
    while (fs->directory_fetchers > 0)
        fiber_sleep(NS_PER_MS);
}
