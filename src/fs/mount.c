/* Mounting, with recovery, and unmounting. */
#include "base/counters.h"
#include "base/log.h"
#include "fs/fast_commit.h"
#include "lbio_uring/overlay.h"

/* The preloaded maps may take this part of the cache's size, on top of it. */
#define PRELOAD_SHARE 16

struct fs_config fs_default_config(void)
{
    return (struct fs_config){
        .cache = {.bytes = 128 * MIB,
                  .use_pool = true,
                  .use_fixed_buffers = true,
                  .lazy_insert = true},
        .commit_interval_s = 5,
        .preload = true,
    };
}

static int list_extents(struct inode *file, struct extent **extents, size_t *count)
{
    const struct geometry *geometry = &file->volume->geometry;
    uint64_t blocks = file->size >> geometry->block_shift;
    if (!S_ISREG(file->type) || blocks == 0 || blocks > min_u64(geometry->block_count, INT32_MAX))
        return inode_damaged(file, "it cannot be a journal");
    size_t capacity = 0;
    struct extent run;
    for (uint32_t lblk = 0; lblk < blocks; lblk += run.length) {
        int err = map_lookup(&file->map, lblk, &run);
        if (err)
            return err;
        if (run.state == EXTENT_HOLE)
            return inode_damaged(file, "the journal has a hole");
        *extents = grow_array(*extents, &capacity, *count + 1, sizeof(run));
        (*extents)[(*count)++] = run;
    }
    return 0;
}

static int map_journal(struct fs *fs, struct extent **extents, size_t *count)
{
    struct inode *file;
    int err = inode_get(&fs->inodes, fs->volume.super->s_journal_inum, INODE_OF_VOLUME, &file);
    if (err)
        return err;
    err = list_extents(file, extents, count);
    inode_put(file);
    return err ? err : zones_add_journal(&fs->volume, *extents, *count);
}

static int open_journal(struct fs *fs)
{
    const struct geometry *geometry = &fs->volume.geometry;
    struct extent *extents = NULL;
    size_t count = 0;
    int err = geometry->has_journal ? map_journal(fs, &extents, &count) : 0;
    struct journal_layout layout = {extents, count, geometry->block_bytes, geometry->block_count};
    if (!err)
        err = journal_open(fs->device, &layout, &fs->journal);
    free(extents);
    return err;
}

static int check_verdict(const struct fs *fs, const struct fs_verdict *verdict)
{
    const char *path = fs->device->path;
    if (fs->device->read_only || fs->only_looks)
        return 0;
    if (*verdict->read_only_features)
        return log_failure(-EROFS, "%s uses %s, which aiosfs cannot write; mount with -o ro", path,
                           verdict->read_only_features);
    if (verdict->needs_replay && fs->config.skips_replay)
        return log_failure(-EROFS, "%s has a journal to replay; with norecovery, mount with -o ro",
                           path);
    if (!verdict->geometry.has_journal && fs->config.data_mode == DATA_JOURNAL)
        return log_failure(
            -EINVAL, "%s has no journal; leave out data=journal, or add one with tune2fs -j", path);
    return 0;
}

static int open_volume(struct fs *fs)
{
    struct fs_verdict verdict;
    int err = fs_probe(fs->device, &verdict);
    if (!err)
        err = check_verdict(fs, &verdict);
    if (!err && !fs->cache) {
        struct cache_config config = fs->config.cache;
        config.bytes = min_u64(config.bytes, max_u64(fs->device->size_bytes, 8 * MIB));
        err = cache_create(fs->device, verdict.geometry.block_bytes, &config, &fs->cache);
    }
    if (err)
        return err;
    if (verdict.geometry.block_bytes != fs->cache->page_bytes)
        return log_failure(-EUCLEAN, "%s: the journal's superblock copy is damaged; run e2fsck",
                           fs->device->path);
    inode_table_init(&fs->inodes, &fs->volume);
    fs->inodes.ignores_acls = fs->config.ignores_acls;
    err = volume_open(&fs->volume, fs->cache, &verdict.geometry);
    return err ? err : open_journal(fs);
}

static void close_volume(struct fs *fs)
{
    inode_table_destroy(&fs->inodes);
    if (fs->journal)
        journal_close(fs->journal);
    fs->journal = NULL;
    volume_close(&fs->volume);
}

/* Whatever we have read may be out of date now. */
static int reopen_volume(struct fs *fs)
{
    close_volume(fs);
    return open_volume(fs);
}

static int replay_log(struct fs *fs, struct fast_commits *fast)
{
    int err = journal_replay(fs->journal, fast);
    return err ? err : reopen_volume(fs);
}

/* After the log, which may hold a good copy, and before any change, which would seal the damage. */
static int check_superblock(struct fs *fs)
{
    return superblock_checksum_ok(fs->volume.super)
               ? 0
               : volume_damaged(&fs->volume, BAD_CHECKSUM, "the superblock");
}

static int replay_fast_commits(struct fs *fs, const struct fast_commits *fast)
{
    int err = check_superblock(fs);
    if (!err)
        err = fast_commits_replay(fs, fast);
    if (!err)
        err = reopen_volume(fs);
    if (err || fs->device->read_only)
        return err;
    struct fast_commits stale = {0};
    err = replay_log(fs, &stale);
    free(stale.blocks);
    return err;
}

static int recover(struct fs *fs)
{
    if (!journal_needs_replay(fs->journal) || (fs->config.skips_replay && fs->device->read_only))
        return 0;
    if (!(fs->volume.super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER))
        return log_failure(-EUCLEAN,
                           "%s is damaged (it is marked clean, but its journal is not "
                           "empty); run e2fsck",
                           fs->device->path);
    if (fs->device->read_only)
        fs->device->overlay = overlay_create();
    struct fast_commits fast = {0};
    int err = replay_log(fs, &fast);
    if (!err && fast.block_count > 0)
        err = replay_fast_commits(fs, &fast);
    free(fast.blocks);
    return err;
}

static int open_root(struct fs *fs)
{
    int err = check_superblock(fs);
    if (!err)
        err = inode_get(&fs->inodes, EXT2_ROOT_INO, INODE_BY_NAME, &fs->root);
    if (!err && !S_ISDIR(fs->root->type))
        err = inode_damaged(fs->root, "the root is not a directory");
    return err;
}

static int finish_truncation(struct fs *fs, struct inode *inode)
{
    if (S_ISREG(inode->type))
        return file_truncate(&fs->flusher, inode, inode->size);
    struct handle handle;
    int err = journal_start(fs->journal, ORPHAN_CREDITS, &handle);
    return err ? err : journal_stop(&handle, orphan_remove(&handle, inode));
}

/* Each orphan on the list has a reference of ours, and the last put deletes the unlinked. */
static int clean_orphans(struct fs *fs)
{
    int err = orphans_load(&fs->inodes);
    /* On failure the rest of the list must stay on disk as it is, for e2fsck. */
    if (err)
        journal_abort(fs->journal, "the orphans cannot be read");
    struct inode *inode;
    while ((inode = TAILQ_FIRST(&fs->inodes.orphans))) {
        if (!err && inode->record.links > 0) {
            inode_lock(inode);
            err = finish_truncation(fs, inode);
            inode_unlock(inode);
        }
        if (inode->record.links > 0)
            orphan_abandon(inode);
        inode_put(inode);
        COUNT(orphans_cleaned, !err);
    }
    if (err || fs_is_read_only(fs))
        return err ? err : -EUCLEAN;

    struct ext2_super_block *super = fs->volume.super;
    if (super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT) {
        struct handle handle;
        err = journal_start(fs->journal, 1, &handle);
        if (err)
            return err;
        super->s_feature_ro_compat &= ~EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT;
        superblock_seal(&fs->volume.geometry, super);
        journal_dirty(&handle, fs->volume.super_buffer);
        journal_stop(&handle, 0);
    }
    return fs_sync(fs);
}

static void on_commit(void *context, tid_t tid)
{
    blocks_release_committed(&((struct fs *)context)->volume, tid);
}

static int start_writing(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    if (journal_recorded_error(fs->journal) && !(volume->super->s_state & EXT2_ERROR_FS))
        superblock_note_error(&volume->geometry, volume->super);
    volume->needs_check = volume->super->s_state != EXT2_VALID_FS;
    if (volume->needs_check)
        log_line("%s %s; run e2fsck when you can", fs->device->path,
                 volume->super->s_state & EXT2_ERROR_FS ? "has errors on record"
                                                        : "was not cleanly unmounted");

    struct journal_config config = {
        .mode = fs->config.commit_mode,
        .has_64bit = volume->geometry.has_64bit,
        .has_checksums = volume->geometry.has_checksums,
        .has_fast_commit = volume->super->s_feature_compat & EXT4_FEATURE_COMPAT_FAST_COMMIT,
        .restores_features = !volume->geometry.has_extents,
        .on_commit = on_commit,
        .on_abort = housekeeper_alert,
        .context = fs,
    };
    /* What we have read may be only in the drive's cache, if a former mount was killed. */
    int err = device_flush(fs->device);
    if (!err)
        err = superblock_mark_mounted(fs);
    if (!err)
        err = journal_activate(fs->journal, fs->cache, &config);
    if (err)
        return err;
    volume->journal = fs->journal;
    volume->continues_after_damage = fs->config.errors == ERRORS_CONTINUE;
    volume->on_damage = housekeeper_alert;
    volume->context = fs;
    struct data_policy policy = {
        .logs_all_data = fs->config.data_mode == DATA_JOURNAL,
        .syncs_in_one_write = fs->config.commit_mode == COMMIT_AUTO && volume->geometry.has_journal,
    };
    flusher_start(&fs->flusher, volume, policy);
    err = clean_orphans(fs);
    if (err)
        return err;
    struct worker *worker = sched_background_worker(fs->device->sched);
    chore_start(&fs->discarder, worker, "the discarder", discarder_main, fs);
    chore_start(&fs->housekeeper, worker, "the housekeeper", housekeeper_main, fs);
    return 0;
}

int fs_mount(struct device *device, const struct fs_config *config, struct fs **mounted)
{
    struct fs *fs = must_zalloc(sizeof(*fs));
    fs->device = device;
    fs->config = *config;
    fs->preload_budget = config->cache.bytes / PRELOAD_SHARE / sizeof(struct extent);
    int err = open_volume(fs);
    if (!err)
        err = recover(fs);
    if (!err)
        err = open_root(fs);
    if (!err && !device->read_only)
        err = start_writing(fs);
    if (err) {
        fs_unmount(fs);
        return err;
    }
    *mounted = fs;
    return 0;
}

int fs_has_fast_commits(struct device *device, bool *found)
{
    *found = false;
    struct fs_verdict verdict;
    int err = fs_probe(device, &verdict);
    if (err || !verdict.needs_replay ||
        !(verdict.super.s_feature_compat & EXT4_FEATURE_COMPAT_FAST_COMMIT))
        return err;
    struct fs *fs = must_alloc(sizeof(*fs));
    *fs = (struct fs){.device = device, .config.cache.bytes = 8 * MIB, .only_looks = true};
    err = open_volume(fs);
    if (!err)
        err = journal_has_fast_commits(fs->journal, found);
    fs_unmount(fs);
    return err;
}

/* The kernel sends no FORGET or RELEASE when it unmounts. */
static void end_all_uses(struct fs *fs)
{
    while (!LIST_EMPTY(&fs->files))
        fs_close(fs, LIST_FIRST(&fs->files));
    size_t count;
    struct inode **inodes = inode_table_snapshot(&fs->inodes, &count);
    for (size_t i = 0; i < count; i++) {
        fs_forget(fs, inodes[i], inodes[i]->users);
        inode_put(inodes[i]);
    }
    free(inodes);
}

static int stop_writing(struct fs *fs)
{
    chore_stop(&fs->flusher.chore);
    int err = fs_sync(fs);
    flusher_stop(&fs->flusher);
    fs_record_errors(fs);
    if (!err)
        err = journal_deactivate(fs->journal);
    if (!err)
        err = superblock_mark_clean(fs);
    chore_stop(&fs->discarder);
    if (err)
        fs_record_errors(fs);
    else
        fs_discard_freed(fs);
    return !err && fs_has_lost_data(fs) ? -EIO : err;
}

int fs_unmount(struct fs *fs)
{
    chore_stop(&fs->housekeeper);
    end_all_uses(fs);
    inode_put(fs->root);
    int err = fs->volume.journal ? stop_writing(fs) : 0;
    close_volume(fs);
    if (fs->cache)
        cache_destroy(fs->cache);
    passes_destroy(&fs->passes);
    free(fs);
    return err;
}

struct inode *fs_root(struct fs *fs)
{
    return fs->root;
}

bool fs_is_read_only(const struct fs *fs)
{
    return !fs->volume.journal || journal_is_aborted(fs->journal) ||
           (fs->volume.is_damaged && !fs->volume.continues_after_damage);
}

bool fs_has_lost_data(const struct fs *fs)
{
    return fs->flusher.has_lost_data;
}

int fs_sync(struct fs *fs)
{
    return fs->volume.journal ? flusher_sync_all(&fs->flusher) : 0;
}

void fs_statfs(struct fs *fs, struct statvfs *report)
{
    struct volume *volume = &fs->volume;
    struct space_report space = space_report(volume);
    uint32_t usable_inodes = inode_numbers_usable(volume);
    *report = (struct statvfs){
        .f_bsize = volume->geometry.block_bytes,
        .f_frsize = volume->geometry.block_bytes,
        .f_blocks = volume->geometry.block_count -
                    (fs->config.counts_overhead ? 0 : zones_total_blocks(volume)),
        .f_bfree = space.usable_blocks,
        .f_bavail = space.user_blocks,
        .f_files = volume->geometry.inode_count,
        .f_ffree = usable_inodes,
        .f_favail = usable_inodes,
        .f_namemax = EXT2_NAME_LEN,
    };
}
