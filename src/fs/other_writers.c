/*
 * Noticing that another program has written to the volume. A false alarm would make a healthy mount
 * read-only, so only a difference in the contents counts, and never the image's times alone.
 */
#include "fs/internal.h"
#include "lbio_uring/lbio.h"
#include "source/claim.h"

enum {
    BUFFERS_PER_BATCH = 64
};

static void stop_writing(struct fs *fs)
{
    fs->device->has_other_writer = true;
    journal_abort(fs->journal, "another program has mounted or changed the volume");
}

void other_writer_check(struct fs *fs)
{
    bool may_have_one = fs->device->is_image && !fs->device->has_other_writer &&
                        !(fs->rest.has_lease && claim_lease_is_intact(fs->device));
    if (may_have_one && !superblock_is_as_we_left_it(fs, false))
        stop_writing(fs);
}

/* The bitmap of an uninitialised group is made up, whatever its block holds. */
static bool mirrors_the_disk(struct volume *volume, struct page *buffer)
{
    if (!page_wait_loaded(buffer) || buffer->is_new)
        return false;
    enum block_kind kind = buffer->kind >> 32;
    if (kind != KIND_BLOCK_BITMAP && kind != KIND_INODE_BITMAP)
        return true;
    uint16_t flag = kind == KIND_BLOCK_BITMAP ? EXT2_BG_BLOCK_UNINIT : EXT2_BG_INODE_UNINIT;
    return !(group_snapshot(volume, (uint32_t)buffer->kind).flags & flag);
}

/* What cannot be read proves nothing. */
static bool batch_differs(struct fs *fs, struct page *const *buffers, size_t count, uint8_t *found)
{
    size_t bytes = fs->cache->page_bytes;
    struct io_batch batch;
    io_batch_begin(&batch, fs->device, IO_READ);
    for (size_t i = 0; i < count; i++)
        io_batch_add(&batch, buffers[i]->index * bytes, found + i * bytes, bytes);
    if (io_batch_wait(&batch) != 0)
        return false;
    for (size_t i = 0; i < count; i++)
        if (mirrors_the_disk(&fs->volume, buffers[i]) &&
            memcmp(buffers[i]->data, found + i * bytes, bytes) != 0)
            return true;
    return false;
}

/* The descriptors are always among the buffers, so any allocation shows. */
static bool buffers_differ(struct fs *fs)
{
    struct cache *cache = fs->cache;
    uint8_t *found =
        must_alloc_aligned(cache->page_bytes, (size_t)BUFFERS_PER_BATCH * cache->page_bytes);
    size_t count;
    struct page **buffers = pages_snapshot(cache, &cache->metadata, &count);
    bool differ = false;
    for (size_t done = 0; !differ && done < count; done += BUFFERS_PER_BATCH)
        differ = batch_differs(fs, buffers + done, min_u64(BUFFERS_PER_BATCH, count - done), found);
    pages_put(cache, buffers, count);
    free(buffers);
    free(found);
    return differ;
}

/* An inode can stay in memory for longer than its buffer. */
static bool inodes_differ(struct fs *fs)
{
    size_t count;
    struct inode **inodes = inode_table_snapshot(&fs->files.inodes, &count);
    bool differ = false;
    for (size_t i = 0; i < count; i++) {
        differ = differ || inode_differs_from_slot(inodes[i]);
        inode_put(inodes[i]);
    }
    free(inodes);
    return differ;
}

bool image_has_changed_since(struct fs *fs, const struct image_stamp *before)
{
    if (!fs->device->is_image)
        return false;
    const struct geometry *geometry = &fs->volume.geometry;
    struct image_stamp now = image_stamp_take(fs->device);
    if (image_stamp_rules_out_writes(before, &now))
        return false;
    uint64_t end = fs->device->start_bytes + (geometry->block_count << geometry->block_shift);
    return (now.is_known && now.size_bytes < end) || buffers_differ(fs) || inodes_differ(fs);
}

void other_writer_note_rest(struct fs *fs)
{
    /* Someone who waits for the lease may write within the same tick of the host's clock. */
    bool is_awaited = fs->rest.has_lease && !claim_lease_is_intact(fs->device);
    bool can_vouch = fs->device->is_image && !is_awaited;
    fs->rest.stamp = can_vouch ? image_stamp_take(fs->device) : (struct image_stamp){0};
}

void other_writer_check_after_rest(struct fs *fs)
{
    if (!superblock_is_as_we_left_it(fs, true) || image_has_changed_since(fs, &fs->rest.stamp))
        stop_writing(fs);
}
