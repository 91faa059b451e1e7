/* The log on disk: where its blocks are, its superblock, and the journal's life cycle. */
#include "base/log.h"
#include "journal/internal.h"

enum {
    MIN_TRANSACTION_BLOCKS = 255
};

uint32_t log_capacity(const struct journal *journal)
{
    return journal->super.end - journal->super.first;
}

uint32_t log_advance(const struct journal *journal, uint32_t position, uint32_t blocks)
{
    uint32_t first = journal->super.first;
    return first + ((uint64_t)position - first + blocks) % log_capacity(journal);
}

/*
 * With room for fast commits, replayers disagree on where the log wraps: e2fsck 1.47.0 runs on into
 * that room, and Linux aborts if a log ends there. So ours stops short, and starts afresh.
 */
bool log_must_rewind(const struct journal *journal, size_t blocks)
{
    return journal->super.end < journal->super.file_end &&
           journal->head + blocks >= journal->super.end;
}

uint64_t log_offset(const struct journal *journal, uint32_t position)
{
    size_t low = 0;
    size_t high = journal->extent_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (journal->extents[middle].lblk <= position)
            low = middle;
        else
            high = middle;
    }
    const struct extent *extent = &journal->extents[low];
    return (extent->pblk + position - extent->lblk) * journal->super.block_bytes;
}

/* Far from whatever the log's blocks still hold: even another volume's passes a v1 checksum. */
tid_t log_fresh_tid(const struct journal *journal)
{
    return (tid_t)journal->super.sequence + (1U << 24) + random_u32() % (1U << 28);
}

static int write_super(struct journal *journal, const struct jbd2_super *super)
{
    jbd2_super_encode(super, journal->super_block);
    return device_write_fua(journal->device, log_offset(journal, 0), journal->super_block,
                            super->block_bytes);
}

int log_write_tail(struct journal *journal, uint32_t start, tid_t tid)
{
    struct jbd2_super super = journal->super;
    super.start = start;
    super.sequence = tid;
    return write_super(journal, &super);
}

static int read_super(struct journal *journal, uint32_t block_bytes)
{
    int err = device_read(journal->device, journal->extents[0].pblk * block_bytes,
                          journal->super_block, block_bytes);
    if (err)
        return err;
    const char *problem = jbd2_super_decode(journal->super_block, &journal->super);
    if (!problem && journal->super.block_bytes != block_bytes)
        problem = "wrong block size";
    if (!problem &&
        journal->super.file_end > extent_end(&journal->extents[journal->extent_count - 1]))
        problem = "the log is longer than its file";
    if (problem)
        return log_failure(problem_errno(problem), "%s: the journal is damaged (%s); run e2fsck",
                           journal->device->path, problem);
    return 0;
}

int journal_open(struct device *device, const struct journal_layout *layout,
                 struct journal **opened)
{
    size_t map_bytes = layout->extent_count * sizeof(struct extent);
    struct journal *journal = must_alloc(sizeof(*journal));
    *journal = (struct journal){
        .device = device,
        .extent_count = layout->extent_count,
        .volume_blocks = layout->volume_blocks,
        .super.block_bytes = layout->block_bytes,
        .super_block = must_alloc_aligned(layout->block_bytes, layout->block_bytes),
        .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
    };
    int err = 0;
    if (has_log(journal)) {
        journal->extents = memcpy(must_alloc(map_bytes), layout->extents, map_bytes);
        err = read_super(journal, layout->block_bytes);
    }
    journal->opened_super = journal->super;
    if (err) {
        journal_close(journal);
        return err;
    }
    *opened = journal;
    return 0;
}

bool journal_needs_replay(const struct journal *journal)
{
    return journal->super.start != 0;
}

bool journal_recorded_error(const struct journal *journal)
{
    return journal->super.error != 0;
}

/* Replay takes a torn one-write commit whole or not at all only under the v1 checksum. */
static void choose_features(struct jbd2_super *super, const struct journal_config *config)
{
    super->end = config->has_fast_commit ? jbd2_end_before_fast_commits(super) : super->file_end;
    super->compat &= ~JBD2_COMPAT_CHECKSUM;
    super->incompat = JBD2_INCOMPAT_REVOKE | (config->has_64bit ? JBD2_INCOMPAT_64BIT : 0);
    if (config->mode == COMMIT_AUTO) {
        super->compat |= JBD2_COMPAT_CHECKSUM;
        super->incompat |= JBD2_INCOMPAT_ASYNC_COMMIT;
    } else if (config->has_checksums) {
        super->incompat |= JBD2_INCOMPAT_CSUM_V3;
    }
}

static int start_log(struct journal *journal, tid_t tid)
{
    struct jbd2_super *super = &journal->super;
    super->error = 0;
    journal->head = super->first;
    int err = log_write_tail(journal, super->first, tid);
    if (!err)
        chore_start(&journal->checkpointer, sched_background_worker(journal->device->sched),
                    "the checkpointer", checkpointer_main, journal);
    return err;
}

int journal_activate(struct journal *journal, struct cache *cache,
                     const struct journal_config *config)
{
    journal->cache = cache;
    journal->config = *config;
    if (has_log(journal))
        choose_features(&journal->super, config);
    /* A quarter leaves room for descriptors, and for the revokes of open handles. */
    size_t log_share = has_log(journal) ? log_capacity(journal) / 4 : SIZE_MAX;
    journal->max_transaction_blocks =
        max_u64(min_u64(log_share, cache->page_count / 16), MIN_TRANSACTION_BLOCKS);

    tid_t tid = log_fresh_tid(journal);
    journal->committed_tid = tid - 1;
    journal->running = transaction_create(tid);
    return has_log(journal) ? start_log(journal, tid) : 0;
}

int journal_deactivate(struct journal *journal)
{
    chore_stop(&journal->checkpointer);
    int err = journal_commit_all(journal);
    if (!err)
        err = journal_checkpoint(journal);
    if (err || !has_log(journal))
        return err;
    if (journal->config.restores_features) {
        /* After a crash, what we found was our own. */
        journal->super.compat = journal->opened_super.compat & ~JBD2_COMPAT_CHECKSUM;
        journal->super.incompat = journal->opened_super.incompat & ~JBD2_INCOMPAT_ASYNC_COMMIT;
    }
    return log_write_tail(journal, 0, journal->committed_tid + 1);
}

void journal_close(struct journal *journal)
{
    chore_stop(&journal->checkpointer);
    checkpoint_discard(journal);
    if (journal->running)
        transaction_destroy(journal, journal->running);
    free(journal->super_block);
    free(journal->extents);
    free(journal);
}

void journal_abort(struct journal *journal, const char *why)
{
    if (atomic_exchange(&journal->is_aborted, true))
        return;
    log_line("%s: the journal is aborted (%s) and the volume is now read-only; unmount it and run "
             "e2fsck",
             journal->device->path, why);
    journal->config.on_abort(journal->config.context);
}

bool journal_is_aborted(const struct journal *journal)
{
    return journal->is_aborted;
}

int journal_record_error(struct journal *journal)
{
    /* No checkpoint starts after an abort, so once this one ends the superblock is ours. */
    ASSERT(journal->is_aborted);
    if (!has_log(journal))
        return 0;
    pthread_mutex_lock(&journal->mutex);
    while (journal->is_checkpointing)
        waitq_wait(&journal->checkpoint_ended, &journal->mutex, "a checkpoint");
    pthread_mutex_unlock(&journal->mutex);

    struct jbd2_super super;
    jbd2_super_decode(journal->super_block, &super);
    super.error = -EIO;
    return write_super(journal, &super);
}
