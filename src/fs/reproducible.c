/*
 * Reproducible images: the volume's bytes follow from the order of the operations alone. Blocks are
 * chosen during an operation, one by one, so it does not matter how the client cuts up a write.
 * What is freed waits in quarantine, and each rest erases that and the log.
 */
#include "alloc/quarantine.h"
#include "base/checksum.h"
#include "fs/internal.h"
#include "inode/inline.h"

#define FORGET_POLL_NS (5 * NS_PER_MS)

enum {
    /* Polls, not time, so that a daemon which was kept from running gets its turn to catch up. */
    QUIET_POLLS = 200,
    /* While no more are unlinked than stayed in use the last time. */
    BRIEF_POLLS = 10,
};

void reproducible_start(struct fs *fs)
{
    quarantine_start(&fs->volume);
    /* Another mount makes other generations, so that its files do not answer to old handles. */
    fs->files.inodes.next_generation =
        crc32c(fs->volume.super->s_mnt_count, &fs->config.epoch_s, sizeof(fs->config.epoch_s));
}

/* One that is still there after all this is really in use. */
static void wait_for_unlinked_files(struct fs *fs)
{
    struct inode_table *table = &fs->files.inodes;
    unsigned fewest = table->unlinked_count;
    unsigned most_polls = fewest > fs->unlinked_in_use ? QUIET_POLLS : BRIEF_POLLS;
    for (unsigned polls = 0; fewest > 0 && polls < most_polls; polls++) {
        fiber_sleep(FORGET_POLL_NS);
        unsigned count = table->unlinked_count;
        if (count < fewest || table->deletions > 0)
            polls = 0;
        fewest = min_u64(fewest, count);
    }
    fs->unlinked_in_use = fewest;
}

/*
 * A write reserves more than it needs, and how much depends on its length. So the first failure
 * only returns that, and it takes a second in a row to show that the volume has run out.
 */
bool reproducible_make_room(struct fs *fs, unsigned tries)
{
    if (tries == 1)
        return fs_sync(fs) == 0;
    if (tries > 2)
        return false;
    wait_for_unlinked_files(fs);
    return fs_sync(fs) == 0 && quarantine_release(&fs->volume) == 0;
}

/* Sets `*offset` to the first byte in [*offset, end) that has no written block, or to `end`. */
static int find_hole(struct inode *inode, uint64_t *offset, uint64_t end)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    struct extent run = {.state = EXTENT_WRITTEN};
    int err = 0;
    while (!err && *offset < end && !(err = map_lookup(&inode->map, *offset >> shift, &run)) &&
           run.state == EXTENT_WRITTEN)
        *offset = (uint64_t)extent_end(&run) << shift;
    *offset = min_u64(*offset, end);
    return err;
}

static int fill_holes_locked(struct inode *inode, uint64_t offset, uint64_t end,
                             enum space_class space_class)
{
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    int err = writeback_range_locked(inode, 0, LBLK_END);
    end = min_u64(end, inode->size);
    uint8_t *zeros = must_zalloc(block_bytes);
    while (!err && !(err = find_hole(inode, &offset, end)) && offset < end) {
        offset -= offset % block_bytes;
        struct file_write write = {.offset = offset,
                                   .data = zeros,
                                   .bytes = min_u64(block_bytes, inode->size - offset),
                                   .space_class = space_class};
        err = file_write(inode, &write);
        offset += block_bytes;
    }
    free(zeros);
    int write_err = writeback_range_locked(inode, 0, LBLK_END);
    return err ? err : write_err;
}

/* A failure is left for the store, if there is to be one. */
void reproducible_prepare_for_stores(struct fs *fs, struct fs_file *file, uint64_t offset,
                                     size_t bytes)
{
    struct inode *inode = file->inode;
    uint64_t hole = offset;
    inode_lock_shared(inode);
    uint64_t end = min_u64(offset + bytes, inode->size);
    bool is_needed = inode_is_inline(inode) || (find_hole(inode, &hole, end) == 0 && hole < end);
    inode_unlock(inode);
    if (!is_needed || fs_is_read_only(fs) || fs_wake(fs) != 0)
        return;
    enum space_class space_class = file->is_privileged ? SPACE_ROOT : SPACE_USER;
    unsigned tries = 0;
    int err;
    do {
        struct range_lock lock;
        range_lock_whole(&lock, inode);
        inode_lock(inode);
        err = has_flags(inode, EXT2_IMMUTABLE_FL) ? -EPERM
                                                  : file_end_inline(inode, true, space_class);
        if (!err)
            err = fill_holes_locked(inode, offset, end, space_class);
        inode_unlock(inode);
        range_unlock(&lock);
    } while (fs_should_retry(fs, err, &tries));
    fs_end_change(fs, 0);
}
