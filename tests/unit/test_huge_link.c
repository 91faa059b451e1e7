/* Linking a temporary file whose blocks lie in too many groups for one transaction. */
#include "base/counters.h"
#include "fs/internal.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <fcntl.h>

/* 400 groups, of which the file takes most, and a log of 1,024 blocks. */
#define VOLUME_BYTES (100 * MIB)
#define TINY_GROUPS "-b 1024 -g 256 -N 3200 -m 0 -J size=1 -O ^flex_bg,^resize_inode"
#define FILE_BYTES (88 * MIB)
#define XATTR_BYTES 500

static void mount_new_volume(struct mounted *mounted, size_t bytes, const char *options)
{
    assert_ok(fs_unmount(mounted->fs));
    test_device_destroy(mounted->drive);
    image_destroy(&mounted->image);
    image_create(&mounted->image, bytes);
    image_format(&mounted->image, options);
    mounted->drive = test_device_create(worker_self()->sched, mounted->image.bytes, bytes, 1);
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
}

static void mount_tiny_groups(struct mounted *mounted, const char *options)
{
    mount_new_volume(mounted, VOLUME_BYTES, options);
}

static struct fs_file *open_temporary(struct fs *fs)
{
    struct fs_entry entry;
    struct fs_file *file;
    assert_ok(fs_create(fs, &ROOT, fs_root(fs), &(struct new_node){.mode = S_IFREG}, &entry));
    assert_ok(fs_open(fs, entry.inode, O_RDWR | O_NOATIME, &file));
    fs_forget(fs, entry.inode, 1);
    return file;
}

/* Each MiB begins with a block that tells it from the others, and a hole. */
static struct fs_file *make_huge_ghost(struct mounted *mounted)
{
    struct fs *fs = mounted->fs;
    struct fs_file *file = open_temporary(fs);
    assert_ok(
        fs_setxattr(fs, &ROOT, file->inode, "user.a", (char[XATTR_BYTES]){0}, XATTR_BYTES, 0));
    for (uint64_t at = 0; at < FILE_BYTES; at += MIB) {
        write_bytes(mounted, file, at, BLOCK, 1 + at / MIB);
        if (file->inode->map.kind == MAP_EXTENTS)
            assert_ok(fs_fallocate(fs, &ROOT, file, 0, at + 2 * BLOCK, MIB - 2 * BLOCK));
        else
            write_bytes(mounted, file, at + 2 * BLOCK, MIB - 2 * BLOCK, 0);
    }
    assert_ok(fs_rest(fs));
    assert_true(inode_is_ghost(file->inode));
    return file;
}

static int link_as_named(struct fs *fs, struct fs_file *file)
{
    return fs_link(fs, &ROOT, file->inode, fs_root(fs), "named", &(struct fs_entry){0});
}

static void assert_is_whole(struct fs *fs, struct fs_file *file)
{
    assert_int_equal(file->inode->size, FILE_BYTES);
    for (uint64_t at = 0; at < FILE_BYTES; at += MIB) {
        uint8_t found[3 * BLOCK];
        uint8_t expected[3 * BLOCK] = {0};
        assert_int_equal(read_into(fs, file, at, sizeof(found), found), sizeof(found));
        assert_memory_equal(found, memset(expected, 1 + at / MIB, BLOCK), sizeof(found));
    }
}

static void copy_image(struct image *copy, const struct image *image)
{
    image_create(copy, image->size);
    for (size_t at = 0; at < image->size; at += BLOCK)
        if (!all_zero(image->bytes + at, BLOCK))
            memcpy(copy->bytes + at, image->bytes + at, BLOCK);
}

static void assert_e2fsck_recovers(const struct image *crashed)
{
    struct image image;
    copy_image(&image, crashed);
    /* Without -f it only replays the log and deletes orphans, and so hides no damage. */
    assert_ok(image_run(&image, "e2fsck -p", 0));
    assert_ok(image_check(&image));
    image_destroy(&image);
}

/* True if it found an orphan. */
static bool recover_by_mounting(const struct image *crashed, const struct fs_config *config)
{
    struct mounted mounted;
    copy_image(&mounted.image, crashed);
    mounted.drive = test_device_create(worker_self()->sched, mounted.image.bytes, VOLUME_BYTES, 1);
    uint64_t orphans_before = counter_total(COUNTER_orphans_cleaned);
    assert_ok(fs_mount(mounted.drive->device, config, &mounted.fs));
    if (fs_lookup(fs_root(mounted.fs), "named", &(struct fs_entry){0}) == 0)
        assert_is_whole(mounted.fs, open_file(&mounted, "named"));
    assert_ok(fs_unmount(mounted.fs));
    assert_ok(image_check(&mounted.image));
    test_device_destroy(mounted.drive);
    image_destroy(&mounted.image);
    return counter_total(COUNTER_orphans_cleaned) > orphans_before;
}

static void link_and_crash_after_each_step(struct mounted *mounted)
{
    struct fs_file *file = make_huge_ghost(mounted);
    struct image crashed;
    copy_image(&crashed, &mounted->image);
    size_t mark = mounted->drive->count;
    assert_ok(link_as_named(mounted->fs, file));
    assert_ok(fs_sync(mounted->fs));
    assert_is_whole(mounted->fs, file);

    unsigned states_with_orphan = 0;
    for (size_t i = mark; i < mounted->drive->count; i++) {
        const struct command *command = mounted->drive->trace[i];
        if (is_write(command))
            memcpy(crashed.bytes + command->offset, command->data, command->bytes);
        if (command->op == IO_WRITE_FUA) {
            assert_e2fsck_recovers(&crashed);
            states_with_orphan += recover_by_mounting(&crashed, &mounted->config);
        }
    }
    image_destroy(&crashed);
    assert_true(states_with_orphan > 0);

    assert_false(space_report(&mounted->fs->volume).can_reclaim);
    for (uint32_t number = 0; number < mounted->fs->volume.geometry.group_count; number++)
        assert_int_equal(mounted->fs->volume.groups[number].held_count, 0);
    remount(mounted);
    assert_is_whole(mounted->fs, open_file(mounted, "named"));
}

static void test_with_extents(void **state)
{
    mount_tiny_groups(*state, TINY_GROUPS);
    link_and_crash_after_each_step(*state);
}

static void test_with_indirect_blocks(void **state)
{
    mount_tiny_groups(*state, "-t ext3 " TINY_GROUPS);
    link_and_crash_after_each_step(*state);
}

static void test_on_a_full_disk(void **state)
{
    struct mounted *mounted = *state;
    mount_tiny_groups(mounted, TINY_GROUPS);
    struct fs_file *file = make_huge_ghost(mounted);
    assert_int_equal(
        fs_fallocate(mounted->fs, &ROOT, open_file(mounted, "filler"), 0, 0, VOLUME_BYTES),
        -ENOSPC);
    assert_ok(link_as_named(mounted->fs, file));
    assert_is_whole(mounted->fs, file);
}

/* A whole group is one block longer than an unwritten extent can be. The image is sparse. */
static void test_with_whole_groups_preallocated(void **state)
{
    struct mounted *mounted = *state;
    mount_new_volume(mounted, 32 * GIB, "-b 4096 -N 4096 -J size=4 -O ^resize_inode");
    struct fs_file *file = open_temporary(mounted->fs);
    assert_ok(fs_fallocate(mounted->fs, &ROOT, file, 0, 0, 30 * GIB));
    struct holdings holdings;
    holdings_survey(file->inode, &holdings);
    holdings_free(&holdings);
    assert_int_equal(holdings.error, -EFBIG);

    uint64_t blocks_before = map_block_count(&file->inode->map);
    assert_ok(link_as_named(mounted->fs, file));
    assert_in_range(map_block_count(&file->inode->map), 30 * GIB / BLOCK, blocks_before);
    assert_ok(fs_rest(mounted->fs));
    assert_ok(image_check(&mounted->image));
}

static bool is_log_commit(const struct command *command)
{
    return is_commit_write(command) || is_descriptor_write(command);
}

static void test_a_link_that_fails_half_way_leaves_the_file_readable(void **state)
{
    struct mounted *mounted = *state;
    mount_tiny_groups(mounted, TINY_GROUPS);
    struct fs_file *file = make_huge_ghost(mounted);
    mounted->drive->fails = is_log_commit;
    assert_int_equal(link_as_named(mounted->fs, file), -EROFS);
    evict_everything(mounted->fs);
    assert_is_whole(mounted->fs, file);
    expect_unclean_unmount(mounted);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_with_extents),
        mounted_test(test_with_indirect_blocks),
        mounted_test(test_on_a_full_disk),
        mounted_test(test_with_whole_groups_preallocated),
        mounted_test(test_a_link_that_fails_half_way_leaves_the_file_readable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
