/* SEEK_DATA and SEEK_HOLE. */
#include "file/file.h"
#include "inode/inline.h"

#include <stdio.h>

/* Says whether that block counts as data, and where the blocks with the same answer end. */
static int classify(struct inode *inode, struct span doubtful, uint32_t lblk, bool *is_data,
                    uint32_t *end)
{
    if (span_has(doubtful, lblk)) {
        *is_data = true;
        *end = doubtful.end;
        return 0;
    }
    struct extent run = {0};
    int err = map_lookup(&inode->map, lblk, &run);
    *is_data = run.state == EXTENT_WRITTEN;
    *end = lblk < doubtful.first ? min_u64(extent_end(&run), doubtful.first) : extent_end(&run);
    return err;
}

static int seek_locked(struct inode *inode, struct span doubtful, bool wants_data, uint64_t *offset)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    if (*offset >= inode->size)
        return -ENXIO;
    if (inode_is_inline(inode) && wants_data)
        return 0;
    while (*offset < inode->size && !inode_is_inline(inode)) {
        bool is_data;
        uint32_t end;
        int err = classify(inode, doubtful, *offset >> shift, &is_data, &end);
        if (err || is_data == wants_data)
            return err;
        *offset = (uint64_t)end << shift;
    }
    *offset = inode->size;
    return wants_data ? -ENXIO : 0;
}

int file_seek(struct inode *inode, const struct client_cache *client, int whence, uint64_t *offset)
{
    inode_lock_shared(inode);
    /* After this the map has all the data that we have. */
    writeback_range_locked(inode, 0, LBLK_END);
    struct span doubtful = client->writers > 0 ? client->holes : (struct span){0};
    int err = seek_locked(inode, doubtful, whence == SEEK_DATA, offset);
    inode_unlock(inode);
    return err;
}

int file_measure_run(struct inode *inode, uint64_t offset, struct file_run *run)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    inode_lock_shared(inode);
    *run = (struct file_run){true, min_u64(run->bytes, inode->size - min_u64(inode->size, offset))};
    int err = 0;
    if (run->bytes > 0 && !inode_is_inline(inode)) {
        uint32_t end = min_u64(((offset + run->bytes - 1) >> shift) + 1, LBLK_END);
        writeback_range_locked(inode, offset >> shift, end);
        err = classify(inode, (struct span){0}, offset >> shift, &run->is_data, &end);
        run->bytes = min_u64(run->bytes, ((uint64_t)end << shift) - offset);
    }
    inode_unlock(inode);
    return err;
}
