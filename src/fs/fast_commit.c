#include "fs/fast_commit.h"

#include "base/log.h"
#include "lbio_uring/overlay.h"

#define ADVICE                                                                                     \
    "mount it read-write once with Linux and then run e2fsck -f, or skip its journal with -o "     \
    "ro,norecovery"

int fast_refuse(const struct fast_replay *replay, const char *problem)
{
    return log_failure(-EUCLEAN, "%s: the journal's fast commits do not fit (%s)",
                       replay->fs->device->path, problem);
}

/* Freed data blocks stay held to the end: a later record may want them. */
static void ignore_commit(void *context UNUSED, tid_t tid UNUSED)
{
}

static void ignore_abort(void *context UNUSED)
{
}

static int apply(struct fast_replay *replay)
{
    int err = fast_set_ranges_aside(replay);
    if (!err)
        err = fast_files_load_orphans(replay);
    if (!err)
        err = fast_apply_names(replay);
    if (!err) {
        fast_files_drop_nameless(replay);
        err = fast_apply_ranges(replay);
    }
    fast_files_release(replay);
    return err;
}

/* Through a journal without a log, whose commits write straight to the overlay. */
static int apply_in_memory(struct fast_replay *replay)
{
    struct volume *volume = replay->volume;
    struct journal_layout layout = {.block_bytes = volume->geometry.block_bytes};
    struct journal_config config = {.on_commit = ignore_commit, .on_abort = ignore_abort};
    int err = journal_open(volume->device, &layout, &volume->journal);
    if (err)
        return err;
    err = journal_activate(volume->journal, volume->cache, &config);
    volume->is_replaying = true;
    if (!err)
        err = apply(replay);
    volume->is_replaying = false;
    if (!err)
        err = journal_deactivate(volume->journal);
    journal_close(volume->journal);
    volume->journal = NULL;
    return !err && volume->is_damaged ? -EUCLEAN : err;
}

static int apply_and_log(struct fast_replay *replay)
{
    struct fs *fs = replay->fs;
    struct overlay *changes = overlay_create();
    fs->device->read_only = true;
    fs->device->overlay = changes;
    int err = apply_in_memory(replay);
    fs->device->overlay = NULL;
    fs->device->read_only = false;
    if (!err)
        err = journal_supersede_fast_commits(fs->journal, fs->cache, changes);
    overlay_destroy(changes);
    return err;
}

int fast_commits_replay(struct fs *fs, const struct fast_commits *commits)
{
    struct fast_replay replay = {.fs = fs, .volume = &fs->volume};
    const struct geometry *geometry = &fs->volume.geometry;
    /* The allocator knows nothing of clusters. */
    if (geometry->cluster_shift > 0)
        return log_failure(
            -EOPNOTSUPP, "%s has fast commits, which aiosfs cannot replay under bigalloc; " ADVICE,
            fs->device->path);
    const char *problem =
        fast_records_decode(commits->blocks, commits->block_count, geometry->block_bytes,
                            &replay.records, &replay.count);
    int err;
    if (problem)
        err = fast_refuse(&replay, problem);
    else
        err = fs->device->read_only ? apply_in_memory(&replay) : apply_and_log(&replay);
    free(replay.records);
    if (!err)
        return 0;
    return log_failure(
        err, "%s has fast commits that aiosfs cannot replay (%s), and has left whole; " ADVICE,
        fs->device->path, strerror(-err));
}
