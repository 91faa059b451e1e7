/* Opening a volume for reading, with recovery, and closing it. writing.c does the rest. */
#include "alloc/quarantine.h"
#include "base/log.h"
#include "format/jbd2.h"
#include "fs/internal.h"
#include "lbio_uring/overlay.h"
#include "recovery/replay.h"
#include "source/claim.h"

/* The preloaded maps may take this part of the cache's size, on top of it. */
#define PRELOAD_SHARE 16

struct fs_config fs_default_config(void)
{
    return (struct fs_config){
        .cache = {.bytes = 128 * MIB,
                  .use_pool = true,
                  .use_fixed_buffers = true,
                  .lazy_insert = true},
        .commit_interval_s = DEFAULT_COMMIT_INTERVAL_S,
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
    int err =
        inode_get(&fs->files.inodes, fs->volume.super->s_journal_inum, INODE_OF_VOLUME, &file);
    if (err)
        return err;
    err = list_extents(file, extents, count);
    inode_put(file);
    if (!err)
        system_zones_add_journal(&fs->volume, *extents, *count);
    return err;
}

static int open_journal(struct fs *fs)
{
    const struct geometry *geometry = &fs->volume.geometry;
    struct extent *extents = NULL;
    size_t count = 0;
    /* Such a mount never needs the journal, which may therefore be damaged. */
    bool is_ignored = !geometry->has_journal || (fs->config.skips_replay && fs->device->read_only);
    struct device *log_device = fs->device->log_device;
    uint32_t super_position = 0;
    int err = 0;
    if (!is_ignored && !superblock_has_external_journal(fs->volume.super)) {
        err = map_journal(fs, &extents, &count);
    } else if (!is_ignored && log_device) {
        uint32_t blocks = min_u64(log_device->size_bytes >> geometry->block_shift, INT32_MAX);
        extents = must_alloc(sizeof(*extents));
        extents[count++] = (struct extent){0, blocks, 0, EXTENT_WRITTEN};
        super_position = jbd2_external_super_position(geometry->block_bytes);
    }
    struct journal_layout layout = {extents,
                                    count,
                                    geometry->block_bytes,
                                    geometry->block_count,
                                    superblock_mount_seconds(fs->volume.super) * NS_PER_S,
                                    super_position};
    if (!err)
        err = journal_open(fs->device, &layout, &fs->journal);
    free(extents);
    return err;
}

static int check_quota_options(const struct fs *fs, const struct fs_verdict *verdict)
{
    static const char *const options[QUOTA_KINDS] = {"usrquota", "grpquota", "prjquota"};
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        if ((fs->config.enforced_quotas >> kind & 1) && !quota_file_ino(&verdict->super, kind))
            return log_failure(-EINVAL,
                               "%s keeps no such quota; leave out %s, or run tune2fs -Q %s",
                               fs->device->path, options[kind], options[kind]);
    if (fs->config.enforced_quotas && fs->config.client_owns_times)
        return log_failure(-EINVAL, "quotas cannot be enforced on writes that the kernel has "
                                    "accepted; leave out writeback_cache");
    return 0;
}

static bool lacks_needed_journal(const struct device *device, const struct fs_verdict *verdict)
{
    return verdict->needs_replay && superblock_has_external_journal(&verdict->super) &&
           !device->log_device;
}

static int check_verdict(const struct fs *fs, const struct fs_verdict *verdict)
{
    const char *path = fs->device->path;
    if (lacks_needed_journal(fs->device, verdict) && !fs->config.skips_replay)
        return log_failure(-EOPNOTSUPP,
                           "%s has an external journal to replay; give it with -o journal_path=, "
                           "or mount with -o ro,norecovery",
                           path);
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

static int refuse_flaw(struct fs *fs, const char *advice)
{
    struct reason why;
    give_reason(&why, 0, "%s; %s", fs->volume.flaw.text, advice);
    return refuse_volume(fs->device, -EUCLEAN, why.text);
}

static int check_flaw(struct fs *fs)
{
    bool is_refused = *fs->volume.flaw.text && !fs->device->read_only && !fs->only_looks;
    return is_refused ? refuse_flaw(fs, "run e2fsck, or mount with -o ro") : 0;
}

static int probe_and_check(struct fs *fs, struct fs_verdict *verdict)
{
    int err = fs_probe(fs->device, verdict);
    return err ? err : check_verdict(fs, verdict);
}

/* Another host may change the superblock until then, so it is read again. */
static int claim_against_other_hosts(struct fs *fs, struct fs_verdict *verdict)
{
    struct reason refusal;
    int err = mmp_claim(fs, verdict, &refusal);
    if (err)
        return log_failure(err, "%s cannot be written: %s", fs->device->path, refusal.text);
    return fs->mmp ? probe_and_check(fs, verdict) : 0;
}

static int open_volume(struct fs *fs)
{
    struct fs_verdict verdict;
    int err = probe_and_check(fs, &verdict);
    if (!err && !fs->cache && !fs->device->read_only && !fs->only_looks)
        err = claim_against_other_hosts(fs, &verdict);
    if (!err)
        err = check_quota_options(fs, &verdict);
    if (!err && !fs->cache) {
        fs->as_found = verdict;
        struct cache_config config = fs->config.cache;
        config.bytes = min_u64(config.bytes, max_u64(fs->device->size_bytes, 8 * MIB));
        err = cache_create(fs->device, verdict.geometry.block_bytes, &config, &fs->cache);
    }
    if (err)
        return err;
    if (verdict.geometry.block_bytes != fs->cache->page_bytes)
        return log_failure(-EUCLEAN, "%s: the journal's superblock copy is damaged; run e2fsck",
                           fs->device->path);
    file_table_init(&fs->files, &fs->volume, sizeof(struct node));
    fs->files.inodes.ignores_acls = fs->config.ignores_acls;
    err = volume_open(&fs->volume, fs->cache, &verdict.geometry);
    if (err)
        return err == -EUCLEAN ? refuse_flaw(fs, "run e2fsck") : err;
    fs->volume.has_fixed_clock = fs->config.is_reproducible;
    fs->volume.fixed_clock_s = fs->config.epoch_s;
    err = check_flaw(fs);
    if (!err)
        err = open_journal(fs);
    return err ? err : check_flaw(fs);
}

static void close_volume(struct fs *fs)
{
    xattr_values_reap(&fs->files.inodes);
    quota_close(&fs->files.inodes);
    file_table_destroy(&fs->files);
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
               : refuse_volume(fs->device, -EBADMSG,
                               "has a damaged superblock (bad checksum); run e2fsck");
}

static int replay_fast_commits(struct fs *fs, const struct fast_commits *fast)
{
    int err = check_superblock(fs);
    if (!err)
        err = fast_commits_replay(&fs->files.inodes, fs->journal, fast);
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
    struct volume *volume = &fs->volume;
    if (!journal_needs_replay(fs->journal))
        return 0;
    /* Linux takes a log for stale without needs_recovery, but a backup never has that flag. */
    if (!(volume->super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER) &&
        !superblock_is_backup(&volume->geometry)) {
        const char *flaw = "is damaged (it is marked clean, but its journal is not empty)";
        give_reason(&volume->flaw, 0, "%s", flaw);
        return fs->device->read_only
                   ? 0
                   : log_failure(-EUCLEAN, "%s %s; run e2fsck, or mount with -o ro",
                                 fs->device->path, flaw);
    }
    if (fs->device->read_only)
        fs->device->overlay = overlay_create();
    if (fs->device->read_only && fs->device->log_device)
        fs->device->log_device->overlay = overlay_create();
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
    if (!err && (fs->config.enforced_quotas || !fs->device->read_only))
        err = quota_open(&fs->files.inodes, fs->config.enforced_quotas);
    if (!err)
        err = inode_get(&fs->files.inodes, EXT2_ROOT_INO, INODE_BY_NAME, &fs->root);
    if (!err && !S_ISDIR(fs->root->type))
        err = inode_damaged(fs->root, "the root is not a directory");
    return err;
}

int fs_mount(struct device *device, const struct fs_config *config, struct fs **mounted)
{
    struct fs *fs = must_zalloc_aligned(sizeof(*fs));
    fs->device = device;
    fs->config = *config;
    bookmarks_init(&fs->bookmarks);
    rest_init(fs);
    preload_budget_init(&fs->preload_budget, config->cache.bytes / PRELOAD_SHARE);
    if (device->is_image && device->read_only)
        fs->first_stamp = image_stamp_take(device);
    fs->bypass.may_open_image = device->read_only;
    /* Take the lease before the first read, since a replay's writes depend on what is read. */
    fs->rest.has_lease = !device->read_only && claim_lease(device);
    int err = open_volume(fs);
    if (!err)
        err = recover(fs);
    /* Only now, since these options must not alter what a replay restores. */
    fs->files.inodes.has_16bit_ids = config->has_16bit_ids;
    configure_layers(fs);
    if (!err)
        err = open_root(fs);
    if (!err && *fs->volume.flaw.text)
        log_line("%s %s; run e2fsck when you can", device->path, fs->volume.flaw.text);
    fs->volume.on_damage = housekeeper_alert;
    fs->volume.context = fs;
    if (!err && !device->read_only)
        err = writing_start(fs);
    if (err) {
        fs_unmount(fs);
        claim_drop_lease(device);
        return err;
    }
    *mounted = fs;
    return 0;
}

int fs_inspect(struct device *device, const struct fs_verdict *verdict,
               struct fs_inspection *inspection)
{
    *inspection = (struct fs_inspection){0};
    /* A mount refuses such a volume, and says why. */
    if (lacks_needed_journal(device, verdict))
        return 0;
    struct fs *fs = must_zalloc_aligned(sizeof(*fs));
    fs->device = device;
    fs->config.cache.bytes = 8 * MIB;
    fs->only_looks = true;
    int err = open_volume(fs);
    if (!err && verdict->needs_replay &&
        (verdict->super.s_feature_compat & EXT4_FEATURE_COMPAT_FAST_COMMIT))
        err = journal_has_fast_commits(fs->journal, &inspection->has_fast_commits);
    inspection->flaw = fs->volume.flaw;
    inspection->has_wrong_counts = fs->volume.miscounted_groups > 0;
    fs_unmount(fs);
    return err;
}

/* The kernel sends no FORGET or RELEASE when it unmounts. */
static void end_all_uses(struct fs *fs)
{
    for (unsigned i = 0; i < OPEN_FILE_SHARDS; i++)
        while (!LIST_EMPTY(&fs->open_files[i].list))
            fs_close(fs, LIST_FIRST(&fs->open_files[i].list));
    wait_for_directory_fetchers(fs);
    for (unsigned i = 0; i < UNSEEN_STREAMS; i++)
        readahead_stop(&fs->unseen_streams[i]);
    size_t count;
    struct inode **inodes = inode_table_snapshot(&fs->files.inodes, &count);
    for (size_t i = 0; i < count; i++) {
        fs_forget(fs, inodes[i], as_node(inodes[i])->users);
        inode_put(inodes[i]);
    }
    free(inodes);
}

int fs_unmount(struct fs *fs)
{
    service_stop(&fs->housekeeper);
    end_all_uses(fs);
    xattr_values_reap(&fs->files.inodes);
    inode_put(fs->root);
    int err = fs->volume.journal ? writing_stop(fs) : 0;
    mmp_release(fs);
    close_volume(fs);
    if (fs->cache)
        cache_destroy(fs->cache);
    bookmarks_destroy(&fs->bookmarks);
    free(fs->rest.changes);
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
    return fs->files.has_lost_data;
}

int fs_sync(struct fs *fs)
{
    return fs->volume.journal ? flusher_sync_all(&fs->files) : 0;
}

void fs_statfs(struct fs *fs, struct statvfs *report)
{
    struct volume *volume = &fs->volume;
    struct space_report space = space_report(volume);
    uint32_t usable_inodes =
        inode_numbers_usable(volume) + quarantine_count_inodes(volume->quarantine);
    *report = (struct statvfs){
        .f_bsize = volume->geometry.block_bytes,
        .f_frsize = volume->geometry.block_bytes,
        .f_blocks = volume->geometry.block_count -
                    (fs->config.counts_overhead ? 0 : system_zones_total_blocks(volume)),
        .f_bfree = space.usable_blocks,
        .f_bavail = space.user_blocks,
        .f_files = volume->geometry.inode_count,
        .f_ffree = usable_inodes,
        .f_favail = usable_inodes,
        .f_namemax = EXT2_NAME_LEN,
    };
}
