/* Commits that nobody asked for, and recording errors. */
#include "base/log.h"
#include "fs/internal.h"

#include <unistd.h>

/*
 * A pause this long starts a commit. Where sync(2) does not reach us, the shorter pause stands in
 * for it.
 */
#define IDLE_NS (250 * NS_PER_MS)
#define SHORT_IDLE_NS (10 * NS_PER_MS)

enum {
    /* A volume rests after this part of the commit interval more without a change. */
    RESTING_SHARE = 10,
};

void housekeeper_alert(void *context)
{
    struct fs *fs = context;
    fs->housekeeper_is_awake = true;
    service_kick(&fs->housekeeper);
}

void fs_note_change(struct fs *fs)
{
    if (fs->config.commit_interval_s == 0)
        return;
    /* Seldom, since every worker comes here. */
    uint64_t now_ns = monotonic_ns();
    if (now_ns > fs->last_change_ns + NS_PER_MS / 2)
        fs->last_change_ns = now_ns;
    if (!fs->housekeeper_is_awake)
        housekeeper_alert(fs);
}

static void commit_damage(struct fs *fs)
{
    struct volume *volume = &fs->volume;
    struct handle handle;
    if (journal_start(fs->journal, 1, &handle) != 0)
        return;
    lock_exclusive(&volume->super_lock, RANK_ORPHANS);
    superblock_note_error(&volume->geometry, volume->super);
    journal_dirty(&handle, volume->super_buffer);
    unlock(&volume->super_lock, RANK_ORPHANS);
    journal_stop(&handle, 0);
    /* The kernel keeps the state that it read before its replay, so the log is not enough. */
    if (journal_commit_all(fs->journal) == 0)
        journal_checkpoint(fs->journal);
}

/* In both places: replay may overwrite the superblock, and only e2fsck looks in the journal. */
void fs_record_abort(struct fs *fs)
{
    if (!journal_is_aborted(fs->journal) || fs->has_recorded_abort)
        return;
    other_writer_check(fs);
    if (fs->device->has_other_writer)
        return;
    int err = journal_record_error(fs->journal);
    fs->has_recorded_abort = superblock_mark_failed(fs) == 0 && !err;
}

void fs_record_damage(struct fs *fs)
{
    if (fs->volume.is_damaged && !atomic_exchange(&fs->has_recorded_damage, true) &&
        fs_wake(fs) == 0) {
        commit_damage(fs);
        fs_allow_rest(fs);
    }
}

/* Returns when changes pause or the interval is up; false if the mount is ending. */
static bool wait_for_lull(struct fs *fs)
{
    uint64_t deadline_ns = monotonic_ns() + fs->config.commit_interval_s * NS_PER_S;
    /* While changes pause, the host's own sync makes a standing record durable. */
    bool sync_works = fs->config.client_forwards_syncs || fs->files.policy.writes_through;
    uint64_t idle_ns = sync_works ? IDLE_NS : SHORT_IDLE_NS;
    uint64_t until_ns;
    while ((until_ns = min_u64(deadline_ns, fs->last_change_ns + idle_ns)) > monotonic_ns() &&
           !fs_is_read_only(fs))
        if (!service_wait(&fs->housekeeper, until_ns))
            return false;
    return true;
}

static void commit_unasked(struct fs *fs)
{
    fs->housekeeper_is_awake = false;
    /* Damage during the sync gets another turn, which covers what was accepted meanwhile. */
    bool must_panic = fs->config.errors == ERRORS_PANIC && fs_is_read_only(fs);
    if (fs_keep_awake(fs)) {
        fs_sync(fs);
        fs_allow_rest(fs);
    }
    fs_record_damage(fs);
    /* A rest also records the abort, and lets go of the lease. */
    if (journal_is_aborted(fs->journal))
        fs_rest(fs);
    if (must_panic) {
        log_line("%s: stopping, because of errors=panic", fs->device->path);
        _exit(EXIT_FAILURE);
    }
    if (fs->config.discards)
        service_kick(&fs->discarder);
}

static uint64_t time_to_rest(const struct fs *fs)
{
    uint64_t interval_ns = fs->config.commit_interval_s * NS_PER_S;
    return interval_ns > 0 ? monotonic_ns() + interval_ns / RESTING_SHARE : NO_DEADLINE;
}

/* Not beside a long change or a slow discard, since new changes would wait for it too. */
static bool rest_if_idle(struct fs *fs)
{
    if (fs_is_kept_awake(fs))
        return false;
    /* An unmount would still have their blocks to erase, and no lease to make others wait for it.
     */
    if (fs->config.is_reproducible && fs->files.inodes.unlinked_count > 0)
        return true;
    fs_settle(fs);
    bool is_idle = !fs->housekeeper_is_awake && !fs_is_kept_awake(fs);
    if (is_idle)
        fs_rest_settled(fs);
    return is_idle;
}

void housekeeper_main(void *argument)
{
    struct fs *fs = argument;
    uint64_t rests_at_ns = time_to_rest(fs);
    while (service_wait(&fs->housekeeper, rests_at_ns)) {
        if (monotonic_ns() >= rests_at_ns && !fs->housekeeper_is_awake) {
            rests_at_ns = rest_if_idle(fs) ? NO_DEADLINE : time_to_rest(fs);
            continue;
        }
        if (!wait_for_lull(fs))
            break;
        commit_unasked(fs);
        rests_at_ns = time_to_rest(fs);
    }
}

int end_directory_change(struct fs *fs, struct inode *dir, int result)
{
    bool must_commit =
        fs->config.syncs_directories || has_flags(dir, EXT2_SYNC_FL | EXT2_DIRSYNC_FL);
    inode_unlock(dir);
    return !result && must_commit ? journal_commit(fs->journal, dir->sync_tid) : result;
}
