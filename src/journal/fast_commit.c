/* Reading Linux's fast commits, and putting a whole transaction in their place. */
#include "format/fast_commit.h"
#include "journal/internal.h"
#include "lbio_uring/overlay.h"

int fast_commits_read(struct journal *journal, uint32_t sequence, struct fast_commits *found)
{
    const struct jbd2_super *super = &journal->super;
    struct fast_commit_scan scan = {.sequence = sequence};
    uint8_t *block = must_alloc_aligned(super->block_bytes, super->block_bytes);
    size_t capacity = 0;
    int err = 0;
    for (uint32_t at = jbd2_fast_commit_position(super); at < super->file_end; at++) {
        err = device_read(journal->log_device, log_offset(journal, at), block, super->block_bytes);
        if (err || !fast_commit_scan_block(&scan, block, super->block_bytes))
            break;
        found->blocks = grow_array(found->blocks, &capacity, scan.blocks, super->block_bytes);
        memcpy(found->blocks + (scan.blocks - 1) * super->block_bytes, block, super->block_bytes);
    }
    found->block_count = scan.whole_blocks;
    free(block);
    return err;
}

/* A frozen copy that is not the cache's, since there may be more of them than the cache holds. */
struct loose_copy {
    struct frozen frozen;
    struct page page;
};

static struct frozen *freeze_block(const struct journal *journal, uint64_t pblk,
                                   const uint8_t *block)
{
    uint32_t block_bytes = journal->super.block_bytes;
    struct loose_copy *copy = must_zalloc(sizeof(*copy));
    copy->page.data = must_alloc_aligned(block_bytes, block_bytes);
    memcpy(copy->page.data, block, block_bytes);
    copy->frozen.pblk = pblk;
    copy->frozen.copy = &copy->page;
    return &copy->frozen;
}

/* Blocks that were freed and claimed again leave their bitmaps as they were: those need no room. */
static void freeze_changes(struct commit *commit, struct overlay *changes)
{
    const struct journal *journal = commit->journal;
    uint32_t block_bytes = journal->super.block_bytes;
    uint8_t *before = must_alloc_aligned(block_bytes, block_bytes);
    uint8_t *after = must_alloc(block_bytes);
    size_t capacity = 0;
    for (uint64_t offset = 0; overlay_seek(changes, &offset); offset += block_bytes) {
        uint64_t pblk = offset / block_bytes;
        overlay_read(changes, offset, after, block_bytes);
        /* A write may mend a block that cannot be read. */
        int err = device_read_stored(journal->device, offset, before, block_bytes);
        if (!err && memcmp(before, after, block_bytes) == 0)
            continue;
        commit->frozen = grow_array(commit->frozen, &capacity, commit->frozen_count + 1,
                                    sizeof(*commit->frozen));
        commit->frozen[commit->frozen_count++] = freeze_block(journal, pblk, after);
    }
    free(before);
    free(after);
}

/*
 * One sector makes the record count and ends the fast commits. The record cannot just take their
 * number: e2fsck 1.47.0 drops a whole log over fast commits that are older than its end.
 */
static int switch_to_record(struct journal *journal, tid_t tid)
{
    struct jbd2_super *super = &journal->super;
    super->incompat &= ~JBD2_INCOMPAT_FAST_COMMIT;
    super->sequence = tid;
    return log_write_tail(journal, super->start, tid);
}

int journal_supersede_fast_commits(struct journal *journal, struct cache *cache,
                                   struct overlay *changes)
{
    journal->cache = cache;
    journal->config.mode = COMMIT_SERIAL;
    struct commit commit = {
        .journal = journal,
        .transaction = transaction_create(log_fresh_tid(journal)),
        .position = journal->super.start,
    };
    freeze_changes(&commit, changes);
    bool fits = commit.position + record_blocks(&commit) < journal->super.end;
    int err = fits ? record_write(&commit) : -EFBIG;
    if (!err)
        err = switch_to_record(journal, commit.transaction->tid);

    for (size_t i = 0; i < commit.frozen_count; i++) {
        free(commit.frozen[i]->copy->data);
        free(commit.frozen[i]);
    }
    free(commit.frozen);
    transaction_destroy(journal, commit.transaction);
    return err;
}
