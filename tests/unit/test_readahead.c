/* What is fetched, and when: ahead of a stream, never twice, and whatever else is waiting. */
#include "base/counters.h"
#include "support/mounted.h"
#include "support/unit.h"

#define FILE_BYTES (6 * MIB)
#define PIECE (128 * KIB)

static uint8_t bytes[PIECE];

static struct fs_file *cold_file(struct mounted *mounted)
{
    write_bytes(mounted, open_file(mounted, "file"), 0, FILE_BYTES, FILLER);
    mounted->config.cache.bytes = 64 * MIB;
    remount(mounted);
    return open_file(mounted, "file");
}

static void read_range(struct mounted *mounted, struct fs_file *file, uint64_t from, uint64_t to)
{
    for (; from < to; from += PIECE) {
        size_t length = min_u64(PIECE, to - from);
        assert_int_equal(read_into(mounted->fs, file, from, length, bytes), length);
        assert_true(bytes[0] == FILLER && memcmp(bytes, bytes + 1, length - 1) == 0);
    }
}

static uint64_t bytes_read_since(const struct test_device *drive, size_t mark)
{
    let_others_run();
    uint64_t total = 0;
    for (size_t i = mark; i < drive->count; i++)
        total += is_read(drive->trace[i]) ? drive->trace[i]->bytes : 0;
    return total;
}

static void test_stream_is_fetched_ahead_and_only_once(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    size_t mark = mounted->drive->count;
    read_range(mounted, file, 0, 2 * MIB);
    assert_true(bytes_read_since(mounted->drive, mark) >= 3 * MIB);
    read_range(mounted, file, 2 * MIB, FILE_BYTES);
    assert_int_equal(bytes_read_since(mounted->drive, mark), FILE_BYTES);
}

static void test_large_random_reads_fetch_nothing_more(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    size_t mark = mounted->drive->count;
    read_range(mounted, file, 4 * MIB, 5 * MIB);
    read_range(mounted, file, MIB, 2 * MIB);
    assert_int_equal(bytes_read_since(mounted->drive, mark), 2 * MIB);
}

static void test_partly_cached_read_fetches_what_is_missing(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    read_range(mounted, file, 2 * BLOCK, 5 * BLOCK);
    size_t mark = mounted->drive->count;
    read_range(mounted, file, 0, 8 * BLOCK);
    assert_int_equal(bytes_read_since(mounted->drive, mark), 5 * BLOCK);
    assert_int_equal(mounted->drive->count, mark + 2);
}

static bool is_readahead(const struct command *command)
{
    return is_read(command) && command->bytes > PIECE;
}

static void test_failed_readahead_fails_no_read(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    uint64_t errors = counter_total(COUNTER_device_errors);
    mounted->drive->fails = is_readahead;
    read_range(mounted, file, 0, FILE_BYTES);
    assert_true(counter_total(COUNTER_device_errors) > errors);
}

struct opened {
    struct fs *fs;
    struct fs_file *file;
};

static int close_file(void *argument)
{
    const struct opened *opened = argument;
    fs_close(opened->fs, opened->file);
    return 0;
}

static void test_close_waits_for_readahead(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    struct opened opened = {mounted->fs, file};
    mounted->drive->holds = is_readahead;
    read_range(mounted, opened.file, 0, MIB + PIECE);
    struct task closer;
    task_start(&closer, worker_self(), close_file, &opened);
    let_others_run();
    bool has_closed_early = closer.is_done;
    mounted->drive->holds = NULL;
    assert_ok(task_join(&closer));
    assert_false(has_closed_early);
}

static int sync_file(void *argument)
{
    const struct opened *opened = argument;
    return fs_fsync(opened->fs, opened->file, false);
}

static void test_slow_fsync_holds_up_no_other_read(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *cold = cold_file(mounted);
    struct opened slow = {mounted->fs, open_file(mounted, "slow")};
    command_filter *const stalls[] = {is_write, is_flush, is_commit_write};
    for (size_t i = 0; i < ARRAY_LEN(stalls); i++) {
        write_bytes(mounted, slow.file, i * MIB, MIB, FILLER);
        mounted->drive->holds = stalls[i];
        struct task syncer;
        task_start(&syncer, worker_self(), sync_file, &slow);
        let_others_run();
        read_range(mounted, cold, i * MIB, i * MIB + BLOCK);
        bool has_synced = syncer.is_done;
        mounted->drive->holds = NULL;
        assert_ok(task_join(&syncer));
        assert_false(has_synced);
    }
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_stream_is_fetched_ahead_and_only_once),
        mounted_test(test_large_random_reads_fetch_nothing_more),
        mounted_test(test_partly_cached_read_fetches_what_is_missing),
        mounted_test(test_failed_readahead_fails_no_read),
        mounted_test(test_close_waits_for_readahead),
        mounted_test(test_slow_fsync_holds_up_no_other_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
