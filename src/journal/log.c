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

struct log_half log_half_at(const struct journal *journal, uint32_t position)
{
    const struct jbd2_super *super = &journal->super;
    uint32_t middle = super->first + log_capacity(journal) / 2;
    return position < middle || position >= super->end ? (struct log_half){super->first, middle}
                                                       : (struct log_half){middle, super->end};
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

/*
 * Far from any number that the log's blocks still hold: even another volume's log passes a v1
 * checksum.
 */
tid_t log_fresh_tid(const struct journal *journal)
{
    return (tid_t)journal->super.sequence + (1U << 24) + random_u32() % (1U << 28);
}

static int write_super(struct journal *journal, const struct jbd2_super *super)
{
    jbd2_super_encode(super, journal->super_block);
    return device_write_fua(journal->log_device, log_offset(journal, journal->super_position),
                            journal->super_block, super->block_bytes);
}

int log_write_tail(struct journal *journal, uint32_t start, tid_t tid)
{
    struct jbd2_super super = journal->super;
    super.start = start;
    super.sequence = tid;
    return write_super(journal, &super);
}

typedef int device_reader(struct device *device, uint64_t offset, void *buffer, size_t bytes);

static int read_super(struct journal *journal, uint32_t block_bytes, device_reader *reader)
{
    int err = reader(journal->log_device, log_offset(journal, journal->super_position),
                     journal->super_block, block_bytes);
    if (err)
        return err;
    const char *problem = jbd2_super_decode(journal->super_block, &journal->super);
    if (!problem && journal->super.block_bytes != block_bytes)
        problem = "wrong block size";
    if (!problem && journal->super.first <= journal->super_position)
        problem = "bad log size";
    if (!problem &&
        journal->super.file_end > extent_end(&journal->extents[journal->extent_count - 1]))
        problem = "the log is longer than its file";
    if (problem)
        return log_failure(
            problem_errno(problem),
            "%s: the journal is damaged (%s); run e2fsck, or mount with -o ro,norecovery",
            journal->device->path, problem);
    return 0;
}

static int open_with(struct device *device, const struct journal_layout *layout,
                     device_reader *reader, struct journal **opened)
{
    size_t map_bytes = layout->extent_count * sizeof(struct extent);
    struct journal *journal = must_zalloc_aligned(sizeof(*journal));
    *journal = (struct journal){
        .device = device,
        .log_device = device->log_device ? device->log_device : device,
        .super_position = layout->super_position,
        .extent_count = layout->extent_count,
        .volume_blocks = layout->volume_blocks,
        .mounted_ns = layout->mounted_ns,
        .super.block_bytes = layout->block_bytes,
        .super_block = must_alloc_aligned(layout->block_bytes, layout->block_bytes),
        .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
    };
    int err = 0;
    if (has_log(journal)) {
        journal->extents = memcpy(must_alloc(map_bytes), layout->extents, map_bytes);
        err = read_super(journal, layout->block_bytes, reader);
    }
    journal->opened_super = journal->super;
    if (err) {
        journal_close(journal);
        return err;
    }
    *opened = journal;
    return 0;
}

int journal_open(struct device *device, const struct journal_layout *layout,
                 struct journal **opened)
{
    return open_with(device, layout, device_read, opened);
}

int journal_reopen_stored(struct journal **journal)
{
    struct journal *old = *journal;
    struct journal_layout layout = {old->extents,       old->extent_count, old->super.block_bytes,
                                    old->volume_blocks, old->mounted_ns,   old->super_position};
    int err = open_with(old->device, &layout, device_read_stored, journal);
    if (!err)
        journal_close(old);
    return err;
}

bool journal_needs_replay(const struct journal *journal)
{
    return journal->super.start != 0;
}

bool journal_recorded_error(const struct journal *journal)
{
    return journal->super.error != 0;
}

/* Replay takes a torn commit whole or not at all only under the v1 checksum. See invariant 8. */
static bool wants_whole_sum(const struct journal_config *config, bool has_orphans)
{
    return config->mode == COMMIT_AUTO && !(has_orphans && config->has_checksums);
}

bool log_needs_other_features(const struct journal *journal, bool has_orphans)
{
    return wants_whole_sum(&journal->config, has_orphans) != log_has_whole_sum(journal);
}

void log_choose_features(struct journal *journal, bool has_orphans)
{
    struct jbd2_super *super = &journal->super;
    const struct journal_config *config = &journal->config;
    super->compat &= ~JBD2_COMPAT_CHECKSUM;
    super->incompat = JBD2_INCOMPAT_REVOKE | (config->has_64bit ? JBD2_INCOMPAT_64BIT : 0);
    if (wants_whole_sum(config, has_orphans)) {
        super->compat |= JBD2_COMPAT_CHECKSUM;
        super->incompat |= JBD2_INCOMPAT_ASYNC_COMMIT;
    } else if (config->has_checksums) {
        super->incompat |= JBD2_INCOMPAT_CSUM_V3;
    }
}

int journal_wake(struct journal *journal)
{
    pthread_mutex_lock(&journal->mutex);
    journal->is_resting = false;
    journal->head = journal->super.first;
    journal->has_committed_orphans = has_orphans(journal);
    log_choose_features(journal, journal->has_committed_orphans);
    tid_t tid = journal->committed_tid + 1;
    pthread_mutex_unlock(&journal->mutex);
    return has_log(journal) ? log_write_tail(journal, journal->super.first, tid) : 0;
}

static int zero_written_blocks(struct journal *journal)
{
    uint64_t block_bytes = journal->super.block_bytes;
    int err = 0;
    for (size_t i = 0; !err && i < journal->extent_count; i++) {
        uint32_t first = max_u64(journal->extents[i].lblk, journal->super.first);
        uint32_t end = min_u64(extent_end(&journal->extents[i]), journal->written_end);
        if (first < end)
            err = device_zero(journal->log_device, log_offset(journal, first),
                              (end - first) * block_bytes);
    }
    journal->written_end = 0;
    return err ? err : device_flush(journal->log_device);
}

int log_mark_empty(struct journal *journal)
{
    struct jbd2_super super = journal->super;
    super.start = 0;
    super.sequence = journal->committed_tid + 1;
    /* After a crash, the v1 checksum that we found was our own. */
    super.compat = journal->opened_super.compat & ~JBD2_COMPAT_CHECKSUM;
    super.incompat = journal->opened_super.incompat & ~JBD2_INCOMPAT_ASYNC_COMMIT;
    int err = write_super(journal, &super);
    if (err || !journal->config.erases_log)
        return err;
    /* An earlier number is safe only once no block of the log can be taken for a transaction. */
    err = zero_written_blocks(journal);
    if (err)
        return err;
    super.sequence = journal->opened_super.sequence;
    memcpy(journal->super_block, journal->opened_super_block, super.block_bytes);
    return write_super(journal, &super);
}

int journal_activate(struct journal *journal, struct cache *cache,
                     const struct journal_config *config)
{
    journal->cache = cache;
    journal->config = *config;
    struct jbd2_super *super = &journal->super;
    super->end = config->has_fast_commit ? jbd2_end_before_fast_commits(super) : super->file_end;
    /* A quarter leaves room for descriptors, and for the revokes of open handles. */
    size_t log_share = has_log(journal) ? log_capacity(journal) / 4 : SIZE_MAX;
    /* With a standing record, logged data takes the place of dirty data in the cache. */
    size_t cache_share = cache->page_count / (config->keeps_standing ? 6 : 16);
    journal->max_transaction_blocks =
        max_u64(min_u64(log_share, cache_share), MIN_TRANSACTION_BLOCKS);

    if (config->erases_log) {
        journal->opened_super_block =
            memcpy(must_alloc(super->block_bytes), journal->super_block, super->block_bytes);
        journal->written_end = super->file_end;
    }
    tid_t tid = log_fresh_tid(journal);
    journal->committed_tid = tid - 1;
    journal->running = transaction_create(tid);
    super->error = 0;
    int err = journal_wake(journal);
    if (!err && has_log(journal))
        service_start(&journal->checkpointer, sched_background_worker(journal->device->sched),
                      "the checkpointer", checkpointer_main, journal);
    return err;
}

void journal_close(struct journal *journal)
{
    service_stop(&journal->checkpointer);
    checkpoint_discard(journal);
    if (journal->running)
        transaction_destroy(journal, journal->running);
    free(journal->opened_super_block);
    free(journal->super_block);
    free(journal->extents);
    free(journal);
}

void journal_check_source(struct journal *journal)
{
    if (journal->config.check_source && !journal->is_aborted)
        journal->config.check_source(journal->config.context);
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
    checkpoint_wait_for_turn(journal);
    pthread_mutex_unlock(&journal->mutex);

    struct jbd2_super super;
    jbd2_super_decode(journal->super_block, &super);
    super.error = -EIO;
    return write_super(journal, &super);
}
