/* The superblock at the edges of a mount: probing it, and the writes that go past the journal. */
#include "base/log.h"
#include "fs/internal.h"

/* Holds the superblock, and is a multiple of every sector size that we accept. */
#define PROBE_BYTES (4 * KIB)

static int check_superblock(struct device *device, struct fs_verdict *verdict)
{
    const struct ext2_super_block *super = &verdict->super;
    struct geometry *geometry = &verdict->geometry;
    const char *path = device->path;
    if (!superblock_has_magic(super))
        return log_failure(-EINVAL,
                           "%s is not an ext4 volume; check the path, or make one with "
                           "mke2fs -t ext4",
                           path);
    /* A power cut can tear the kernel's write of it. Replay mends that, and we look again. */
    bool may_be_torn = super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER;
    const char *problem = may_be_torn || superblock_checksum_ok(super) ? NULL : BAD_CHECKSUM;
    int err = problem ? 0 : check_features(device, verdict);
    if (err)
        return err;
    if (!problem)
        problem = superblock_parse(super, geometry);
    if (problem)
        return log_failure(problem_errno(problem), "%s: the superblock is damaged (%s); run e2fsck",
                           path, problem);

    if (geometry->block_bytes < device->lba_bytes)
        return log_failure(-EINVAL,
                           "%s has %" PRIu32 "-byte blocks, smaller than the device's %" PRIu32
                           "-byte LBA; make it with mke2fs -b %" PRIu32,
                           path, geometry->block_bytes, device->lba_bytes, device->lba_bytes);
    if (geometry->block_count > device->size_bytes >> geometry->block_shift)
        return log_failure(-EINVAL,
                           "%s is shorter than its superblock says (%" PRIu64 " of %" PRIu64
                           " bytes); copy it again in full",
                           path, device->size_bytes,
                           geometry->block_count << geometry->block_shift);
    return 0;
}

int fs_probe(struct device *device, struct fs_verdict *verdict)
{
    uint8_t *start = memset(must_alloc_aligned(PROBE_BYTES, PROBE_BYTES), 0, PROBE_BYTES);
    size_t bytes = min_u64(PROBE_BYTES, device->size_bytes / KIB * KIB);
    int err = device_read(device, 0, start, bytes);
    *verdict = (struct fs_verdict){.super = *(struct ext2_super_block *)(start + SUPERBLOCK_AT)};
    free(start);
    if (!err)
        err = check_superblock(device, verdict);
    verdict->needs_replay = verdict->geometry.has_journal &&
                            (verdict->super.s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER);
    return err;
}

static int write_block(struct fs *fs, uint8_t *block)
{
    const struct geometry *geometry = &fs->volume.geometry;
    superblock_seal(geometry, superblock_in(geometry, block));
    return device_write_fua(fs->device, superblock_pblk(geometry) << geometry->block_shift, block,
                            geometry->block_bytes);
}

static void stamp(uint32_t *low, uint8_t *high)
{
    int64_t now = wall_clock().tv_sec;
    *low = now;
    *high = now >> 32;
}

void superblock_note_error(const struct geometry *geometry, struct ext2_super_block *super)
{
    super->s_state |= EXT2_ERROR_FS;
    if (super->s_error_count++ == 0)
        stamp(&super->s_first_error_time, &super->s_first_error_time_hi);
    stamp(&super->s_last_error_time, &super->s_last_error_time_hi);
    superblock_seal(geometry, super);
}

/* The buffer keeps the mark from now on, so every committed copy of it has it too. */
int superblock_mark_mounted(struct fs *fs)
{
    struct ext2_super_block *super = fs->volume.super;
    fs->was_valid = super->s_state & EXT2_VALID_FS;
    if (fs->volume.geometry.has_journal)
        super->s_feature_incompat |= EXT3_FEATURE_INCOMPAT_RECOVER;
    else
        super->s_state &= ~EXT2_VALID_FS;
    super->s_mnt_count++;
    stamp(&super->s_mtime, &super->s_mtime_hi);
    return write_block(fs, fs->volume.super_buffer->data);
}

/* True if that changed them. */
static bool store_free_counts(struct volume *volume)
{
    struct ext2_super_block *super = volume->super;
    uint64_t free_blocks = space_report(volume).free_blocks;
    bool differs = super->s_free_blocks_count != (uint32_t)free_blocks ||
                   super->s_free_inodes_count != volume->free_inodes;
    super->s_free_blocks_count = free_blocks;
    if (volume->geometry.has_64bit)
        super->s_free_blocks_hi = free_blocks >> 32;
    super->s_free_inodes_count = volume->free_inodes;
    return differs;
}

void superblock_update_counts(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    struct handle handle;
    if (journal_start(fs->journal, 1, &handle) != 0)
        return;
    lock_exclusive(&volume->super_lock, RANK_ORPHANS);
    if (store_free_counts(volume)) {
        superblock_seal(&volume->geometry, volume->super);
        journal_dirty(&handle, volume->super_buffer);
    }
    unlock(&volume->super_lock, RANK_ORPHANS);
    journal_stop(&handle, 0);
}

int superblock_mark_clean(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    struct ext2_super_block *super = volume->super;
    store_free_counts(volume);
    super->s_feature_incompat &= ~EXT3_FEATURE_INCOMPAT_RECOVER;
    super->s_state |= fs->was_valid ? EXT2_VALID_FS : 0;
    stamp(&super->s_wtime, &super->s_wtime_hi);
    return write_block(fs, volume->super_buffer->data);
}

/* From the disk, since the buffer may hold changes that never committed. */
int superblock_mark_failed(struct fs *fs)
{
    const struct geometry *geometry = &fs->volume.geometry;
    uint8_t *block = must_alloc_aligned(geometry->block_bytes, geometry->block_bytes);
    int err = device_read(fs->device, superblock_pblk(geometry) << geometry->block_shift, block,
                          geometry->block_bytes);
    if (!err && superblock_checksum_ok(superblock_in(geometry, block))) {
        superblock_note_error(geometry, superblock_in(geometry, block));
        err = write_block(fs, block);
    }
    free(block);
    return err;
}
