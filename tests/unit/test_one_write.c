/* The one-write commit and logged data, shown by what the drive is sent. */
#include "format/jbd2.h"
#include "fs/internal.h"
#include "journal/internal.h"
#include "support/syncer.h"
#include "support/unit.h"

#include <bsd/sys/endian.h>
#include <fcntl.h>

static struct journal *journal_of(struct mounted *mounted)
{
    return mounted->fs->journal;
}

static struct fs_file *synced_file(struct mounted *mounted, const char *name)
{
    struct fs_file *file = file_with_an_append(mounted, name);
    assert_ok(fs_fsync(mounted->fs, file, false));
    return file;
}

/* Returns where in the trace its commands begin. */
static size_t sync_now(struct mounted *mounted, struct fs_file *file, bool data_only)
{
    size_t mark = mounted->drive->count;
    assert_ok(fs_fsync(mounted->fs, file, data_only));
    return mark;
}

static void expect_one_write(struct mounted *mounted, size_t mark)
{
    assert_int_equal(mounted->drive->count, mark + 1);
    assert_true(is_one_write_commit(mounted->drive->trace[mark]));
    assert_int_equal(mounted->drive->trace[mark]->op, IO_WRITE_FUA);
}

static void expect_overlapped(struct mounted *mounted, size_t mark)
{
    const struct command *flush = test_device_find(mounted->drive, mark, is_flush);
    const struct command *commit = test_device_find(mounted->drive, mark, is_commit_write);
    assert_non_null(flush);
    assert_non_null(commit);
    assert_true(commit->sent_at > flush->done_at);
    assert_int_equal(test_device_count(mounted->drive, mark, is_flush), 1);
}

static void expect_block(struct mounted *mounted, struct fs_file *file, uint32_t lblk,
                         const uint8_t *expected)
{
    uint8_t found[BLOCK];
    assert_int_equal(read_into(mounted->fs, file, lblk * BLOCK, BLOCK, found), BLOCK);
    assert_memory_equal(found, expected, BLOCK);
}

static void test_small_fsync_is_one_write_and_waits_for_it(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    size_t mark = mounted->drive->count;
    struct syncer syncer;
    mounted->drive->holds = is_write;
    start_sync(&syncer, mounted, file);
    assert_false(syncer.task.is_done);
    mounted->drive->holds = NULL;
    assert_ok(task_join(&syncer.task));
    expect_one_write(mounted, mark);
    sync_now(mounted, file, false);
    assert_int_equal(mounted->drive->count, mark + 1);
}

static void test_large_fsync_is_overlapped_and_the_next_small_one_is_not(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, MIB, FILLER);
    expect_overlapped(mounted, sync_now(mounted, file, false));
    write_bytes(mounted, file, MIB, BLOCK, FILLER);
    expect_one_write(mounted, sync_now(mounted, file, false));
}

static void test_commit_waits_for_the_one_before(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *files[8];
    struct syncer syncers[ARRAY_LEN(files)];
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        files[i] = file_with_an_append(mounted, (char[]){'a' + i, '\0'});
    write_bytes(mounted, files[0], 0, MIB, FILLER);
    size_t mark = mounted->drive->count;
    mounted->drive->holds = is_commit_write;
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        start_sync(&syncers[i], mounted, files[i]);
    assert_null(test_device_find(mounted->drive, mark, is_one_write_commit));

    mounted->drive->holds = NULL;
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        assert_ok(task_join(&syncers[i].task));
    assert_int_equal(test_device_count(mounted->drive, mark, is_one_write_commit), 1);
    assert_true(test_device_find(mounted->drive, mark, is_one_write_commit)->sent_at >
                test_device_find(mounted->drive, mark, is_commit_write)->done_at);
}

static void test_unflushed_overwrite_makes_it_overlapped(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file");
    assert_ok(journal_checkpoint(journal_of(mounted)));
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, "direct", 6, O_DIRECT), 6);
    write_bytes(mounted, file, 2 * BLOCK, BLOCK, FILLER);
    expect_overlapped(mounted, sync_now(mounted, file, false));
}

static void test_unflushed_append_to_another_file_makes_it_overlapped(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    assert_int_equal(fs_write(mounted->fs, &ROOT, open_file(mounted, "other"), 0, "x", 1, O_DIRECT),
                     1);
    expect_overlapped(mounted, sync_now(mounted, file, false));
}

static void test_zeroed_tail_is_durable_before_the_size_that_shows_it(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file");
    assert_ok(journal_checkpoint(journal_of(mounted)));
    struct fs_entry entry;
    assert_ok(fs_lookup(fs_root(mounted->fs), "file", &entry));
    for (off_t size = BLOCK + 10; size < 3 * (off_t)BLOCK; size += BLOCK)
        assert_ok(
            fs_setattr(mounted->fs, &ROOT, entry.inode, SET_SIZE, &(struct stat){.st_size = size}));
    expect_overlapped(mounted, sync_now(mounted, file, false));
}

static void test_revoke_makes_it_overlapped(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    assert_ok(fs_fallocate(mounted->fs, &ROOT, file, punch, 0, BLOCK));
    expect_overlapped(mounted, sync_now(mounted, file, false));
}

static void test_transaction_number_zero_is_overlapped(void **state)
{
    struct mounted *mounted = *state;
    struct journal *journal = journal_of(mounted);
    journal->running->tid = (journal->running->tid | UINT32_MAX) + 1;
    struct fs_file *file = open_file(mounted, "file");
    expect_overlapped(mounted, sync_now(mounted, file, false));
}

static void test_overwrite_commits_only_while_its_block_is_live(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file");
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    expect_one_write(mounted, sync_now(mounted, file, true));

    assert_ok(journal_checkpoint(journal_of(mounted)));
    size_t mark = mounted->drive->count;
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    sync_now(mounted, file, true);
    assert_int_equal(mounted->drive->count, mark + 1);
    assert_true(is_data_write(mounted->drive->trace[mark]));
    assert_int_equal(mounted->drive->trace[mark]->op, IO_WRITE_FUA);
}

static void test_block_stays_live_until_the_tail_is_durable(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file");
    mounted->drive->holds = is_flush;
    service_kick(&journal_of(mounted)->checkpointer);
    let_others_run();
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    expect_one_write(mounted, sync_now(mounted, file, true));
}

static void test_block_logged_often_goes_home_once(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    size_t mark = mounted->drive->count;
    for (unsigned i = 0; i < 40; i++) {
        write_bytes(mounted, file, i * 100, 100, FILLER);
        sync_now(mounted, file, false);
    }
    assert_int_equal(test_device_count(mounted->drive, mark, is_data_write), 0);
    assert_ok(journal_checkpoint(journal_of(mounted)));
    assert_int_equal(test_device_count(mounted->drive, mark, is_data_write), 1);
}

/* With the magic number, since the copy is escaped for as long as its commit lasts. */
static void test_evicted_block_is_read_from_its_copy(void **state)
{
    struct mounted *mounted = *state;
    uint8_t block[BLOCK];
    be32enc(memset(block, FILLER, BLOCK), JBD2_MAGIC);
    struct fs_file *file = open_file(mounted, "file");
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, block, BLOCK, 0), BLOCK);
    struct syncer syncer;
    mounted->drive->holds = is_write;
    start_sync(&syncer, mounted, file);
    evict_everything(mounted->fs);
    expect_block(mounted, file, 0, block);
    mounted->drive->holds = NULL;
    assert_ok(task_join(&syncer.task));

    evict_everything(mounted->fs);
    write_bytes(mounted, file, 100, 1, block[100] = 1);
    expect_block(mounted, file, 0, block);
    remount(mounted);
    expect_block(mounted, open_file(mounted, "file"), 0, block);
}

static void expect_fua_pieces(struct mounted *mounted, size_t mark, size_t pieces)
{
    assert_int_equal(mounted->drive->count, mark + pieces);
    for (size_t i = mark; i < mounted->drive->count; i++) {
        assert_int_equal(mounted->drive->trace[i]->op, IO_WRITE_FUA);
        assert_int_not_equal(mounted->drive->trace[i]->done_at, NEVER);
    }
}

static void test_every_piece_has_fua_where_the_drive_splits_it(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    mounted->drive->device->max_request_bytes = 2 * BLOCK;
    /* The descriptor, data, bitmap, group, inode and commit blocks. */
    expect_fua_pieces(mounted, sync_now(mounted, file, false), 3);
}

static void test_both_pieces_have_fua_where_the_log_wraps(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    struct journal *journal = journal_of(mounted);
    assert_ok(journal_checkpoint(journal));
    journal->head = journal->super.end - 2;
    expect_fua_pieces(mounted, sync_now(mounted, file, false), 2);
}

static void test_no_flush_without_a_volatile_cache(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->device->has_volatile_cache = false;
    struct fs_file *file = file_with_an_append(mounted, "file");
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 2 * BLOCK, "x", 1, O_DIRECT), 1);
    size_t mark = sync_now(mounted, file, false);
    assert_int_equal(mounted->drive->count, mark + 1);
    assert_int_equal(mounted->drive->trace[mark]->op, IO_WRITE);
}

static void test_failure_aborts_and_keeps_what_was_synced(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    mounted->drive->fails = is_one_write_commit;
    assert_int_equal(fs_fsync(mounted->fs, file, false), -EIO);
    assert_int_equal(fs_fsync(mounted->fs, file, true), -EIO);
    assert_true(fs_is_read_only(mounted->fs));
    uint8_t block[BLOCK];
    memset(block, FILLER, BLOCK);
    evict_everything(mounted->fs);
    expect_block(mounted, file, 1, block);
    expect_unclean_unmount(mounted);
    expect_block(mounted, open_file(mounted, "file"), 0, block);
}

static void test_data_journal_writes_nothing_in_place(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, 64 * BLOCK, FILLER);
    mounted->config.data_mode = DATA_JOURNAL;
    remount(mounted);
    file = open_file(mounted, "file");
    write_bytes(mounted, file, 32 * BLOCK, 64 * BLOCK, FILLER);
    size_t mark = sync_now(mounted, file, true);
    assert_int_equal(test_device_count(mounted->drive, mark, is_write), 1);
    assert_true(test_device_find(mounted->drive, mark, is_one_write_commit)->bytes > 64 * BLOCK);
}

static void test_revokes_alone_do_not_overflow_the_log(void **state)
{
    struct mounted *mounted = *state;
    assert_ok(fs_unmount(mounted->fs));
    image_format(&mounted->image, "-b 1024 -J size=1");
    mounted->config.data_mode = DATA_JOURNAL;
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    struct journal *journal = journal_of(mounted);
    struct fs_file *file = open_file(mounted, "file");
    struct handle handle;
    /* As from logged data that is written and truncated over and over. */
    for (unsigned block = 0; block < 2 * log_capacity(journal); block++) {
        assert_ok(journal_start(journal, 1, &handle));
        pthread_mutex_lock(&journal->mutex);
        for (unsigned i = 0; i < jbd2_revokes_per_block(&journal->super); i++)
            transaction_revoke(handle.transaction, journal->volume_blocks - 1 - i);
        pthread_mutex_unlock(&journal->mutex);
        assert_ok(journal_stop(&handle, 0));
    }
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_ok(fs_sync(mounted->fs));
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_small_fsync_is_one_write_and_waits_for_it),
        mounted_test(test_large_fsync_is_overlapped_and_the_next_small_one_is_not),
        mounted_test(test_commit_waits_for_the_one_before),
        mounted_test(test_unflushed_overwrite_makes_it_overlapped),
        mounted_test(test_unflushed_append_to_another_file_makes_it_overlapped),
        mounted_test(test_zeroed_tail_is_durable_before_the_size_that_shows_it),
        mounted_test(test_revoke_makes_it_overlapped),
        mounted_test(test_transaction_number_zero_is_overlapped),
        mounted_test(test_overwrite_commits_only_while_its_block_is_live),
        mounted_test(test_block_stays_live_until_the_tail_is_durable),
        mounted_test(test_block_logged_often_goes_home_once),
        mounted_test(test_evicted_block_is_read_from_its_copy),
        mounted_test(test_every_piece_has_fua_where_the_drive_splits_it),
        mounted_test(test_both_pieces_have_fua_where_the_log_wraps),
        mounted_test(test_no_flush_without_a_volatile_cache),
        mounted_test(test_failure_aborts_and_keeps_what_was_synced),
        mounted_test(test_data_journal_writes_nothing_in_place),
        mounted_test(test_revokes_alone_do_not_overflow_the_log),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
