#include "breaks.h"

#include "alloc/blocks.h"
#include "fs/internal.h"
#include "hooks.h"
#include "journal/internal.h"

enum safeguard {
    FLUSH,
    REVOKE,
    DATA_WAIT,
    FREE_HOLD,
    WHOLE_SUM,
    FLUSH_FIRST,
    RELOG,
    DATA_REVOKE,
    LOG_READ,
    REPLAY_FLUSH,
    STAND,
    WRITE_THROUGH,
    LINK_LAST,
    LOG_NEW_DATA,
    RANGE_FLUSH,
    ADOPT_REVOKES,
    ORPHAN_SUM,
    GHOST_HOLD,
    WAKE_MARK,
    NOTHING,
};

static const char *const NAMES[NOTHING] = {
    [FLUSH] = "flush",
    [REVOKE] = "revoke",
    [DATA_WAIT] = "data-wait",
    [FREE_HOLD] = "free-hold",
    [WHOLE_SUM] = "whole-sum",
    [FLUSH_FIRST] = "flush-first",
    [RELOG] = "relog",
    [DATA_REVOKE] = "data-revoke",
    [LOG_READ] = "log-read",
    [REPLAY_FLUSH] = "replay-flush",
    [STAND] = "stand",
    [WRITE_THROUGH] = "write-through",
    [LINK_LAST] = "link-last",
    [LOG_NEW_DATA] = "log-new-data",
    [RANGE_FLUSH] = "range-flush",
    [ADOPT_REVOKES] = "adopt-revokes",
    [ORPHAN_SUM] = "orphan-sum",
    [GHOST_HOLD] = "ghost-hold",
    [WAKE_MARK] = "wake-mark",
};

static enum safeguard broken = NOTHING;
static bool skips_next_flush;

bool break_safeguard(const char *name)
{
    for (broken = 0; broken < NOTHING && strcmp(name, NAMES[broken]) != 0;)
        broken++;
    return broken != NOTHING;
}

WRAP(device_flush);
WRAP(jbd2_revoke_encode);
WRAP(journal_order_data);
WRAP(blocks_free);
WRAP(jbd2_commit_encode);
WRAP(device_is_flushed);
WRAP(journal_data_is_live);
WRAP(journal_forget_data);
WRAP(journal_read_data);
WRAP(journal_replay);
WRAP(journal_stand);
WRAP(flusher_start);
WRAP(relocate);
WRAP(standing_adopt);
WRAP(record_extend);
WRAP(device_flush_ranges);
WRAP(standing_can_be_adopted);
WRAP(journal_activate);
WRAP(ghost_make);
WRAP(blocks_free_disowned);
WRAP(superblock_mark_in_use);

int __wrap_device_flush(struct device *device)
{
    bool is_skipped = broken == FLUSH || skips_next_flush;
    skips_next_flush = false;
    return is_skipped ? 0 : __real_device_flush(device);
}

void __wrap_jbd2_revoke_encode(const struct jbd2_super *super, uint32_t sequence,
                               const uint64_t *pblks, unsigned count, uint8_t *block)
{
    __real_jbd2_revoke_encode(super, sequence, pblks, broken == REVOKE ? 0 : count, block);
}

struct transaction *__wrap_journal_order_data(struct handle *handle)
{
    return broken == DATA_WAIT ? NULL : __real_journal_order_data(handle);
}

int __wrap_blocks_free(struct handle *handle, struct volume *volume, uint64_t pblk, uint32_t count)
{
    int err = __real_blocks_free(handle, volume, pblk, count);
    if (broken == FREE_HOLD)
        blocks_release_committed(volume, handle->tid);
    return err;
}

void __wrap_jbd2_commit_encode(const struct jbd2_super *super, uint32_t sequence,
                               struct timespec time, uint32_t whole_sum, uint8_t *block)
{
    struct jbd2_super used = *super;
    if (broken == WHOLE_SUM)
        used.compat = 0;
    __real_jbd2_commit_encode(&used, sequence, time, whole_sum, block);
}

bool __wrap_device_is_flushed(struct device *device, uint64_t ticket)
{
    return broken == FLUSH_FIRST || __real_device_is_flushed(device, ticket);
}

bool __wrap_journal_data_is_live(struct journal *journal, uint64_t pblk, uint32_t *count)
{
    return broken != RELOG && __real_journal_data_is_live(journal, pblk, count);
}

void __wrap_journal_forget_data(struct handle *handle, uint64_t pblk, uint32_t count)
{
    if (broken != DATA_REVOKE)
        __real_journal_forget_data(handle, pblk, count);
}

bool __wrap_journal_read_data(struct journal *journal, uint64_t pblk, uint8_t *data)
{
    return broken != LOG_READ && __real_journal_read_data(journal, pblk, data);
}

/* Blocks go home while the log that a kill left may still be lost. */
int __wrap_journal_replay(struct journal *journal, struct fast_commits *fast)
{
    skips_next_flush = broken == REPLAY_FLUSH;
    return __real_journal_replay(journal, fast);
}

int __wrap_journal_stand(struct journal *journal)
{
    return broken == STAND ? 0 : __real_journal_stand(journal);
}

void __wrap_flusher_start(struct file_table *files, struct data_policy policy)
{
    policy.writes_through &= broken != WRITE_THROUGH;
    policy.logs_new_data &= broken != LOG_NEW_DATA;
    __real_flusher_start(files, policy);
}

/* New data that goes home is then written before the record that exposes it, but not flushed. */
static void wait_for_unlogged_data(struct commit *commit)
{
    if (broken == LOG_NEW_DATA)
        transaction_wait_for_data(commit->journal, commit->transaction);
}

int __wrap_relocate(struct commit *commit)
{
    wait_for_unlogged_data(commit);
    return __real_relocate(commit);
}

int __wrap_standing_adopt(struct commit *commit)
{
    wait_for_unlogged_data(commit);
    return __real_standing_adopt(commit);
}

int __wrap_record_extend(struct commit *segment, uint32_t *whole_sum, bool replaces_commit_block)
{
    wait_for_unlogged_data(segment);
    /* When broken, the old commit block is overwritten together with the rest of the segment. */
    return __real_record_extend(segment, whole_sum, replaces_commit_block && broken != LINK_LAST);
}

int __wrap_device_flush_ranges(struct device *device, const struct byte_range *ranges, size_t count)
{
    return broken == RANGE_FLUSH ? 0 : __real_device_flush_ranges(device, ranges, count);
}

bool __wrap_standing_can_be_adopted(struct journal *journal)
{
    size_t revoke_count = journal->running->revoke_count;
    if (broken == ADOPT_REVOKES)
        journal->running->revoke_count = 0;
    bool can = __real_standing_can_be_adopted(journal);
    journal->running->revoke_count = revoke_count;
    return can;
}

static bool sees_no_orphans(void *context UNUSED)
{
    return false;
}

int __wrap_journal_activate(struct journal *journal, struct cache *cache,
                            const struct journal_config *config)
{
    struct journal_config used = *config;
    if (broken == ORPHAN_SUM)
        used.has_orphans = sees_no_orphans;
    return __real_journal_activate(journal, cache, &used);
}

/* An unlinked file's data blocks can be reused after the next commit, as if it were closed. */
int __wrap_ghost_make(struct handle *handle, struct inode *inode, const struct holdings *holdings)
{
    int err = __real_ghost_make(handle, inode, holdings);
    for (size_t i = 0; broken == GHOST_HOLD && i < holdings->blocks.count; i++) {
        const struct map_range *range = &holdings->blocks.ranges[i];
        if (!range->holds_metadata)
            __real_blocks_free_disowned(handle, inode->volume, range->pblk, range->count);
    }
    return err;
}

/* And they must not be freed twice. */
void __wrap_blocks_free_disowned(struct handle *handle, struct volume *volume, uint64_t pblk,
                                 uint32_t count)
{
    if (broken != GHOST_HOLD)
        __real_blocks_free_disowned(handle, volume, pblk, count);
}

int __wrap_superblock_mark_in_use(struct fs *fs)
{
    return broken == WAKE_MARK && fs->rest.is_resting ? 0 : __real_superblock_mark_in_use(fs);
}
