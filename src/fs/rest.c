/*
 * Rest. A plain FUSE mount cannot make its unmount or remount wait, so the volume is left clean
 * whenever it is idle or someone asks, and ending it then writes nothing. The next change wakes it.
 *
 * While an image is awake we hold a lease on it, so that whoever opens it waits for a rest. Without
 * one, which is so while another program has the image open, each change first looks for signs of
 * another writer. If a reader on the fast lane is why there is none, each change ends in a rest.
 */
#include "alloc/quarantine.h"
#include "fs/internal.h"
#include "source/claim.h"

/* A change counts itself first and looks at the gate second; whoever shuts it does the reverse. */
struct change_count {
    CACHE_ALIGNED atomic_int count;
};

void rest_init(struct fs *fs)
{
    fs->rest.changes = sched_alloc_per_worker(fs->device->sched, sizeof(struct change_count));
}

static atomic_int *own_changes(struct fs *fs)
{
    return &fs->rest.changes[worker_self()->index].count;
}

bool fs_is_kept_awake(struct fs *fs)
{
    int changes = 0;
    for (unsigned i = 0; i < fs->device->sched->config.workers; i++)
        changes += fs->rest.changes[i].count;
    return changes > 0;
}

/* With the mutex held. */
static void wait_for_gate(struct rest *rest)
{
    while (rest->is_shut)
        waitq_wait(&rest->changed, &rest->mutex, "the volume to rest or wake");
}

/* With the mutex held, which it lets go of. Returns with no change in progress. */
static void shut_gate(struct fs *fs)
{
    struct rest *rest = &fs->rest;
    rest->is_shut = true;
    while (fs_is_kept_awake(fs))
        waitq_wait(&rest->changed, &rest->mutex, "changes to end");
    pthread_mutex_unlock(&rest->mutex);
}

/* Returns with the mutex held. */
static void open_gate(struct rest *rest, bool is_resting)
{
    pthread_mutex_lock(&rest->mutex);
    rest->is_resting = is_resting;
    rest->is_shut = false;
    waitq_wake_all(&rest->changed);
}

int fs_run_alone(struct fs *fs, int (*work)(struct fs *fs))
{
    struct rest *rest = &fs->rest;
    pthread_mutex_lock(&rest->mutex);
    wait_for_gate(rest);
    shut_gate(fs);
    int err = work(fs);
    open_gate(rest, rest->is_resting);
    pthread_mutex_unlock(&rest->mutex);
    return err;
}

static void renew_lease(struct fs *fs)
{
    if (!fs->device->is_image || journal_is_aborted(fs->journal))
        return;
    bool has_lease = !fs->rest.has_lease && claim_lease(fs->device);
    other_writer_check(fs);
    if (has_lease)
        fs->rest.has_lease = true;
}

static void wake(struct fs *fs)
{
    uint64_t began_ns = monotonic_ns();
    bool had_readers = bypass_leave_image(fs);
    fs->rest.has_lease = bypass_claim_lease(fs, had_readers);
    other_writer_check_after_rest(fs);
    if (!journal_is_aborted(fs->journal) &&
        (superblock_mark_in_use(fs) != 0 || journal_wake(fs->journal) != 0))
        journal_abort(fs->journal, "the volume could not be marked as in use");
    if (had_readers)
        bypass_charge(fs, began_ns);
}

static bool enter_if_open(struct fs *fs)
{
    ++*own_changes(fs);
    if (!fs->rest.is_shut && !fs->rest.is_resting)
        return true;
    fs_allow_rest(fs);
    return false;
}

static bool wait_and_enter(struct fs *fs, bool wakes)
{
    struct rest *rest = &fs->rest;
    pthread_mutex_lock(&rest->mutex);
    wait_for_gate(rest);
    if (rest->is_resting && wakes) {
        shut_gate(fs);
        wake(fs);
        open_gate(rest, false);
    }
    bool is_awake = !rest->is_resting;
    *own_changes(fs) += is_awake;
    pthread_mutex_unlock(&rest->mutex);
    return is_awake;
}

static bool enter(struct fs *fs, bool wakes)
{
    bool is_awake = enter_if_open(fs) || wait_and_enter(fs, wakes);
    if (is_awake)
        renew_lease(fs);
    return is_awake;
}

bool fs_keep_awake(struct fs *fs)
{
    return enter(fs, false);
}

void fs_allow_rest(struct fs *fs)
{
    struct rest *rest = &fs->rest;
    --*own_changes(fs);
    if (!rest->is_shut)
        return;
    pthread_mutex_lock(&rest->mutex);
    waitq_wake_all(&rest->changed);
    pthread_mutex_unlock(&rest->mutex);
}

int fs_wake(struct fs *fs)
{
    if (!fs->volume.journal || journal_is_aborted(fs->journal))
        return -EROFS;
    enter(fs, true);
    if (!journal_is_aborted(fs->journal))
        return 0;
    fs_allow_rest(fs);
    return -EROFS;
}

int fs_end_minor_change(struct fs *fs)
{
    fs_allow_rest(fs);
    fs_note_change(fs);
    return fs->bypass.bars_lease ? fs_rest(fs) : 0;
}

int fs_end_change(struct fs *fs, int result)
{
    xattr_values_reap(&fs->files.inodes);
    int err = journal_stand(fs->journal);
    int rest_err = fs_end_minor_change(fs);
    atomic_raise(&fs->bypass.last_edit_ns, fs->last_change_ns);
    return result ? result : err ? err : rest_err;
}

/* A ghost has ended during the rest, and its blocks are to be erased or discarded. */
static bool wake_to_discard(struct fs *fs)
{
    if (fs->volume.quarantine)
        return quarantine_has_remains(&fs->volume) && fs_wake(fs) == 0;
    /* For a mere discard, an image that another program has open is left as it is. */
    return fs->config.discards && !fs_is_read_only(fs) && space_report(&fs->volume).can_reclaim &&
           (!fs->device->is_image || claim_lease(fs->device)) && fs_wake(fs) == 0;
}

void fs_settle(struct fs *fs)
{
    if (!fs_keep_awake(fs) && !wake_to_discard(fs))
        return;
    if (fs_sync(fs) == 0 && journal_checkpoint(fs->journal) == 0)
        fs_discard_freed(fs);
    fs_allow_rest(fs);
}

/* With the gate shut. An orphan's deletion would need the log, and comes without a change. */
static int fall_asleep(struct fs *fs, bool *is_resting)
{
    renew_lease(fs);
    bool has_orphans = orphans_exist(&fs->files.inodes);
    int err = fs_sync(fs);
    if (!err && fs->volume.quarantine)
        err = quarantine_erase(&fs->volume);
    if (!err)
        err = has_orphans ? journal_checkpoint(fs->journal) : journal_rest(fs->journal);
    if (err || has_orphans)
        return err;
    *is_resting = true;
    err = superblock_mark_clean(fs);
    if (err)
        journal_abort(fs->journal, "the volume could not be marked as clean");
    other_writer_note_rest(fs);
    return err;
}

int fs_rest(struct fs *fs)
{
    if (!fs->volume.journal)
        return 0;
    fs_record_damage(fs);
    /* Most of the work, while changes can still go on. */
    fs_settle(fs);
    return fs_rest_settled(fs);
}

int fs_rest_unless_busy(struct fs *fs)
{
    if (fs->rest.long_changes == 0 || !fs_keep_awake(fs))
        return fs_rest(fs);
    int err = fs_sync(fs);
    fs_allow_rest(fs);
    return err;
}

int fs_rest_settled(struct fs *fs)
{
    struct rest *rest = &fs->rest;
    pthread_mutex_lock(&rest->mutex);
    wait_for_gate(rest);
    bool is_resting = rest->is_resting;
    shut_gate(fs);
    int err = is_resting ? 0 : fall_asleep(fs, &is_resting);
    fs_record_abort(fs);
    claim_drop_lease(fs->device);
    rest->has_lease = false;
    bypass_note_rest(fs, is_resting);
    open_gate(rest, is_resting);
    pthread_mutex_unlock(&rest->mutex);
    return journal_is_aborted(fs->journal) ? -EIO : err;
}
