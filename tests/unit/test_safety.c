/* Corners where acknowledged data could be lost or foreign data shown, one case each. */
#include "fs/internal.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>

/* With its blocks at home, and no longer in the log. */
static struct fs_file *synced_file(struct mounted *mounted, const char *name, size_t bytes)
{
    struct fs_file *file = open_file(mounted, name);
    write_bytes(mounted, file, 0, bytes, FILLER);
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_ok(journal_checkpoint(mounted->fs->journal));
    return file;
}

static int resize(struct mounted *mounted, struct fs_file *file, off_t size)
{
    return fs_setattr(mounted->fs, &ROOT, file->inode, SET_SIZE, &(struct stat){.st_size = size});
}

static void test_punching_the_unwritten_end_keeps_the_size(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, 4 * BLOCK, FILLER);
    assert_ok(fs_fallocate(mounted->fs, &ROOT, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                           2 * BLOCK, 2 * BLOCK));
    remount(mounted);
    assert_int_equal(open_file(mounted, "file")->inode->size, 4 * BLOCK);
}

static void test_tail_is_zeroed_only_after_the_size_commits(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file", 2 * BLOCK);
    size_t mark = mounted->drive->count;
    assert_ok(resize(mounted, file, 100));
    assert_ok(fs_sync(mounted->fs));
    const struct command *tail = test_device_find(mounted->drive, mark, is_data_write);
    assert_true(all_zero(tail->data + 100, BLOCK - 100));
    assert_true(tail->sent_at >
                test_device_find(mounted->drive, mark, is_one_write_commit)->done_at);
}

static void test_tail_that_is_zero_only_in_the_cache_is_written(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file", BLOCK);
    write_bytes(mounted, file, 100, BLOCK - 100, 0);
    size_t mark = mounted->drive->count;
    assert_ok(resize(mounted, file, 100));
    assert_non_null(test_device_find(mounted->drive, mark, is_data_write));
}

static bool writes_filler_then_zeros(const struct command *command)
{
    for (size_t at = 0; is_write(command) && at + BLOCK <= command->bytes; at += 512)
        if (command->data[at] == FILLER && all_zero(command->data + at + 100, BLOCK - 100))
            return true;
    return false;
}

/* A standing record does not wait for writes in place. */
static void test_tail_whose_zeros_are_unflushed_is_logged_on_an_image(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->device->is_image = true;
    remount(mounted);
    struct fs_file *file = synced_file(mounted, "file", 2 * BLOCK);
    write_bytes(mounted, file, 100, BLOCK - 100, 0);
    size_t mark = mounted->drive->count;
    assert_ok(resize(mounted, file, 100));
    assert_ok(resize(mounted, file, BLOCK));
    assert_non_null(test_device_find(mounted->drive, mark, writes_filler_then_zeros));
}

static bool is_range_flush(const struct command *command)
{
    return command->op == IO_FLUSH_RANGE;
}

static void test_data_sent_ahead_is_not_overwritten_by_its_older_copy(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->device->is_image = true;
    remount(mounted);
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, BLOCK, 1);
    assert_ok(fs_fsync(mounted->fs, file, false));
    size_t mark = mounted->drive->count;
    write_bytes(mounted, file, 0, 64 * BLOCK, FILLER);
    while (!test_device_find(mounted->drive, mark, is_range_flush))
        fiber_yield();
    assert_ok(journal_checkpoint(mounted->fs->journal));
    remount(mounted);
    uint8_t byte;
    assert_int_equal(read_into(mounted->fs, open_file(mounted, "file"), 0, 1, &byte), 1);
    assert_int_equal(byte, FILLER);
}

static void test_block_that_was_never_written_is_not_read(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    mounted->drive->fails = is_data_write;
    assert_int_equal(fs_sync(mounted->fs), -EIO);
    fs_close(mounted->fs, file);

    struct fs_entry entry;
    uint8_t bytes[BLOCK];
    assert_ok(fs_lookup(fs_root(mounted->fs), "file", &entry));
    assert_ok(fs_open(mounted->fs, entry.inode, O_RDONLY, &file));
    ssize_t result = read_into(mounted->fs, file, 0, BLOCK, bytes);
    expect_unclean_unmount(mounted);
    assert_int_equal(result, -EIO);
}

static void test_unmount_reports_a_lost_overwrite(void **state)
{
    struct mounted *mounted = *state;
    write_bytes(mounted, synced_file(mounted, "file", BLOCK), 0, BLOCK, FILLER);
    mounted->drive->fails = is_data_write;
    fs_sync(mounted->fs);
    expect_unclean_unmount(mounted);
}

static void test_direct_write_reports_what_it_lost_while_finding_space(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = synced_file(mounted, "file", BLOCK);
    struct fs_file *rest = open_file(mounted, "rest");
    assert_int_equal(fs_fallocate(mounted->fs, &ROOT, rest, 0, 0, mounted->image.size), -ENOSPC);
    /* Free again only after a commit, whose sync meets the overwrite of the first block. */
    assert_ok(
        fs_fallocate(mounted->fs, &ROOT, rest, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, MIB));
    uint8_t data[2 * BLOCK] = {0};
    memset(data, FILLER, BLOCK);
    mounted->drive->fails = is_data_write;
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, data, sizeof(data), O_DIRECT), -EIO);
    expect_unclean_unmount(mounted);
}

static void test_rename_keeps_the_old_file_if_the_new_cannot_be_placed(void **state)
{
    struct mounted *mounted = *state;
    synced_file(mounted, "old", BLOCK);
    remount(mounted);
    write_bytes(mounted, open_file(mounted, "new"), 0, 2 * BLOCK, FILLER);
    open_file(mounted, "old");
    /* The block bitmap has yet to be read. */
    mounted->drive->fails = is_read;
    struct inode *root = fs_root(mounted->fs);
    int err = fs_rename(mounted->fs, &ROOT, &(struct rename){root, "new", root, "old", 0});
    expect_unclean_unmount(mounted);
    assert_int_equal(err, -EIO);
    assert_int_equal(open_file(mounted, "old")->inode->size, BLOCK);
}

static struct fs_file *cold_file_with_a_tree(struct mounted *mounted)
{
    struct fs_file *file = open_file(mounted, "file");
    for (uint64_t i = 0; i < 10; i++)
        write_bytes(mounted, file, 2 * i * BLOCK, BLOCK, FILLER);
    mounted->config.preload = false;
    remount(mounted);
    return open_file(mounted, "file");
}

static void test_deletion_that_fails_is_finished_by_the_next_mount(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file_with_a_tree(mounted);
    mounted->drive->fails = is_read;
    assert_ok(fs_unlink(mounted->fs, fs_root(mounted->fs), "file"));
    assert_ok(fs_sync(mounted->fs));
    assert_true(file->inode->is_orphan);
    fs_close(mounted->fs, file);
    expect_unclean_unmount(mounted);
}

static void test_pool_keeps_a_floor_for_writeback(void **state)
{
    struct volume *volume = &((struct mounted *)*state)->fs->volume;
    uint32_t taken = space_take(volume, UINT32_MAX, SPACE_POOL);
    uint32_t left = space_take(volume, UINT32_MAX, SPACE_PROMISED);
    space_give_back(volume, taken + left);
    assert_true(left > EXTENT_MAX_DEPTH);
}

static struct inode *make(struct mounted *mounted, struct inode *dir, const char *name, mode_t type)
{
    struct fs_entry entry;
    assert_ok(fs_create(mounted->fs, &ROOT, dir, &(struct new_node){name, type, 0, NULL}, &entry));
    return entry.inode;
}

struct renamer {
    struct fs *fs;
    struct rename rename;
    struct task task;
};

static int run_rename(void *argument)
{
    struct renamer *renamer = argument;
    return fs_rename(renamer->fs, &ROOT, &renamer->rename);
}

/* Else it, a rename across directories and a listing can each wait for the next. */
static void test_exchange_of_sibling_directories_takes_the_rename_lock(void **state)
{
    struct mounted *mounted = *state;
    struct inode *root = fs_root(mounted->fs);
    make(mounted, root, "a", S_IFDIR);
    make(mounted, root, "b", S_IFDIR);
    struct renamer renamer = {.fs = mounted->fs, .rename = {root, "a", root, "b", RENAME_EXCHANGE}};
    lock_exclusive(&mounted->fs->rename_lock, RANK_RENAME);
    task_start(&renamer.task, worker_self(), run_rename, &renamer);
    let_others_run();
    bool went_ahead = renamer.task.is_done;
    unlock(&mounted->fs->rename_lock, RANK_RENAME);
    assert_ok(task_join(&renamer.task));
    assert_false(went_ahead);
}

static bool is_discard(const struct command *command)
{
    return command->op == IO_DISCARD;
}

static bool sees_soon(struct test_device *drive, size_t mark, command_filter *wanted)
{
    for (int tries = 0; tries < 500 && !test_device_find(drive, mark, wanted); tries++)
        fiber_sleep(10 * NS_PER_MS);
    return test_device_find(drive, mark, wanted);
}

static void test_a_slow_discard_delays_no_commit(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.discards = true;
    mounted->drive->device->can_discard = true;
    mounted->config.commit_interval_s = 1;
    remount(mounted);
    struct fs_file *kept = open_file(mounted, "kept");
    write_bytes(mounted, kept, 0, 1, FILLER);
    assert_ok(fs_fsync(mounted->fs, kept, false));
    struct fs_file *freed = open_file(mounted, "freed");
    write_bytes(mounted, freed, 0, BLOCK, FILLER);
    assert_ok(fs_fsync(mounted->fs, freed, false));
    mounted->drive->holds = is_discard;
    assert_ok(fs_setattr(mounted->fs, &ROOT, freed->inode, SET_SIZE, &(struct stat){0}));
    assert_true(sees_soon(mounted->drive, 0, is_discard));

    size_t mark = mounted->drive->count;
    write_bytes(mounted, kept, 1, 1, FILLER);
    assert_true(sees_soon(mounted->drive, mark, is_write));
}

/* Free blocks may all lie beyond the reach of its pointers, and writeback must not fail. */
static void test_indirect_file_does_not_grow_on_a_huge_volume(void **state)
{
    struct mounted *mounted = *state;
    assert_ok(fs_unmount(mounted->fs));
    image_format(&mounted->image, "-b 4096 -O ^extent,^64bit");
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_ok(fs_sync(mounted->fs));

    uint64_t *block_count = &mounted->fs->volume.geometry.block_count;
    *block_count += 1ULL << 32;
    ssize_t overwritten = fs_write(mounted->fs, &ROOT, file, 0, "x", 1, 0);
    ssize_t appended = fs_write(mounted->fs, &ROOT, file, BLOCK, "x", 1, 0);
    *block_count -= 1ULL << 32;
    assert_int_equal(overwritten, 1);
    assert_int_equal(appended, -EFBIG);
}

static bool is_whole_block_of_filler(const struct command *command)
{
    return is_data_write(command) && command->data[BLOCK - 1] == FILLER;
}

/* Its rest would then pass for an overwrite, for which no rename or link waits. */
static void test_the_stored_size_never_passes_a_dirty_last_block(void **state)
{
    struct mounted *mounted = *state;
    struct fs *fs = mounted->fs;
    for (int way = 0; way < 3; way++) {
        struct fs_file *file = open_file(mounted, (char[]){'a' + way, '\0'});
        write_bytes(mounted, file, 0, 100, FILLER);
        assert_ok(fs_rest(fs));
        write_bytes(mounted, file, 100, 2 * BLOCK - 100, FILLER);
        size_t mark = mounted->drive->count;
        if (way == 0)
            assert_int_equal(fs_write(fs, &ROOT, file, 2 * BLOCK, "x", 1, O_DIRECT), 1);
        else if (way == 1)
            assert_ok(fs_fallocate(fs, &ROOT, file, 0, 4 * BLOCK, BLOCK));
        else
            assert_ok(
                fs_setattr(fs, &ROOT, file->inode, SET_SIZE, &(struct stat){.st_size = 2 * BLOCK}));
        assert_ok(journal_commit_all(fs->journal));
        struct command *tail = test_device_find(mounted->drive, mark, is_whole_block_of_filler);
        assert_non_null(tail);
        assert_true(tail->done_at != NEVER);
    }
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_a_slow_discard_delays_no_commit),
        mounted_test(test_indirect_file_does_not_grow_on_a_huge_volume),
        mounted_test(test_punching_the_unwritten_end_keeps_the_size),
        mounted_test(test_tail_is_zeroed_only_after_the_size_commits),
        mounted_test(test_tail_that_is_zero_only_in_the_cache_is_written),
        mounted_test(test_tail_whose_zeros_are_unflushed_is_logged_on_an_image),
        mounted_test(test_data_sent_ahead_is_not_overwritten_by_its_older_copy),
        mounted_test(test_block_that_was_never_written_is_not_read),
        mounted_test(test_unmount_reports_a_lost_overwrite),
        mounted_test(test_direct_write_reports_what_it_lost_while_finding_space),
        mounted_test(test_rename_keeps_the_old_file_if_the_new_cannot_be_placed),
        mounted_test(test_deletion_that_fails_is_finished_by_the_next_mount),
        mounted_test(test_pool_keeps_a_floor_for_writeback),
        mounted_test(test_exchange_of_sibling_directories_takes_the_rename_lock),
        mounted_test(test_the_stored_size_never_passes_a_dirty_last_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
