/* Bulk writing beside small fsyncs, shown by what the drive is sent. */
#include "fs/internal.h"
#include "support/syncer.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>

/* As after a small fsync, however slowly the test runs. */
static void keep_gentle(struct mounted *mounted)
{
    mounted->fs->flusher.pace.gentle_until_ns = NO_DEADLINE;
}

static void test_only_a_small_fsync_sets_a_gentle_pace(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, SMALL_SYNC_BYTES + BLOCK, FILLER);
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_int_equal(mounted->fs->flusher.pace.gentle_until_ns, 0);
    write_bytes(mounted, file, 0, SMALL_SYNC_BYTES, FILLER);
    uint64_t before_ns = monotonic_ns();
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_true(mounted->fs->flusher.pace.gentle_until_ns > before_ns);
}

/* The kernel sends one after every synchronous write, however large. */
static void test_fsync_with_nothing_to_do_sets_no_pace(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, 128 * KIB, FILLER);
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_int_equal(mounted->fs->flusher.pace.gentle_until_ns, 0);
}

static void test_pace_stays_gentle_through_a_slow_fsync_and_after_it(void **state)
{
    struct mounted *mounted = *state;
    const struct pace *pace = &mounted->fs->flusher.pace;
    struct fs_file *file = file_with_an_append(mounted, "file");
    struct syncer syncer;
    mounted->drive->holds = is_write;
    start_sync(&syncer, mounted, file);
    fiber_sleep(50 * NS_PER_MS);
    bool was_gentle = pace_is_gentle(pace);
    uint64_t released_ns = monotonic_ns();
    mounted->drive->holds = NULL;
    assert_ok(task_join(&syncer.task));
    assert_true(was_gentle);
    assert_true(pace->gentle_until_ns > released_ns);
    fiber_sleep(50 * NS_PER_MS);
    assert_false(pace_is_gentle(pace));
}

static bool is_data_write_in_flight(const struct command *command)
{
    return is_data_write(command) && command->done_at == NEVER;
}

static void test_backlog_goes_out_in_small_steps_beside_small_fsyncs(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *bulk = open_file(mounted, "bulk");
    write_bytes(mounted, bulk, 0, 3 * MIB / 2, FILLER);
    keep_gentle(mounted);
    struct syncer syncer;
    mounted->drive->holds = is_data_write;
    size_t mark = mounted->drive->count;
    start_sync(&syncer, mounted, bulk);
    uint64_t bytes = 0;
    for (size_t i = mark; i < mounted->drive->count; i++)
        bytes +=
            is_data_write_in_flight(mounted->drive->trace[i]) * mounted->drive->trace[i]->bytes;
    mounted->drive->holds = NULL;
    assert_ok(task_join(&syncer.task));
    assert_in_range(bytes, BLOCK, 512 * KIB);
}

/* A backlog that is just too short to wake the flusher. Returns the data writes that it caused. */
static size_t write_backlog(struct mounted *mounted, size_t bytes_at_a_time)
{
    struct fs_file *file = open_file(mounted, "bulk");
    size_t mark = mounted->drive->count;
    size_t backlog = mounted->fs->flusher.background_pages * BLOCK * 3 / 4;
    for (size_t done = 0; done + bytes_at_a_time <= backlog; done += bytes_at_a_time)
        write_bytes(mounted, file, done, bytes_at_a_time, FILLER);
    return test_device_count(mounted->drive, mark, is_data_write);
}

static void test_bulk_writer_sends_its_own_backlog_beside_small_fsyncs(void **state)
{
    keep_gentle(*state);
    assert_true(write_backlog(*state, 128 * KIB) > 0);
}

static void test_bulk_writer_alone_leaves_its_backlog_to_the_flusher(void **state)
{
    assert_int_equal(write_backlog(*state, 128 * KIB), 0);
}

static void test_small_writes_never_send_a_backlog(void **state)
{
    keep_gentle(*state);
    assert_int_equal(write_backlog(*state, BLOCK), 0);
}

static void test_another_files_backlog_is_left_to_the_flusher(void **state)
{
    struct mounted *mounted = *state;
    write_backlog(mounted, BLOCK);
    keep_gentle(mounted);
    write_bytes(mounted, open_file(mounted, "other"), 0, 128 * KIB, FILLER);
    let_others_run();
    assert_true(mounted->fs->cache->dirty_count <= mounted->fs->flusher.background_pages / 2);
}

static void test_large_write_without_a_backlog_stays_in_the_cache(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    keep_gentle(mounted);
    size_t mark = mounted->drive->count;
    write_bytes(mounted, file, 0, 128 * KIB, FILLER);
    assert_int_equal(test_device_count(mounted->drive, mark, is_data_write), 0);
}

/* Writes `piece` bytes at a time until it is stopped, to one file or each to a new one. */
struct streamer {
    struct task task;
    struct mounted *mounted;
    size_t piece;
    bool makes_many_files;
    bool should_stop;
    size_t written;
};

static int stream(void *argument)
{
    struct streamer *streamer = argument;
    struct fs_file *file = NULL;
    for (; !streamer->should_stop; streamer->written += streamer->piece) {
        char name[32];
        snprintf(name, sizeof(name), "stream%zu", streamer->written);
        if (!file || streamer->makes_many_files)
            file = open_file(streamer->mounted, name);
        write_bytes(streamer->mounted, file, streamer->makes_many_files ? 0 : streamer->written,
                    streamer->piece, FILLER);
    }
    return 0;
}

/* Returns once the writer waits for the drive, which ends no write of data. */
static void start_stalled_stream(struct streamer *streamer)
{
    streamer->mounted->drive->holds = is_data_write;
    task_start(&streamer->task, worker_self(), stream, streamer);
    size_t before;
    do {
        before = streamer->written;
        let_others_run();
    } while (streamer->written != before);
}

static void stop_stream(struct streamer *streamer)
{
    streamer->should_stop = true;
    streamer->mounted->drive->holds = NULL;
    assert_ok(task_join(&streamer->task));
}

static int append_a_block(void *argument)
{
    struct syncer *syncer = argument;
    write_bytes(syncer->mounted, syncer->file, 2 * BLOCK, BLOCK, FILLER);
    return 0;
}

static void test_small_write_does_not_wait_for_another_files_backlog(void **state)
{
    struct syncer small = {.mounted = *state, .file = file_with_an_append(*state, "small")};
    struct streamer streamer = {.mounted = *state, .piece = SMALL_SYNC_BYTES};
    start_stalled_stream(&streamer);
    task_start(&small.task, worker_self(), append_a_block, &small);
    let_others_run();
    bool was_done = small.task.is_done;
    stop_stream(&streamer);
    assert_ok(task_join(&small.task));
    assert_true(was_done);
}

static void test_many_small_files_wait_for_their_backlog(void **state)
{
    struct mounted *mounted = *state;
    struct streamer streamer = {.mounted = mounted, .piece = 32 * KIB, .makes_many_files = true};
    start_stalled_stream(&streamer);
    size_t unwritten = streamer.written;
    stop_stream(&streamer);
    size_t cache_bytes = mounted->config.cache.bytes;
    assert_in_range(unwritten, cache_bytes / 4, cache_bytes * 3 / 8 + streamer.piece);
}

enum {
    DIRECT_WRITERS = 8,
    DIRECT_FILLER = 7,
};

struct direct_writer {
    struct task task;
    struct fs *fs;
    struct fs_file *file;
    bool should_stop;
};

static uint64_t released_until;

static bool is_direct_write(const struct command *command)
{
    return is_write(command) && command->data[0] == DIRECT_FILLER;
}

static bool is_unreleased(const struct command *command)
{
    return is_direct_write(command) && command->sent_at > released_until;
}

static int write_directly(void *argument)
{
    struct direct_writer *writer = argument;
    static uint8_t bytes[128 * KIB] = {DIRECT_FILLER};
    ssize_t result = 0;
    while (!writer->should_stop && result >= 0)
        result = fs_write(writer->fs, &ROOT, writer->file, 0, bytes, sizeof(bytes), O_DIRECT);
    return result < 0 ? (int)result : 0;
}

static void test_direct_writers_do_not_starve_a_large_fsync(void **state)
{
    struct mounted *mounted = *state;
    struct direct_writer writers[DIRECT_WRITERS];
    struct fs_file *bulk = open_file(mounted, "bulk");
    write_bytes(mounted, bulk, 0, 3 * MIB / 2, FILLER);
    keep_gentle(mounted);
    released_until = 0;
    mounted->drive->holds = is_unreleased;
    for (int i = 0; i < DIRECT_WRITERS; i++) {
        writers[i] = (struct direct_writer){.fs = mounted->fs,
                                            .file = open_file(mounted, (char[]){'a' + i, 0})};
        task_start(&writers[i].task, worker_self(), write_directly, &writers[i]);
    }
    let_others_run();
    struct syncer syncer;
    start_sync(&syncer, mounted, bulk);
    /* One write ends at a time, and its writer sends the next, so the queue never gets short. */
    for (int ended = 0; ended < 10 * DIRECT_WRITERS && !syncer.task.is_done; ended++) {
        struct command *oldest = test_device_find(mounted->drive, 0, is_unreleased);
        released_until = oldest ? oldest->sent_at : released_until;
        let_others_run();
    }
    bool was_done = syncer.task.is_done;
    mounted->drive->holds = NULL;
    for (int i = 0; i < DIRECT_WRITERS; i++)
        writers[i].should_stop = true;
    for (int i = 0; i < DIRECT_WRITERS; i++)
        assert_ok(task_join(&writers[i].task));
    assert_ok(task_join(&syncer.task));
    assert_true(was_done);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_only_a_small_fsync_sets_a_gentle_pace),
        mounted_test(test_fsync_with_nothing_to_do_sets_no_pace),
        mounted_test(test_pace_stays_gentle_through_a_slow_fsync_and_after_it),
        mounted_test(test_backlog_goes_out_in_small_steps_beside_small_fsyncs),
        mounted_test(test_bulk_writer_sends_its_own_backlog_beside_small_fsyncs),
        mounted_test(test_bulk_writer_alone_leaves_its_backlog_to_the_flusher),
        mounted_test(test_small_writes_never_send_a_backlog),
        mounted_test(test_another_files_backlog_is_left_to_the_flusher),
        mounted_test(test_large_write_without_a_backlog_stays_in_the_cache),
        mounted_test(test_small_write_does_not_wait_for_another_files_backlog),
        mounted_test(test_many_small_files_wait_for_their_backlog),
        mounted_test(test_direct_writers_do_not_starve_a_large_fsync),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
