/* Beginning to write to a volume that is open for reading, and ending that. */
#include "base/counters.h"
#include "base/log.h"
#include "fs/internal.h"
#include "source/claim.h"

static int finish_truncation(struct fs *fs, struct inode *inode)
{
    if (S_ISREG(inode->type))
        return file_truncate(inode, inode->size);
    struct handle handle;
    int err = journal_start(fs->journal, ORPHAN_CREDITS, &handle);
    return err ? err : journal_stop(&handle, orphan_remove(&handle, inode));
}

/* Each orphan on the list has a reference of ours, and the last put deletes the unlinked. */
static int clean_orphans(struct fs *fs)
{
    int err = orphans_load(&fs->files.inodes);
    /* On failure the rest of the list must stay on disk as it is, for e2fsck. */
    if (err)
        journal_abort(fs->journal, "the orphans cannot be read");
    struct inode *inode;
    struct inode *next;
    TAILQ_FOREACH_SAFE(inode, &fs->files.inodes.orphans, orphan_link, next)
    {
        if (!err && inode->record.links > 0) {
            struct range_lock lock;
            range_lock_whole(&lock, inode);
            inode_lock(inode);
            err = finish_truncation(fs, inode);
            inode_unlock(inode);
            range_unlock(&lock);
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

static bool verify(void *context, const struct page *buffer)
{
    return volume_verify_outgoing(&((struct fs *)context)->volume, buffer);
}

static void check_source(void *context)
{
    other_writer_check(context);
}

static bool has_orphans(void *context)
{
    const struct ext2_super_block *super = ((struct fs *)context)->volume.super;
    return super->s_last_orphan != 0 ||
           (super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT);
}

/* Only on a cached image does a write that is not flushed cost little, and outlive us. */
static bool keeps_standing(const struct fs *fs)
{
    return device_is_cached_image(fs->device) && fs->config.commit_mode == COMMIT_AUTO;
}

static int start_journal(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    if (journal_recorded_error(fs->journal) && !(volume->super->s_state & EXT2_ERROR_FS))
        superblock_note_error(&volume->geometry, volume->super);
    volume->needs_check = volume->super->s_state != EXT2_VALID_FS;
    if (volume->needs_check)
        log_line("%s %s; run e2fsck when you can", fs->device->path,
                 volume->super->s_state & EXT2_ERROR_FS ? "has errors on record"
                                                        : "was not cleanly unmounted");
    if (volume->miscounted_groups > 0)
        log_line("%s has an impossible free count in %" PRIu32
                 " of its groups, whose space stays unused; run e2fsck when you can",
                 fs->device->path, volume->miscounted_groups);

    struct journal_config config = {
        .mode = fs->config.commit_mode,
        .keeps_standing = keeps_standing(fs),
        .logs_all_data = fs->config.data_mode == DATA_JOURNAL,
        .erases_log = fs->config.is_reproducible,
        .has_64bit = volume->geometry.has_64bit,
        .has_checksums = volume->geometry.has_checksums,
        .has_fast_commit = volume->super->s_feature_compat & EXT4_FEATURE_COMPAT_FAST_COMMIT,
        .has_orphans = has_orphans,
        .verify = verify,
        .check_source = check_source,
        .on_commit = on_commit,
        .on_abort = housekeeper_alert,
        .context = fs,
    };
    if (!fs->rest.has_lease)
        fs->rest.has_lease = claim_lease(fs->device);
    /* What we have read may be only in the drive's cache, if a former mount was killed. */
    int err = device_flush(fs->device);
    /* Marking the volume would wipe out the traces of a program that no lease has kept away. */
    if (!err && fs->device->is_image)
        err = superblock_check_unvisited(fs);
    if (!err)
        err = superblock_mark_mounted(fs);
    return err ? err : journal_activate(fs->journal, fs->cache, &config);
}

static int prepare_for_changes(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    int err = start_journal(fs);
    if (err)
        return err;
    struct data_policy policy = {
        .logs_all_data = fs->config.data_mode == DATA_JOURNAL,
        .syncs_in_one_write = fs->config.commit_mode == COMMIT_AUTO && volume->geometry.has_journal,
        .writes_through = keeps_standing(fs) || fs->config.is_reproducible,
        .places_each_block = fs->config.is_reproducible,
        .logs_new_data = keeps_standing(fs) && volume->geometry.has_journal,
    };
    if (fs->config.is_reproducible)
        reproducible_start(fs);
    flusher_start(&fs->files, policy);
    /* Last, since this tells calls on other workers that the rest is ready. */
    volume->journal = fs->journal;
    return clean_orphans(fs);
}

int writing_start(struct fs *fs)
{
    int err = fs_run_alone(fs, prepare_for_changes);
    /* So that programs which do not wait for a lease can open the image from the start. */
    if (!err && fs->device->is_image)
        err = fs_rest(fs);
    if (err)
        return err;
    struct worker *worker = sched_background_worker(fs->device->sched);
    service_start(&fs->discarder, worker, "the discarder", discarder_main, fs);
    service_start(&fs->housekeeper, worker, "the housekeeper", housekeeper_main, fs);
    return 0;
}

int writing_stop(struct fs *fs)
{
    flusher_pause(&fs->files);
    service_stop(&fs->discarder);
    int err = fs_rest(fs);
    flusher_stop(&fs->files);
    return !err && fs_has_lost_data(fs) ? -EIO : err;
}
