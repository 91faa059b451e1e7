/* Getting freed space back: for a writer who has run out, and for the device. */
#include "alloc/discard.h"
#include "fs/internal.h"

/* How long after an unlink the kernel's FORGET, which frees the space, may still be on its way. */
#define FORGET_WINDOW_NS (200 * NS_PER_MS)
#define FORGET_WAIT_NS (5 * NS_PER_MS)

enum {
    SPACE_RETRIES = 4
};

/* True if there may have been any deletions. */
static bool wait_for_deletions(struct fs *fs)
{
    bool expects_forget = monotonic_ns() - fs->files.inodes.last_unlink_ns < FORGET_WINDOW_NS;
    if (expects_forget)
        fiber_sleep(FORGET_WAIT_NS);
    return inode_table_wait_for_deletions(&fs->files.inodes) || expects_forget;
}

void fs_discard_freed(struct fs *fs)
{
    if (fs->config.discards && fs->device->can_discard && !fs->config.is_reproducible)
        discard_freed_blocks(&fs->volume);
}

void discarder_main(void *argument)
{
    struct fs *fs = argument;
    while (service_wait(&fs->discarder, NO_DEADLINE))
        if (!fs_is_read_only(fs) && fs_keep_awake(fs)) {
            fs_discard_freed(fs);
            fs_allow_rest(fs);
        }
}

int fs_trim(struct fs *fs, uint64_t first_byte, uint64_t bytes, uint64_t least_bytes,
            uint64_t *trimmed_bytes)
{
    const struct geometry *geometry = &fs->volume.geometry;
    uint64_t volume_bytes = geometry->block_count << geometry->block_shift;
    if (fs_is_read_only(fs))
        return -EROFS;
    if (!fs->device->can_discard)
        return -EOPNOTSUPP;
    if (first_byte >= volume_bytes || bytes < geometry->block_bytes)
        return -EINVAL;
    /* So that what was just deleted counts. */
    wait_for_deletions(fs);
    int err = fs_wake(fs);
    if (err)
        return err;
    err = fs_sync(fs);
    struct block_range range = {div_round_up(first_byte, geometry->block_bytes),
                                (first_byte + min_u64(bytes, volume_bytes)) >>
                                    geometry->block_shift};
    uint64_t blocks = 0;
    if (!err)
        err = discard_free_blocks(&fs->volume, range,
                                  div_round_up(least_bytes, geometry->block_bytes), &blocks);
    *trimmed_bytes = blocks << geometry->block_shift;
    return fs_end_change(fs, err);
}

bool fs_should_retry(struct fs *fs, int error, unsigned *tries)
{
    if ((error != -ENOSPC && error != -EDQUOT) || ++*tries > SPACE_RETRIES)
        return false;
    if (fs->config.is_reproducible)
        return reproducible_make_room(fs, *tries);
    bool had_deletions = wait_for_deletions(fs);
    if (space_report(&fs->volume).can_reclaim)
        return fs_sync(fs) == 0;
    /* Another fiber may have reclaimed space between our failure and now. */
    return had_deletions || *tries == 1;
}
