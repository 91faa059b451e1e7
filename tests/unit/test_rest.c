/* Commits that nobody asked for, and the volume at rest. */
#include "fs/internal.h"
#include "support/mounted.h"
#include "support/unit.h"

static struct ext2_super_block *super_on_disk(struct mounted *mounted)
{
    return (void *)(mounted->image.bytes + SUPERBLOCK_AT);
}

static bool is_marked_in_use(struct mounted *mounted)
{
    return super_on_disk(mounted)->s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER;
}

static void test_a_change_wakes_it_and_an_unmount_does_not(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_rest(mounted->fs));
    assert_false(is_marked_in_use(mounted));
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_true(is_marked_in_use(mounted));
    assert_ok(fs_rest(mounted->fs));
    assert_ok(image_check(&mounted->image));

    size_t mark = mounted->drive->count;
    assert_ok(fs_unmount(mounted->fs));
    mounted->fs = NULL;
    assert_null(test_device_find(mounted->drive, mark, is_write));
}

static void assert_writes_no_more(struct mounted *mounted, struct fs_file *file)
{
    size_t mark = mounted->drive->count;
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, "x", 1, 0), -EROFS);
    assert_int_equal(fs_unmount(mounted->fs), -EIO);
    mounted->fs = NULL;
    assert_null(test_device_find(mounted->drive, mark, is_write));
}

static void test_another_writer_during_a_rest_is_left_alone(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_rest(mounted->fs));
    assert_ok(image_run(&mounted->image, "tune2fs -L other", 0));
    assert_writes_no_more(mounted, file);
}

/* The test drive can have no lease. */
static void test_a_check_of_an_image_that_is_awake_is_noticed(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->device->is_image = true;
    remount(mounted);
    struct fs_file *file = open_file(mounted, "file");
    assert_in_range(image_run(&mounted->image, "e2fsck -fy", 1), 0, 1);
    size_t mark = mounted->drive->count;
    assert_int_equal(fs_fsync(mounted->fs, file, false), -EIO);
    assert_null(test_device_find(mounted->drive, mark, is_flush));
    assert_writes_no_more(mounted, file);
}

struct filler {
    struct mounted *mounted;
    struct fs_file *file;
    bool may_finish;
    struct task task;
};

#define FILLED_BYTES (40 * MIB)

static int fill_in_order(void *argument)
{
    struct filler *filler = argument;
    for (uint64_t at = 0; at < FILLED_BYTES; at += MIB) {
        write_bytes(filler->mounted, filler->file, at, MIB, FILLER);
        /* Stays ahead of writeback, as a writer to a slow drive does. */
        while (filler->mounted->fs->cache->dirty_count * BLOCK > 4 * MIB && !filler->may_finish)
            fiber_yield();
    }
    return 0;
}

static void test_a_sync_does_not_chase_a_writer(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.cache.bytes = 64 * MIB;
    remount(mounted);
    struct filler filler = {.mounted = mounted, .file = open_file(mounted, "file")};
    write_bytes(mounted, filler.file, FILLED_BYTES, 1, FILLER);
    task_start(&filler.task, worker_self(), fill_in_order, &filler);
    fiber_yield();
    int err = fs_sync(mounted->fs);
    bool outlasted_the_writer = filler.task.is_done;
    filler.may_finish = true;
    assert_ok(task_join(&filler.task));
    assert_ok(err);
    assert_false(outlasted_the_writer);
}

static void test_refused_pages_reach_fsync_and_the_unmount(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    uint8_t data[16 * BLOCK] = {0};
    struct caller kernel = {.is_page_cache = true};
    ssize_t written;
    for (uint64_t at = 0;
         (written = fs_write(mounted->fs, &kernel, file, at, data, sizeof(data), 0)) > 0;
         at += written)
        assert_int_equal(written, sizeof(data));
    assert_int_equal(written, -ENOSPC);
    assert_int_equal(fs_fsync(mounted->fs, file, false), -EIO);
    char *path = fs_path_of(file->inode);
    assert_string_equal(path, "/file");
    free(path);
    expect_unclean_unmount(mounted);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_a_change_wakes_it_and_an_unmount_does_not),
        mounted_test(test_another_writer_during_a_rest_is_left_alone),
        mounted_test(test_a_check_of_an_image_that_is_awake_is_noticed),
        mounted_test(test_a_sync_does_not_chase_a_writer),
        mounted_test(test_refused_pages_reach_fsync_and_the_unmount),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
