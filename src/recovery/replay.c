#include "recovery/internal.h"

#include "base/log.h"
#include "lbio_uring/overlay.h"

#define ADVICE                                                                                     \
    "mount it read-write once with Linux and then run e2fsck -f, or skip its journal with -o "     \
    "ro,norecovery"

int replay_refuse(const struct replay *replay, const char *problem)
{
    return log_failure(-EUCLEAN, "%s: the journal's fast commits do not fit (%s)",
                       replay->volume->device->path, problem);
}

/* Freed data blocks stay held to the end: a later record may want them. */
static void ignore_commit(void *context UNUSED, tid_t tid UNUSED)
{
}

static void ignore_abort(void *context UNUSED)
{
}

static int apply(struct replay *replay)
{
    int err = replay_set_ranges_aside(replay);
    if (!err)
        err = quota_open(replay->inodes, 0);
    if (!err)
        err = replay_load_orphans(replay);
    if (!err)
        err = replay_names(replay);
    if (!err) {
        replay_drop_nameless(replay);
        err = replay_ranges(replay);
    }
    replay_release_inodes(replay);
    return err;
}

/* Through a journal without a log, whose commits write straight to the overlay. */
static int apply_in_memory(struct replay *replay)
{
    struct volume *volume = replay->volume;
    struct journal_layout layout = {.block_bytes = volume->geometry.block_bytes};
    struct journal_config config = {.on_commit = ignore_commit, .on_abort = ignore_abort};
    struct journal *journal;
    int err = journal_open(volume->device, &layout, &journal);
    if (err)
        return err;
    volume->journal = journal;
    err = journal_activate(volume->journal, volume->cache, &config);
    volume->is_replaying = true;
    if (!err)
        err = apply(replay);
    volume->is_replaying = false;
    if (!err)
        err = journal_rest(volume->journal);
    journal_close(volume->journal);
    volume->journal = NULL;
    return !err && volume->is_damaged ? -EUCLEAN : err;
}

static int apply_and_log(struct replay *replay, struct journal *journal)
{
    struct volume *volume = replay->volume;
    struct overlay *changes = overlay_create();
    volume->device->read_only = true;
    volume->device->overlay = changes;
    int err = apply_in_memory(replay);
    volume->device->overlay = NULL;
    volume->device->read_only = false;
    if (!err)
        err = journal_supersede_fast_commits(journal, volume->cache, changes);
    overlay_destroy(changes);
    return err;
}

int fast_commits_replay(struct inode_table *inodes, struct journal *journal,
                        const struct fast_commits *commits)
{
    struct volume *volume = inodes->volume;
    struct replay replay = {.inodes = inodes, .volume = volume};
    const struct geometry *geometry = &volume->geometry;
    const char *problem =
        fast_commit_records_decode(commits->blocks, commits->block_count, geometry->block_bytes,
                                   &replay.records, &replay.count);
    int err;
    if (problem)
        err = replay_refuse(&replay, problem);
    else
        err =
            volume->device->read_only ? apply_in_memory(&replay) : apply_and_log(&replay, journal);
    free(replay.records);
    if (!err)
        return 0;
    return log_failure(
        err, "%s has fast commits that aiosfs cannot replay (%s), and has left whole; " ADVICE,
        volume->device->path, strerror(-err));
}
