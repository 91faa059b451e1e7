/* Nothing is written to an image that another program has changed. The test drive has no lease. */
#include "alloc/bitmaps.h"
#include "fs/internal.h"
#include "journal/internal.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>

static int image_setup(void **state)
{
    int err = mounted_setup(state);
    struct mounted *mounted = *state;
    mounted->drive->device->is_image = mounted->drive->device->is_direct = true;
    remount(mounted);
    return err;
}

#define image_test(name) cmocka_unit_test_setup_teardown(name, image_setup, mounted_teardown)

static struct ext2_super_block *super_on_disk(struct mounted *mounted)
{
    return (void *)(mounted->image.bytes + SUPERBLOCK_AT);
}

/* As far as we can see of a mount. Returns the place in the trace. */
static size_t mount_elsewhere(struct mounted *mounted)
{
    super_on_disk(mounted)->s_mnt_count++;
    superblock_seal(&mounted->fs->volume.geometry, super_on_disk(mounted));
    return mounted->drive->count;
}

static void assert_no_write_since(struct mounted *mounted, size_t mark)
{
    assert_int_equal(fs_unmount(mounted->fs), -EIO);
    mounted->fs = NULL;
    assert_int_equal(test_device_count(mounted->drive, mark, is_write), 0);
    image_format(&mounted->image, "-b 4096"); /* for the teardown's check */
}

static void wait_for_abort_or_write(struct mounted *mounted, size_t mark)
{
    while (!journal_is_aborted(mounted->fs->journal) &&
           !test_device_find(mounted->drive, mark, is_write))
        fiber_yield();
}

static void test_the_flusher_looks_first(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    for (uint64_t at = 0; at < flusher_dirty_limit(&mounted->fs->files) / 3 * BLOCK; at += BLOCK)
        write_bytes(mounted, file, at, BLOCK, FILLER);
    size_t mark = mount_elsewhere(mounted);
    /* This wakes it. fs_write() would look for itself first. */
    struct inode *inode = fs_inode_of(file);
    struct range_lock lock;
    struct file_write write = {
        .offset = inode->size, .data = (const uint8_t[2 * BLOCK]){0}, .bytes = 2 * BLOCK};
    file_lock_for_write(&lock, inode, &write);
    inode_lock(inode);
    assert_ok(file_write(inode, &write));
    inode_unlock(inode);
    range_unlock(&lock);
    wait_for_abort_or_write(mounted, mark);
    assert_no_write_since(mounted, mark);
}

static void test_the_checkpointer_looks_first(void **state)
{
    struct mounted *mounted = *state;
    assert_ok(fs_fsync(mounted->fs, open_file(mounted, "file"), false));
    size_t mark = mount_elsewhere(mounted);
    service_kick(&mounted->fs->journal->checkpointer);
    wait_for_abort_or_write(mounted, mark);
    assert_no_write_since(mounted, mark);
}

static void test_the_close_of_a_rewritten_file_looks_first(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_ok(fs_setattr(mounted->fs, &ROOT, file->inode, SET_SIZE, &(struct stat){0}));
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    size_t mark = mount_elsewhere(mounted);
    fs_close(mounted->fs, file);
    assert_no_write_since(mounted, mark);
}

static void test_the_deletion_of_an_orphan_looks_first(void **state)
{
    struct mounted *mounted = *state;
    struct fs *fs = mounted->fs;
    assert_ok(fs_unmount(fs));
    image_format(&mounted->image, "-b 1024 -g 256 -N 2048 -J size=1 -O ^flex_bg,^resize_inode");
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    fs = mounted->fs;
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_fallocate(fs, &ROOT, file, 0, 0, 56 * MIB));
    assert_ok(fs_unlink(fs, fs_root(fs), "file"));
    assert_ok(fs_rest(fs));
    assert_true(file->inode->is_orphan);
    size_t mark = mount_elsewhere(mounted);
    fs_close(fs, file);
    assert_no_write_since(mounted, mark);
}

static void test_the_record_of_an_abort_looks_first(void **state)
{
    struct mounted *mounted = *state;
    open_file(mounted, "file");
    journal_abort(mounted->fs->journal, "a test");
    assert_no_write_since(mounted, mount_elsewhere(mounted));
}

/* The kernel takes it back from a daemon that has been stopped for too long. */
static void test_a_lease_that_was_lost_does_not_count(void **state)
{
    struct mounted *mounted = *state;
    open_file(mounted, "file");
    mounted->fs->rest.has_lease = true;
    assert_no_write_since(mounted, mount_elsewhere(mounted));
}

static bool writes_home(const struct command *command)
{
    return command->op == IO_WRITE;
}

static int checkpoint(void *journal)
{
    return journal_checkpoint(journal);
}

static void test_work_in_progress_stops_too(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_sync(mounted->fs));
    size_t mark = mounted->drive->count;
    mounted->drive->holds = writes_home;
    struct task task;
    task_start(&task, worker_self(), checkpoint, mounted->fs->journal);
    wait_for_abort_or_write(mounted, mark);
    mark = mount_elsewhere(mounted);
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, "x", 1, 0), -EROFS);
    mounted->drive->holds = NULL;
    task_join(&task);
    assert_no_write_since(mounted, mark);
}

/* With the superblock as it was, whatever debugfs does to it. */
static void debug_during_rest(struct mounted *mounted, const char *request)
{
    struct ext2_super_block super = *super_on_disk(mounted);
    char command[128];
    snprintf(command, sizeof(command), "debugfs -w -R %s", request);
    assert_ok(image_run(&mounted->image, command, 0));
    *super_on_disk(mounted) = super;
}

static void assert_wake_is_refused(struct mounted *mounted, struct fs_file *file)
{
    size_t mark = mounted->drive->count;
    assert_int_equal(fs_write(mounted->fs, &ROOT, file, 0, "x", 1, 0), -EROFS);
    assert_no_write_since(mounted, mark);
}

static void test_a_wake_finds_a_changed_buffer(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_rest(mounted->fs));
    debug_during_rest(mounted, "ln\tfile\tother");
    assert_wake_is_refused(mounted, file);
}

static void test_a_wake_finds_a_changed_inode_whose_buffer_has_gone(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_rest(mounted->fs));
    evict_everything(mounted->fs);
    debug_during_rest(mounted, "sif\tfile\tlinks_count\t2");
    assert_wake_is_refused(mounted, file);
}

static void test_a_bitmap_that_was_never_written_is_no_change(void **state)
{
    struct mounted *mounted = *state;
    assert_ok(fs_unmount(mounted->fs));
    image_format(&mounted->image, "-b 4096 -g 1024");
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    struct volume *volume = &mounted->fs->volume;
    for (uint32_t number = 0; number < volume->geometry.group_count; number++) {
        struct page *bitmaps[2];
        assert_ok(group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmaps[0]));
        assert_ok(group_bitmap_get(volume, number, BITMAP_OF_INODES, &bitmaps[1]));
        pages_put(volume->cache, bitmaps, 2);
    }
    open_file(mounted, "file");
}

static void test_a_size_that_a_failed_fallocate_raised_is_no_change(void **state)
{
    struct mounted *mounted = *state;
    struct fs *fs = mounted->fs;
    fs->config.client_owns_times = true; /* or the new times would have the inode stored */
    struct fs_file *file = open_file(mounted, "file");
    uint64_t too_much = mounted->image.size;
    assert_int_equal(fs_fallocate(fs, &ROOT, file, FALLOC_FL_KEEP_SIZE, 0, too_much), -ENOSPC);
    assert_int_equal(fs_fallocate(fs, &ROOT, file, 0, 0, too_much), -ENOSPC);
    assert_true(file->inode->size > 0);
    assert_ok(fs_rest(fs));
    assert_ok(fs_unlink(fs, fs_root(fs), "file"));
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        image_test(test_the_flusher_looks_first),
        image_test(test_the_checkpointer_looks_first),
        image_test(test_the_close_of_a_rewritten_file_looks_first),
        image_test(test_the_deletion_of_an_orphan_looks_first),
        image_test(test_the_record_of_an_abort_looks_first),
        image_test(test_a_lease_that_was_lost_does_not_count),
        image_test(test_work_in_progress_stops_too),
        image_test(test_a_wake_finds_a_changed_buffer),
        image_test(test_a_wake_finds_a_changed_inode_whose_buffer_has_gone),
        image_test(test_a_bitmap_that_was_never_written_is_no_change),
        image_test(test_a_size_that_a_failed_fallocate_raised_is_no_change),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
