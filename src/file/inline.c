/* Regular files whose contents are inline. */
#include "inode/inline.h"
#include "file/file.h"
#include "inode/orphan.h"

int file_read_inline(struct inode *inode, uint64_t offset, size_t bytes, read_sink *sink,
                     void *context)
{
    struct cache *cache = inode->volume->cache;
    struct page *contents;
    inode_lock_shared(inode);
    int err = inline_read(inode, &contents);
    inode_unlock(inode);
    if (err)
        return err;
    uint8_t *copy = must_zalloc(bytes);
    if (offset < cache->page_bytes)
        memcpy(copy, contents->data + offset, min_u64(bytes, cache->page_bytes - offset));
    page_put(cache, contents);
    sink(context, &(struct iovec){copy, bytes}, 1);
    free(copy);
    return 0;
}

int file_shrink_inline(struct inode *inode, uint64_t size)
{
    struct cache *cache = inode->volume->cache;
    struct page *contents;
    struct handle handle;
    int err = inline_read(inode, &contents);
    if (!err)
        err = journal_start(inode->volume->journal, XATTR_CREDITS + ORPHAN_CREDITS, &handle);
    if (!err) {
        size_t kept = min_u64(size, cache->page_bytes);
        memset(contents->data + kept, 0, cache->page_bytes - kept);
        inode->size = inode->record.disk_size = size;
        err = inline_write(&handle, inode, contents->data, kept);
        if (!err && inode->record.links > 0)
            err = orphan_remove(&handle, inode);
        err = inode_store_and_stop(&handle, inode, err);
    }
    page_put(cache, contents);
    return err;
}

/* The block is logged, so that no crash finds the data in neither place. */
int file_end_inline(struct inode *inode, bool keeps_contents, enum space_class space_class)
{
    if (!inode_is_inline(inode))
        return 0;
    ASSERT_WHOLE_FILE_LOCKED(inode);
    struct cache *cache = inode->volume->cache;
    struct page *contents;
    struct handle handle;
    int err = inline_read(inode, &contents);
    if (!err)
        err = journal_start(inode->volume->journal, INLINE_END_CREDITS, &handle);
    if (!err) {
        size_t kept = keeps_contents ? min_u64(inode->size, cache->page_bytes) : 0;
        memset(contents->data + kept, 0, cache->page_bytes - kept);
        uint64_t pblk;
        err = inline_end(&handle, inode, space_class, kept ? &pblk : NULL);
        if (!err && kept)
            journal_log_data(&handle, pblk, contents->data);
        if (!err && !keeps_contents) {
            as_file(inode)->was_emptied |= inode->size > 0;
            inode->size = inode->record.disk_size = 0;
        }
        err = inode_store_and_stop(&handle, inode, err);
    }
    page_put(cache, contents);
    return err;
}
