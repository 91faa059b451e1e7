/* The overlapped commit, shown by the order of events at the drive. */
#include "support/syncer.h"
#include "support/unit.h"

static int overlap_setup(void **state)
{
    int err = mounted_setup(state);
    struct mounted *mounted = *state;
    mounted->config.commit_mode = COMMIT_OVERLAP;
    remount(mounted);
    return err;
}

#define overlap_test(name) cmocka_unit_test_setup_teardown(name, overlap_setup, mounted_teardown)

static void test_log_is_in_flight_with_the_data(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    size_t mark = mounted->drive->count;
    struct syncer syncer;
    mounted->drive->holds = is_write;
    start_sync(&syncer, mounted, file);

    assert_int_equal(test_device_count(mounted->drive, mark, is_data_write), 1);
    assert_int_equal(test_device_count(mounted->drive, mark, is_descriptor_write), 1);
    assert_int_equal(mounted->drive->count, mark + 2);
    mounted->drive->holds = NULL;
    assert_ok(task_join(&syncer.task));
}

static void test_serial_mode_logs_after_the_data(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.commit_mode = COMMIT_SERIAL;
    remount(mounted);
    struct fs_file *file = file_with_an_append(mounted, "file");
    size_t mark = mounted->drive->count;
    struct syncer syncer;
    mounted->drive->holds = is_data_write;
    start_sync(&syncer, mounted, file);

    assert_int_equal(mounted->drive->count, mark + 1);
    mounted->drive->holds = NULL;
    assert_ok(task_join(&syncer.task));
    assert_true(test_device_find(mounted->drive, mark, is_descriptor_write)->sent_at >
                test_device_find(mounted->drive, mark, is_data_write)->done_at);
}

static void test_commit_block_follows_durable_data_and_log(void **state)
{
    struct mounted *mounted = *state;
    struct test_device *drive = mounted->drive;
    command_filter *const stragglers[] = {is_data_write, is_descriptor_write, is_flush};
    for (size_t i = 0; i < ARRAY_LEN(stragglers); i++) {
        struct fs_file *file = file_with_an_append(mounted, (char[]){'a' + i, '\0'});
        size_t mark = drive->count;
        struct syncer syncer;
        drive->holds = stragglers[i];
        start_sync(&syncer, mounted, file);
        assert_null(test_device_find(drive, mark, is_commit_write));

        drive->holds = is_commit_write;
        let_others_run();
        assert_false(syncer.task.is_done);
        drive->holds = NULL;
        assert_ok(task_join(&syncer.task));

        const struct command *flush = test_device_find(drive, mark, is_flush);
        const struct command *commit = test_device_find(drive, mark, is_commit_write);
        assert_true(flush->sent_at > test_device_find(drive, mark, is_data_write)->done_at);
        assert_true(flush->sent_at > test_device_find(drive, mark, is_descriptor_write)->done_at);
        assert_true(commit->sent_at > flush->done_at);
        assert_int_equal(commit->op, IO_WRITE_FUA);
        assert_int_equal(drive->count, mark + 4);
    }
}

/* e2fsck 1.47.0 takes a torn commit block for a damaged log. */
static void test_commit_block_changes_one_sector(void **state)
{
    struct mounted *mounted = *state;
    struct test_device *drive = mounted->drive;
    size_t mark = drive->count;
    struct fs_file *file = file_with_an_append(mounted, "file");
    uint64_t log_head = test_device_find(drive, mark, is_commit_write)->offset + BLOCK;
    memset(drive->medium + log_head, 0xee, 16 * BLOCK);

    mark = drive->count;
    struct syncer syncer;
    drive->holds = is_commit_write;
    start_sync(&syncer, mounted, file);
    const struct command *commit = test_device_find(drive, mark, is_commit_write);
    int difference = memcmp(drive->medium + commit->offset + 512, commit->data + 512, BLOCK - 512);
    drive->holds = NULL;
    assert_ok(task_join(&syncer.task));
    assert_int_equal(difference, 0);
}

static void test_later_fsyncs_share_the_next_commit(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *files[8];
    struct syncer syncers[ARRAY_LEN(files)];
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        files[i] = file_with_an_append(mounted, (char[]){'a' + i, '\0'});
    size_t mark = mounted->drive->count;
    mounted->drive->holds = is_commit_write;
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        start_sync(&syncers[i], mounted, files[i]);
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        assert_false(syncers[i].task.is_done);

    mounted->drive->holds = NULL;
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        assert_ok(task_join(&syncers[i].task));
    assert_int_equal(test_device_count(mounted->drive, mark, is_commit_write), 2);
}

static void test_overwrite_is_flushed_without_a_commit(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    assert_ok(fs_fsync(mounted->fs, file, false));
    size_t mark = mounted->drive->count;
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_ok(fs_fsync(mounted->fs, file, true));

    struct command **sent = mounted->drive->trace + mark;
    assert_int_equal(mounted->drive->count, mark + 2);
    assert_true(is_data_write(sent[0]) && is_flush(sent[1]));
    assert_true(sent[1]->sent_at > sent[0]->done_at);
}

static void test_clean_file_sends_nothing(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = file_with_an_append(mounted, "file");
    assert_ok(fs_fsync(mounted->fs, file, false));
    size_t mark = mounted->drive->count;
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_int_equal(mounted->drive->count, mark);
}

static void test_reloaded_inode_still_commits(void **state)
{
    struct mounted *mounted = *state;
    fs_close(mounted->fs, open_file(mounted, "file"));
    size_t mark = mounted->drive->count;
    assert_ok(fs_fsync(mounted->fs, open_file(mounted, "file"), true));
    assert_int_equal(test_device_count(mounted->drive, mark, is_commit_write), 1);
}

static void test_no_flush_without_a_volatile_cache(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->device->has_volatile_cache = false;
    struct fs_file *file = file_with_an_append(mounted, "file");
    size_t mark = mounted->drive->count;
    assert_ok(fs_fsync(mounted->fs, file, false));
    const struct command *commit = test_device_find(mounted->drive, mark, is_commit_write);
    assert_null(test_device_find(mounted->drive, mark, is_flush));
    assert_int_equal(commit->op, IO_WRITE);
    assert_true(commit->sent_at > test_device_find(mounted->drive, mark, is_data_write)->done_at);
}

static void expect_abort(struct mounted *mounted, command_filter *failing)
{
    struct fs_file *file = file_with_an_append(mounted, "file");
    size_t mark = mounted->drive->count;
    mounted->drive->fails = failing;
    assert_int_equal(fs_fsync(mounted->fs, file, false), -EIO);
    mounted->drive->fails = NULL;
    assert_int_equal(fs_fsync(mounted->fs, file, false), -EIO);
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, "x", 1, 0), -EROFS);
    assert_null(test_device_find(mounted->drive, mark, is_commit_write));

    /* Replay brings back the first fsync and nothing else, and the error is on record. */
    expect_unclean_unmount(mounted);
    uint8_t bytes[2 * BLOCK];
    assert_int_equal(read_into(mounted->fs, open_file(mounted, "file"), 0, sizeof(bytes), bytes),
                     BLOCK);
    assert_true(fs_root(mounted->fs)->volume->super->s_state & EXT2_ERROR_FS);
}

static void test_failed_data_write_aborts(void **state)
{
    expect_abort(*state, is_data_write);
}

static void test_failed_log_write_aborts(void **state)
{
    expect_abort(*state, is_descriptor_write);
}

static void test_failed_overwrite_reaches_each_open_file_once(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *files[] = {file_with_an_append(mounted, "file"), open_file(mounted, "file")};
    assert_ok(fs_fsync(mounted->fs, files[0], false));
    write_bytes(mounted, files[0], 0, BLOCK, FILLER);
    mounted->drive->fails = is_data_write;
    for (size_t i = 0; i < ARRAY_LEN(files); i++) {
        assert_int_equal(fs_fsync(mounted->fs, files[i], false), -EIO);
        assert_ok(fs_fsync(mounted->fs, files[i], false));
    }
    assert_false(fs_is_read_only(mounted->fs));
    expect_unclean_unmount(mounted);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        overlap_test(test_log_is_in_flight_with_the_data),
        overlap_test(test_serial_mode_logs_after_the_data),
        overlap_test(test_commit_block_follows_durable_data_and_log),
        overlap_test(test_commit_block_changes_one_sector),
        overlap_test(test_later_fsyncs_share_the_next_commit),
        overlap_test(test_overwrite_is_flushed_without_a_commit),
        overlap_test(test_clean_file_sends_nothing),
        overlap_test(test_reloaded_inode_still_commits),
        overlap_test(test_no_flush_without_a_volatile_cache),
        overlap_test(test_failed_data_write_aborts),
        overlap_test(test_failed_log_write_aborts),
        overlap_test(test_failed_overwrite_reaches_each_open_file_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
