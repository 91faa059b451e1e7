/* The limits on dirty data and on writeback in flight, shown by what the drive is sent. */
#include "fs/internal.h"
#include "support/syncer.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>

static bool is_data_write_in_flight(const struct command *command)
{
    return is_data_write(command) && command->done_at == NEVER;
}

static uint64_t bytes_in_flight(const struct test_device *drive)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < drive->count; i++)
        bytes += is_data_write_in_flight(drive->trace[i]) ? drive->trace[i]->bytes : 0;
    return bytes;
}

static void use_cache_of(struct mounted *mounted, uint64_t bytes)
{
    mounted->config.cache.bytes = bytes;
    remount(mounted);
}

static void test_writeback_in_flight_is_bounded(void **state)
{
    struct mounted *mounted = *state;
    use_cache_of(mounted, 64 * MIB);
    struct fs_file *bulk = open_file(mounted, "bulk");
    mounted->drive->holds = is_data_write;
    write_bytes(mounted, bulk, 0, 16 * MIB, FILLER);
    let_others_run();
    uint64_t bytes = bytes_in_flight(mounted->drive);
    mounted->drive->holds = NULL;
    assert_in_range(bytes, MIB, 5 * MIB);
}

static bool is_data_write_before_its_time(const struct command *command)
{
    static uint64_t next_ns;
    if (!is_data_write(command))
        return false;
    bool is_early = monotonic_ns() < next_ns;
    if (!is_early)
        next_ns = monotonic_ns() + command->bytes * NS_PER_S / (12 * MIB);
    return is_early;
}

static void test_the_dirty_limit_follows_the_cache_and_the_drive(void **state)
{
    struct mounted *mounted = *state;
    assert_in_range(flusher_dirty_limit(&mounted->fs->files) * BLOCK, 5 * MIB, 6 * MIB);
    use_cache_of(mounted, 64 * MIB);
    assert_in_range(flusher_dirty_limit(&mounted->fs->files) * BLOCK, 22 * MIB, 24 * MIB);

    struct fs_file *bulk = open_file(mounted, "bulk");
    mounted->drive->holds = is_data_write_before_its_time;
    write_bytes(mounted, bulk, 0, 30 * MIB, FILLER);
    assert_ok(fs_fsync(mounted->fs, bulk, false));
    assert_in_range(flusher_dirty_limit(&mounted->fs->files) * BLOCK, 8 * MIB, 14 * MIB);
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
    static uint8_t bytes[MIB - 1] = {DIRECT_FILLER};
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
        mounted_test(test_writeback_in_flight_is_bounded),
        mounted_test(test_the_dirty_limit_follows_the_cache_and_the_drive),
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
