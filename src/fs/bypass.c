/*
 * Layouts, for those who read the source themselves. A file has one only while nothing can change
 * its blocks, and whatever ends that state withdraws the layout first. The finder marks the inode
 * and then looks for writers; a writer counts itself and then looks for the mark.
 */
#include "base/log.h"
#include "file/in_flight.h"
#include "fs/internal.h"
#include "source/claim.h"

/* A reader waits for the search, so a huge cold map is listed in part. */
#define SEARCH_NS (50 * NS_PER_MS)
/* An image is brought to rest for a reader only if it has been left alone for this long. */
#define QUIET_NS (10 * NS_PER_MS)
/* Such rests and their wakes may take a tenth of the time, which can be saved up over this long. */
#define REST_SHARE 10
#define REST_SAVING_NS (5 * NS_PER_S)
/* A lease fails while a reader has the image open, which is for one read. */
#define READERS_PATIENCE_NS (100 * NS_PER_MS)
#define LEASE_RETRY_NS (100 * NS_PER_US)

void fs_set_bypass(struct fs *fs, struct fs_bypass *bypass)
{
    fs->bypass.hooks = bypass;
}

void bypass_withdraw(struct fs *fs, struct inode *inode)
{
    if (as_node(inode)->is_bypassed)
        fs->bypass.hooks->withdraw(fs->bypass.hooks, inode->ino);
}

bool bypass_leave_image(struct fs *fs)
{
    fs->bypass.may_open_image = false;
    struct fs_bypass *hooks = fs->bypass.hooks;
    return fs->device->is_image && hooks && hooks->withdraw_all(hooks);
}

static bool has_readers(struct fs *fs)
{
    struct fs_bypass *hooks = fs->bypass.hooks;
    return fs->device->is_image && hooks && hooks->is_image_open(hooks);
}

bool bypass_claim_lease(struct fs *fs, bool waits)
{
    uint64_t deadline_ns = waits ? monotonic_ns() + READERS_PATIENCE_NS : 0;
    for (;; fiber_sleep(LEASE_RETRY_NS)) {
        /* First, or a reader who closes the image in between would pass for another program. */
        bool had_readers = has_readers(fs);
        bool has_lease = claim_lease(fs->device);
        bool is_barred = had_readers && !has_lease;
        if (is_barred && monotonic_ns() < deadline_ns)
            continue;
        if (!atomic_exchange(&fs->bypass.bars_lease, is_barred) && is_barred)
            log_line("%s: a program under aiosfs-run has it open in mid-read; changes are slow "
                     "until that read ends",
                     fs->device->path);
        return has_lease;
    }
}

void bypass_note_rest(struct fs *fs, bool is_resting)
{
    if (fs->bypass.bars_lease)
        fs->bypass.bars_lease = has_readers(fs);
    fs->bypass.may_open_image = is_resting && !fs->bypass.bars_lease;
}

void bypass_charge(struct fs *fs, uint64_t began_ns)
{
    atomic_raise(&fs->bypass.may_rest_at_ns, began_ns - min_u64(began_ns, REST_SAVING_NS));
    fs->bypass.may_rest_at_ns += REST_SHARE * (monotonic_ns() - began_ns);
}

/* Opening the image would break our lease. A file's first read wakes it, for the access time. */
static bool can_open_source(struct fs *fs)
{
    struct bypass_state *state = &fs->bypass;
    if (!fs->device->is_image || state->may_open_image)
        return true;
    uint64_t began_ns = monotonic_ns();
    if (began_ns < state->last_edit_ns + QUIET_NS || began_ns < state->may_rest_at_ns ||
        fs_is_kept_awake(fs))
        return false;
    fs_rest(fs);
    bypass_charge(fs, began_ns);
    return state->may_open_image;
}

/* False if we or the client may hold other bytes than the log and the source do. */
static bool is_settled(struct fs *fs, struct inode *inode)
{
    if (as_file(inode)->writers > 0)
        return false;
    struct dirty_survey unwritten = pages_survey(&inode->pages, 1);
    return unwritten.pages == 0 && !unwritten.has_writeback && as_file(inode)->write_errors == 0 &&
           !as_node(inode)->has_wrong_pages && !file_is_unreadable(inode) && !fs->device->overlay &&
           !(fs->volume.journal && journal_is_aborted(fs->volume.journal));
}

static void add_run(struct fs_layout *layout, struct block_run run)
{
    struct block_run *last = layout->count ? &layout->runs[layout->count - 1] : NULL;
    if (last && last->lblk + last->count == run.lblk && last->pblk + last->count == run.pblk) {
        last->count += run.count;
        return;
    }
    layout->runs = grow_array(layout->runs, &layout->capacity, layout->count + 1, sizeof(run));
    layout->runs[layout->count++] = run;
}

/* Lists the run at `*next`, and moves that past it. A block that is live in the log is left out. */
static int list_run(struct inode *inode, uint32_t *next, uint32_t end, struct fs_layout *layout)
{
    struct extent run;
    int err = map_lookup(&inode->map, *next, &run);
    if (err)
        return err;
    uint32_t count = min_u64(run.length, end - *next);
    struct journal *journal = inode->volume->journal;
    if (run.state == EXTENT_WRITTEN && journal && journal_data_is_live(journal, run.pblk, &count))
        layout->is_partial = true;
    else if (run.state == EXTENT_WRITTEN)
        add_run(layout, (struct block_run){*next, count, run.pblk});
    *next += count;
    return 0;
}

/* Any range waits for a truncation to end, and keeps the map as it is. */
static int list_one_turn(struct fs *fs, struct inode *inode, uint32_t *next, size_t most_runs,
                         struct fs_layout *layout)
{
    struct range_lock lock;
    range_lock(&lock, inode, 0, 1, RANGE_SHARED);
    inode_lock_shared(inode);
    layout->size = inode->size;
    inode_unlock(inode);
    uint32_t end = min_u64(div_round_up(layout->size, fs->volume.geometry.block_bytes), LBLK_END);
    int err = is_settled(fs, inode) ? 0 : -EAGAIN;
    for (unsigned step = 0;
         !err && *next < end && layout->count < most_runs && step < STEPS_PER_TURN; step++)
        err = list_run(inode, next, end, layout);
    if (*next >= end || layout->count == most_runs)
        *next = LBLK_END;
    range_unlock(&lock);
    return err;
}

/* These write a deletion after its call has returned, where only a lease makes others wait. */
static bool depends_on_lease(const struct fs *fs)
{
    const struct geometry *geometry = &fs->volume.geometry;
    return fs->device->is_image &&
           (geometry->has_quota || geometry->has_xattr_inodes || fs->config.is_reproducible);
}

int fs_find_layout(struct fs *fs, struct fs_file *file, size_t most_runs, struct fs_layout *layout)
{
    struct inode *inode = file->inode;
    if (depends_on_lease(fs))
        return -EOPNOTSUPP;
    as_node(inode)->is_bypassed = true;
    if (as_file(inode)->writers > 0 || file->verity || !can_open_source(fs))
        return -EAGAIN;
    layout->block_shift = fs->volume.geometry.block_shift;
    uint64_t deadline_ns = monotonic_ns() + SEARCH_NS;
    uint32_t next = 0;
    int err;
    while (!(err = list_one_turn(fs, inode, &next, most_runs, layout)) && next < LBLK_END &&
           monotonic_ns() < deadline_ns)
        fiber_yield();
    layout->is_partial |= next < LBLK_END;
    return err;
}
