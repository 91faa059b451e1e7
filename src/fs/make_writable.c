/*
 * Making a read-only mount writable. All that is in memory stays as it is, so the source must first
 * be brought to the very state that readers have been shown.
 */
#include "base/log.h"
#include "fs/internal.h"
#include "source/claim.h"

static int refuse_after_error(struct reason *refusal)
{
    return give_reason(refusal, -EROFS, "it has had an error; unmount it and run e2fsck");
}

static int refuse_after_change(struct reason *refusal)
{
    return give_reason(refusal, -ESTALE,
                       "another program has changed it; unmount it, and mount it again");
}

static int check_unchanged(struct fs *fs, struct reason *refusal)
{
    bool is_same =
        superblock_is_as_we_found_it(fs) && !image_has_changed_since(fs, &fs->first_stamp);
    return is_same ? 0 : refuse_after_change(refusal);
}

static int check_can_write(struct fs *fs, struct reason *refusal)
{
    if (fs->device->has_other_writer)
        return refuse_after_change(refusal);
    if (fs->volume.is_damaged || fs->has_failed_to_become_writable)
        return refuse_after_error(refusal);
    if (*fs->volume.flaw.text)
        return give_reason(refusal, -EUCLEAN, "it %s", fs->volume.flaw.text);
    int err = check_unchanged(fs, refusal);
    if (err)
        return err;
    /* The replay may have brought another superblock. */
    struct fs_verdict now;
    if (fs_probe(fs->device, &now) != 0)
        return give_reason(refusal, -EUCLEAN, "its superblock can no longer be read");
    const char *features = (*now.read_only_features ? &now : &fs->as_found)->read_only_features;
    if (*features)
        return give_reason(refusal, -EROFS, "it uses %s, which aiosfs cannot write", features);
    if (quota_open(&fs->files.inodes, 0) != 0)
        return refuse_after_error(refusal);
    if (fs->config.skips_replay)
        return give_reason(refusal, -EROFS, "it was mounted with norecovery");
    if (!fs->volume.geometry.has_journal && fs->config.data_mode == DATA_JOURNAL)
        return give_reason(refusal, -EINVAL, "it has no journal for data=journal");
    return 0;
}

static int replay_stored_log(struct fs *fs, bool *has_fast_commits)
{
    struct fast_commits fast = {0};
    int err = journal_reopen_stored(&fs->journal);
    if (!err)
        err = journal_replay(fs->journal, &fast);
    *has_fast_commits = fast.block_count > 0;
    free(fast.blocks);
    return err ? err : journal_reopen_stored(&fs->journal);
}

/*
 * The writes of a writable mount's recovery, in the same order. Fast commits are not applied a
 * second time: their outcome is what the overlay holds beyond the log.
 */
static int store_overlay(struct fs *fs)
{
    bool has_fast_commits;
    int err = replay_stored_log(fs, &has_fast_commits);
    if (!err && has_fast_commits) {
        err = journal_supersede_fast_commits(fs->journal, fs->cache, fs->device->overlay);
        if (!err)
            err = replay_stored_log(fs, &has_fast_commits);
    }
    if (!err && fs->device->log_device)
        device_drop_overlay(fs->device->log_device);
    if (!err)
        device_drop_overlay(fs->device);
    return err;
}

/* Reading goes on. */
static void give_up(struct fs *fs)
{
    fs->has_failed_to_become_writable = true;
    if (fs->volume.journal) {
        journal_abort(fs->journal, "writing could not begin");
        fs_rest(fs);
    }
    claim_drop_lease(fs->device);
}

int fs_make_writable(struct fs *fs, bool (*is_wanted)(void *context), void *context,
                     struct reason *refusal)
{
    if (fs->volume.journal)
        return fs_is_read_only(fs) ? refuse_after_error(refusal) : 0;
    int err = check_can_write(fs, refusal);
    if (!err)
        err = source_make_writable(fs->device, refusal);
    if (err)
        return err;

    bypass_leave_image(fs);
    bool has_lease = claim_lease_after_reopening(fs->device);
    err = mmp_claim(fs, &fs->as_found, refusal);
    /* Again, since the claim may have waited for a program that wrote. */
    if (!err)
        err = check_unchanged(fs, refusal);
    if (!err && !is_wanted(context))
        err = -ECANCELED;
    if (err) {
        mmp_release(fs);
        source_make_read_only(fs->device);
        fs->bypass.may_open_image = true;
        return err;
    }
    fs->rest.has_lease = has_lease;

    err = fs->device->overlay ? store_overlay(fs) : 0;
    if (!err)
        err = writing_start(fs);
    if (!err) {
        assume_unseen_writers(fs);
        return 0;
    }
    if (err == -ESTALE)
        fs->device->has_other_writer = true;
    give_up(fs);
    return err == -ESTALE ? refuse_after_change(refusal) : refuse_after_error(refusal);
}
