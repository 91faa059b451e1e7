/* The superblock at the edges of a mount: the reads and writes that go past the journal. */
#include "fs/internal.h"

static int write_block(struct fs *fs, uint8_t *block)
{
    const struct geometry *geometry = &fs->volume.geometry;
    superblock_seal(geometry, superblock_in(geometry, block));
    return device_write_fua(fs->device, superblock_pblk(geometry) << geometry->block_shift, block,
                            geometry->block_bytes);
}

static void stamp(struct timespec time, uint32_t *low, uint8_t *high)
{
    *low = time.tv_sec;
    *high = time.tv_sec >> 32;
}

void superblock_note_error(const struct geometry *geometry, struct ext2_super_block *super)
{
    super->s_state |= EXT2_ERROR_FS;
    if (super->s_error_count++ == 0)
        stamp(wall_clock(), &super->s_first_error_time, &super->s_first_error_time_hi);
    stamp(wall_clock(), &super->s_last_error_time, &super->s_last_error_time_hi);
    superblock_seal(geometry, super);
}

int superblock_mark_mounted(struct fs *fs)
{
    struct ext2_super_block *super = fs->volume.super;
    fs->was_valid = super->s_state & EXT2_VALID_FS;
    super->s_mnt_count++;
    /* Else Linux, whose `char` may be of the other kind, would miss names that we index. */
    const struct geometry *geometry = &fs->volume.geometry;
    if (geometry->has_dir_index && !(super->s_flags & EXT2_FLAGS_SIGNED_HASH))
        super->s_flags |=
            geometry->hash_is_unsigned ? EXT2_FLAGS_UNSIGNED_HASH : EXT2_FLAGS_SIGNED_HASH;
    stamp(volume_clock(&fs->volume), &super->s_mtime, &super->s_mtime_hi);
    return superblock_mark_in_use(fs);
}

/* The buffer keeps the mark from now on, so every committed copy of it has it too. */
int superblock_mark_in_use(struct fs *fs)
{
    struct ext2_super_block *super = fs->volume.super;
    if (fs->volume.geometry.has_journal)
        super->s_feature_incompat |= EXT3_FEATURE_INCOMPAT_RECOVER;
    else
        super->s_state &= ~EXT2_VALID_FS;
    return write_block(fs, fs->volume.super_buffer->data);
}

static void store_free_counts(struct volume *volume)
{
    uint64_t free_blocks = 0;
    uint32_t free_inodes = 0;
    for (uint32_t number = 0; number < volume->geometry.group_count; number++) {
        struct group_record group = group_snapshot(volume, number);
        free_blocks += (uint64_t)group.free_clusters << volume->geometry.cluster_shift;
        free_inodes += group.free_inodes;
    }
    volume->super->s_free_blocks_count = free_blocks;
    if (volume->geometry.has_64bit)
        volume->super->s_free_blocks_hi = free_blocks >> 32;
    volume->super->s_free_inodes_count = free_inodes;
}

int superblock_mark_clean(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    struct ext2_super_block *super = volume->super;
    /* A check for other writers must not take the new time for one of theirs. */
    lock_exclusive(&volume->super_lock, RANK_ORPHANS);
    uint32_t former_wtime = super->s_wtime;
    store_free_counts(volume);
    super->s_feature_incompat &= ~EXT3_FEATURE_INCOMPAT_RECOVER;
    super->s_state |= fs->was_valid ? EXT2_VALID_FS : 0;
    stamp(volume_clock(volume), &super->s_wtime, &super->s_wtime_hi);
    int err = write_block(fs, volume->super_buffer->data);
    if (err)
        super->s_wtime = former_wtime;
    unlock(&volume->super_lock, RANK_ORPHANS);
    return err;
}

/* Free the block whatever the result. */
static int read_block(struct fs *fs, uint8_t **block)
{
    const struct geometry *geometry = &fs->volume.geometry;
    *block = must_alloc_aligned(geometry->block_bytes, geometry->block_bytes);
    return device_read_stored(fs->device, superblock_pblk(geometry) << geometry->block_shift,
                              *block, geometry->block_bytes);
}

/* From the disk, since the buffer may hold changes that never committed. */
int superblock_mark_failed(struct fs *fs)
{
    const struct geometry *geometry = &fs->volume.geometry;
    uint8_t *block;
    int err = read_block(fs, &block);
    if (!err && superblock_checksum_ok(superblock_in(geometry, block))) {
        superblock_note_error(geometry, superblock_in(geometry, block));
        err = write_block(fs, block);
    }
    free(block);
    return err;
}

bool superblock_is_as_we_found_it(struct fs *fs)
{
    const struct ext2_super_block *first = &fs->as_found.super;
    uint8_t *block;
    bool is_same = read_block(fs, &block) == 0 &&
                   memcmp(superblock_in(&fs->volume.geometry, block), first, sizeof(*first)) == 0;
    free(block);
    return is_same;
}

/* A mount, a check or mke2fs changes one of these, and no transaction of ours does. */
static bool has_same_visits(const struct ext2_super_block *a, const struct ext2_super_block *b)
{
    return a->s_mnt_count == b->s_mnt_count && a->s_mtime == b->s_mtime &&
           a->s_wtime == b->s_wtime && a->s_lastcheck == b->s_lastcheck &&
           a->s_kbytes_written == b->s_kbytes_written &&
           memcmp(a->s_uuid, b->s_uuid, sizeof(a->s_uuid)) == 0;
}

int superblock_check_unvisited(struct fs *fs)
{
    uint8_t *block;
    int err = read_block(fs, &block);
    if (!err && !has_same_visits(superblock_in(&fs->volume.geometry, block), fs->volume.super))
        err = log_failure(-ESTALE, "%s: another program has just mounted or changed the volume",
                          fs->device->path);
    free(block);
    return err;
}

bool superblock_is_as_we_left_it(struct fs *fs, bool was_resting)
{
    const struct ext2_super_block *ours = fs->volume.super;
    uint8_t *block;
    lock_shared(&fs->volume.super_lock, RANK_ORPHANS);
    int err = read_block(fs, &block);
    const struct ext2_super_block *found = superblock_in(&fs->volume.geometry, block);
    if (err)
        journal_abort(fs->journal, "the superblock could not be read");
    bool is_same = err || (was_resting ? memcmp(found, ours, sizeof(*ours)) == 0
                                       : has_same_visits(found, ours));
    unlock(&fs->volume.super_lock, RANK_ORPHANS);
    free(block);
    return is_same;
}
