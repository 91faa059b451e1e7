/* Files that are used through the client's page cache, which hides reads and stores from us. */
#include "fs/internal.h"

/* Up to this much is dropped from that cache, so that we learn whether the file is really read. */
#define MAX_DROPPED_BYTES MIB

bool client_may_hide_data(const struct inode *inode)
{
    const struct client_cache *cache = &as_node(inode)->client_cache;
    struct span holes = cache->holes;
    return cache->writers > 0 && holes.end > 0;
}

static void plan_access_time(struct fs *fs, struct inode *inode, struct fs_caching *caching)
{
    struct span pages = as_node(inode)->client_cache.pages;
    if (pages.end == 0 || !atime_would_move(fs, inode))
        return;
    uint64_t bytes = (uint64_t)(pages.end - pages.first) << fs->volume.geometry.block_shift;
    inode_lock_shared(inode);
    bool is_small = min_u64(bytes, inode->size) <= MAX_DROPPED_BYTES;
    inode_unlock(inode);
    if (is_small) {
        caching->keeps_pages = false;
    } else {
        touch_atime(fs, inode);
        caching->has_new_attributes = true;
    }
}

void client_add_writer(struct fs *fs, const struct fs_file *file)
{
    struct client_cache *cache = &as_node(file->inode)->client_cache;
    cache->privileged_writers += file->is_privileged;
    cache->overwriters += file->may_overwrite;
    cache->writers++;
    if (fs->config.client_owns_times) {
        span_widen(&cache->pages, (struct span){0, LBLK_END});
        span_widen(&cache->holes, (struct span){0, LBLK_END});
    }
    fs->client_writers++;
}

void client_remove_writer(struct fs *fs, const struct fs_file *file)
{
    struct client_cache *cache = &as_node(file->inode)->client_cache;
    cache->privileged_writers -= file->is_privileged;
    cache->overwriters -= file->may_overwrite;
    if (--cache->writers == 0)
        page_sums_replace(file->inode, NULL);
    fs->client_writers--;
}

struct fs_caching fs_begin_caching(struct fs *fs, const struct caller *caller, struct fs_file *file,
                                   int flags)
{
    struct inode *inode = file->inode;
    int access = flags & O_ACCMODE;
    struct fs_caching caching = {.keeps_pages = !as_node(inode)->has_wrong_pages};
    if (!caching.keeps_pages && as_node(inode)->client_cache.writers == 0)
        as_node(inode)->has_wrong_pages = false;
    if (access != O_WRONLY && file->updates_atime && caching.keeps_pages)
        plan_access_time(fs, inode, &caching);

    /* A shared mapping takes O_RDWR. The kernel releases a file only after its last page. */
    if (access == O_RDWR || (access == O_WRONLY && fs->config.client_owns_times)) {
        file->may_overwrite = !file->is_guarded && (access == O_RDWR || !(flags & O_APPEND));
        file->dirties_client_pages = true;
        file->is_privileged = caller_space_class(fs, caller) == SPACE_ROOT;
        client_add_writer(fs, file);
        /* So that a store to a hole is announced by a read. */
        caching.keeps_pages &= !fs->config.is_reproducible;
        caching.has_new_attributes |= client_may_hide_data(inode);
        if (file->is_guarded)
            as_node(inode)->has_wrong_pages = true;
    }
    /* Where an append-only file can be mapped all the same, its stores are refused when they come.
     */
    caching.is_uncached = file->is_uncached =
        fs->config.client_has_uncached_files &&
        (file->is_guarded || (access == O_WRONLY && !(flags & O_DIRECT)));
    return caching;
}

bool fs_end_caching(struct fs *fs, struct fs_file *file)
{
    if (!file->dirties_client_pages)
        return false;
    struct inode *inode = file->inode;
    bool was_hiding = client_may_hide_data(inode);
    file->dirties_client_pages = false;
    inode_lock(inode);
    client_remove_writer(fs, file);
    inode_unlock(inode);
    return was_hiding;
}

bool fs_client_may_hold_writes(const struct fs *fs)
{
    return fs->client_writers > 0;
}

void client_may_cache(struct inode *inode, uint64_t offset, uint64_t bytes)
{
    span_widen(&as_node(inode)->client_cache.pages,
               span_of_pages(offset, bytes, inode->volume->geometry.block_shift));
}

void client_may_keep_punched(struct inode *inode, uint64_t offset)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint32_t page_bytes = getpagesize();
    if (geometry->block_bytes < page_bytes && offset % page_bytes != 0 &&
        span_has(as_node(inode)->client_cache.pages, offset >> geometry->block_shift))
        span_widen(&as_node(inode)->client_cache.holes,
                   span_of_pages(offset, 1, geometry->block_shift));
}

static int write_alike_pages(struct fs *fs, struct fs_file *file, const struct file_write *pages,
                             const struct page_verdict *verdict)
{
    struct inode *inode = file->inode;
    int err = verdict->is_forbidden ? -EPERM : append_only_check_pages(fs, inode, pages);
    if (err) {
        note_refused_pages(fs, inode, pages, err);
        return err;
    }
    /* The kernel picks any of the open files for its pages, so the most privileged one counts. */
    struct caller caller = {
        .is_page_cache = true,
        .keeps_times = verdict->keeps_times,
        .is_unprivileged = as_node(inode)->client_cache.privileged_writers == 0,
    };
    ssize_t written = fs_write(fs, &caller, file, pages->offset, pages->data, pages->bytes, 0);
    return written < 0 ? (int)written : 0;
}

int fs_write_pages(struct fs *fs, struct fs_file *file, uint64_t offset, const void *data,
                   size_t bytes)
{
    int result = 0;
    for (size_t done = 0; done < bytes;) {
        struct file_write pages = {
            .offset = offset + done, .data = (const uint8_t *)data + done, .bytes = bytes - done};
        struct page_verdict verdict = page_sums_judge(file->inode, &pages);
        int err = write_alike_pages(fs, file, &pages, &verdict);
        result = result ? result : err;
        done += pages.bytes;
    }
    return result;
}
