/* The read path's mechanisms, shown by the order of events at the drive. */
#include "base/counters.h"
#include "support/mounted.h"
#include "support/unit.h"

struct reader {
    struct mounted *mounted;
    struct fs_file *file;
    uint64_t offset;
    uint8_t bytes[BLOCK];
    struct task task;
};

static int read_block(void *argument)
{
    struct reader *reader = argument;
    return read_into(reader->mounted->fs, reader->file, reader->offset, BLOCK, reader->bytes);
}

static void start_reader(struct reader *reader, struct mounted *mounted, struct fs_file *file,
                         uint64_t lblk)
{
    *reader = (struct reader){.mounted = mounted, .file = file, .offset = lblk * BLOCK};
    task_start(&reader->task, worker_self(), read_block, reader);
}

static void expect_filler(struct reader *reader)
{
    uint8_t expected[BLOCK];
    assert_int_equal(task_join(&reader->task), BLOCK);
    assert_memory_equal(reader->bytes, memset(expected, FILLER, BLOCK), BLOCK);
}

/* Every other block, so that each is an extent of its own. */
static struct fs_file *cold_file(struct mounted *mounted, unsigned extents)
{
    struct fs_file *file = open_file(mounted, "file");
    for (uint64_t i = 0; i < extents; i++)
        write_bytes(mounted, file, 2 * i * BLOCK, BLOCK, FILLER);
    remount(mounted);
    return open_file(mounted, "file");
}

static void test_command_leaves_before_indexing_and_refill(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted, 1);
    /* A pool is refilled once it lacks a batch. */
    struct page *taken[16];
    page_pool_refill(mounted->fs->cache);
    for (size_t i = 0; i < ARRAY_LEN(taken); i++)
        taken[i] = page_alloc(mounted->fs->cache);
    pages_put(mounted->fs->cache, taken, ARRAY_LEN(taken));
    size_t mark = mounted->drive->count;
    uint64_t indexed = counter_total(COUNTER_lazy_inserts);
    uint64_t refills = counter_total(COUNTER_pool_refills);
    uint64_t pool_hits = counter_total(COUNTER_pool_hits);

    mounted->drive->holds = is_read;
    struct reader reader;
    start_reader(&reader, mounted, file, 0);
    let_others_run();
    const struct command *read = test_device_find(mounted->drive, mark, is_read);
    assert_non_null(read);
    assert_int_equal(counter_total(COUNTER_pool_hits), pool_hits + 1);
    /* Neither had happened when the command left, and both have while the drive still holds it. */
    assert_int_equal(read->pages_indexed, indexed);
    assert_int_equal(read->pool_refills, refills);
    assert_int_equal(read->done_at, NEVER);
    assert_int_equal(counter_total(COUNTER_lazy_inserts), indexed + 1);
    assert_int_equal(counter_total(COUNTER_pool_refills), refills + 1);

    mounted->drive->holds = NULL;
    expect_filler(&reader);
}

static void test_second_reader_waits_for_the_indexed_page(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted, 1);
    size_t mark = mounted->drive->count;
    struct reader readers[2];
    mounted->drive->holds = is_read;
    for (size_t i = 0; i < ARRAY_LEN(readers); i++) {
        start_reader(&readers[i], mounted, file, 0);
        let_others_run();
        assert_false(readers[i].task.is_done);
    }
    mounted->drive->holds = NULL;
    for (size_t i = 0; i < ARRAY_LEN(readers); i++)
        expect_filler(&readers[i]);
    assert_int_equal(test_device_count(mounted->drive, mark, is_read), 1);
}

static size_t cached_pages(struct mounted *mounted)
{
    struct fs_entry entry;
    assert_ok(fs_lookup(fs_root(mounted->fs), "file", &entry));
    struct cache *cache = entry.inode->volume->cache;
    struct page *pages[64];
    pages_find(cache, &entry.inode->pages, 0, ARRAY_LEN(pages), pages);
    size_t count = 0;
    for (size_t i = 0; i < ARRAY_LEN(pages); i++)
        count += pages[i] != NULL;
    pages_put(cache, pages, ARRAY_LEN(pages));
    fs_forget(mounted->fs, entry.inode, 1);
    return count;
}

/* Both miss the page and then wait for the extent tree, so both go on as if it were absent. */
static size_t data_reads_of_a_race(struct mounted *mounted)
{
    mounted->config.preload = false;
    struct fs_file *file = cold_file(mounted, 10);
    size_t mark = mounted->drive->count;
    struct reader readers[2];
    mounted->drive->holds = is_read;
    for (size_t i = 0; i < ARRAY_LEN(readers); i++)
        start_reader(&readers[i], mounted, file, 4);
    let_others_run();
    assert_int_equal(mounted->drive->count, mark + 1);

    mounted->drive->holds = NULL;
    for (size_t i = 0; i < ARRAY_LEN(readers); i++)
        expect_filler(&readers[i]);
    assert_int_equal(cached_pages(mounted), 1);
    return test_device_count(mounted->drive, mark + 1, is_read);
}

static void test_two_racing_misses_leave_one_page(void **state)
{
    uint64_t indexed = counter_total(COUNTER_lazy_inserts);
    uint64_t abandoned = counter_total(COUNTER_lazy_abandoned);
    assert_int_equal(data_reads_of_a_race(*state), 2);
    assert_int_equal(counter_total(COUNTER_lazy_inserts), indexed + 1);
    assert_int_equal(counter_total(COUNTER_lazy_abandoned), abandoned + 1);
}

static void test_eager_insertion_reads_a_raced_page_once(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.cache.lazy_insert = false;
    assert_int_equal(data_reads_of_a_race(mounted), 1);
}

static size_t commands_for_one_read(struct mounted *mounted)
{
    struct fs_file *file = cold_file(mounted, 1000);
    size_t mark = mounted->drive->count;
    struct reader reader;
    start_reader(&reader, mounted, file, 1500);
    expect_filler(&reader);
    return mounted->drive->count - mark;
}

static void test_preloaded_read_is_one_command(void **state)
{
    assert_int_equal(commands_for_one_read(*state), 1);
}

static void test_read_without_preload_fetches_the_tree_first(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.preload = false;
    assert_int_equal(commands_for_one_read(mounted), 2);
}

static int truncate_file(void *argument)
{
    struct mounted *mounted = argument;
    struct fs_entry entry;
    int err = fs_lookup(fs_root(mounted->fs), "file", &entry);
    return err ? err : fs_setattr(mounted->fs, &ROOT, entry.inode, SET_SIZE, &(struct stat){0});
}

static void test_truncate_waits_for_a_read_in_flight(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted, 1);
    size_t mark = mounted->drive->count;
    struct reader reader;
    mounted->drive->holds = is_read;
    start_reader(&reader, mounted, file, 0);
    let_others_run();
    struct task truncation;
    task_start(&truncation, worker_self(), truncate_file, mounted);
    let_others_run();
    /* Had it begun, it would have asked for the block bitmap. */
    assert_int_equal(mounted->drive->count, mark + 1);
    assert_false(truncation.is_done);

    mounted->drive->holds = NULL;
    expect_filler(&reader);
    assert_ok(task_join(&truncation));
}

static void test_failed_read_is_not_cached(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted, 1);
    struct reader reader;
    mounted->drive->fails = is_read;
    start_reader(&reader, mounted, file, 0);
    assert_int_equal(task_join(&reader.task), -EIO);
    mounted->drive->fails = NULL;
    start_reader(&reader, mounted, file, 0);
    expect_filler(&reader);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_command_leaves_before_indexing_and_refill),
        mounted_test(test_second_reader_waits_for_the_indexed_page),
        mounted_test(test_two_racing_misses_leave_one_page),
        mounted_test(test_eager_insertion_reads_a_raced_page_once),
        mounted_test(test_preloaded_read_is_one_command),
        mounted_test(test_read_without_preload_fetches_the_tree_first),
        mounted_test(test_truncate_waits_for_a_read_in_flight),
        mounted_test(test_failed_read_is_not_cached),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
