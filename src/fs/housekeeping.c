/* Commits that nobody asked for, and recording errors. */
#include "base/log.h"
#include "fs/internal.h"

#include <unistd.h>

/* sync(2) may never reach a FUSE server, so a pause this long stands in for it. */
#define IDLE_NS (250 * NS_PER_MS)

enum {
    /* A volume settles after this part of the commit interval more without a change. */
    SETTLING_SHARE = 10,
};

void housekeeper_alert(void *context)
{
    chore_kick(&((struct fs *)context)->housekeeper);
}

void fs_note_change(struct fs *fs)
{
    if (fs->config.commit_interval_s == 0)
        return;
    fs->changes++;
    if (!fs->housekeeper_is_awake && !atomic_exchange(&fs->housekeeper_is_awake, true))
        housekeeper_alert(fs);
}

static void record_damage(struct fs *fs)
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

void fs_record_errors(struct fs *fs)
{
    if (fs->volume.is_damaged && !fs->has_recorded_damage) {
        fs->has_recorded_damage = true;
        record_damage(fs);
    }
    /* In both places: replay may overwrite the superblock, and only e2fsck looks in the journal. */
    if (journal_is_aborted(fs->journal) && !fs->has_recorded_abort) {
        int err = journal_record_error(fs->journal);
        fs->has_recorded_abort = superblock_mark_failed(fs) == 0 && !err;
    }
}

/* Returns when changes pause or the interval is up; false if the mount is ending. */
static bool wait_for_lull(struct fs *fs)
{
    uint64_t deadline_ns = monotonic_ns() + fs->config.commit_interval_s * NS_PER_S;
    uint64_t seen;
    do {
        seen = fs->changes;
        if (!chore_wait(&fs->housekeeper, min_u64(deadline_ns, monotonic_ns() + IDLE_NS)))
            return false;
    } while (fs->changes != seen && monotonic_ns() < deadline_ns && !fs_is_read_only(fs));
    return true;
}

/* Leaves the volume whole even to those who do not replay its journal. */
static void settle(struct fs *fs)
{
    superblock_update_counts(fs);
    if (journal_commit_all(fs->journal) == 0)
        journal_checkpoint(fs->journal);
}

static void commit_unasked(struct fs *fs)
{
    fs->housekeeper_is_awake = false;
    /* Damage during the sync gets another turn, which covers what was accepted meanwhile. */
    bool must_panic = fs->config.errors == ERRORS_PANIC && fs_is_read_only(fs);
    fs_sync(fs);
    fs_record_errors(fs);
    if (must_panic) {
        log_line("%s: stopping, because of errors=panic", fs->device->path);
        _exit(EXIT_FAILURE);
    }
    if (fs->config.discards)
        chore_kick(&fs->discarder);
}

void housekeeper_main(void *argument)
{
    struct fs *fs = argument;
    uint64_t settles_at_ns = NO_DEADLINE;
    while (chore_wait(&fs->housekeeper, settles_at_ns)) {
        if (monotonic_ns() >= settles_at_ns && !fs->housekeeper_is_awake && !fs_is_read_only(fs) &&
            !fs->volume.is_damaged) {
            settles_at_ns = NO_DEADLINE;
            settle(fs);
            continue;
        }
        if (!fs_is_read_only(fs) && !wait_for_lull(fs))
            break;
        commit_unasked(fs);
        bool may_settle =
            !fs_is_read_only(fs) && !fs->volume.is_damaged && fs->config.commit_interval_s > 0;
        settles_at_ns =
            may_settle ? monotonic_ns() + fs->config.commit_interval_s * NS_PER_S / SETTLING_SHARE
                       : NO_DEADLINE;
    }
}

int end_directory_change(struct fs *fs, struct inode *dir, int result)
{
    bool must_commit =
        fs->config.syncs_directories || has_flags(dir, EXT2_SYNC_FL | EXT2_DIRSYNC_FL);
    inode_unlock(dir);
    fs_note_change(fs);
    return !result && must_commit ? journal_commit(fs->journal, dir->sync_tid) : result;
}
