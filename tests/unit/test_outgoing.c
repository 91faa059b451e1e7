/* Metadata that is damaged in memory never reaches the drive. */
#include "journal/internal.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <stdio.h>

struct damage {
    enum block_kind kind;
    const char *mke2fs_options;
    size_t offset;
};

/* Leaves a block of every kind in the running transaction. */
static void change_everything(struct mounted *mounted)
{
    struct fs_file *file = open_file(mounted, "file");
    for (uint64_t i = 0; i < 20; i++)
        write_bytes(mounted, file, 2 * i * BLOCK, BLOCK, FILLER);
    writeback_range(fs_inode_of(file), 0, LBLK_END, WRITEBACK_ALL);
    assert_ok(
        fs_setxattr(mounted->fs, &ROOT, fs_inode_of(file), "user.x", (uint8_t[500]){0}, 500, 0));
    for (int i = 0; i < 30; i++) {
        char name[201];
        snprintf(name, sizeof(name), "%0200d", i);
        open_file(mounted, name);
    }
    struct handle handle;
    assert_ok(journal_start(mounted->fs->journal, 1, &handle));
    journal_dirty(&handle, mounted->fs->volume.super_buffer);
    journal_stop(&handle, 0);
}

static void expect_refusal(struct mounted *mounted, const struct damage *damage)
{
    assert_ok(fs_unmount(mounted->fs));
    image_format(&mounted->image, damage->mke2fs_options);
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    change_everything(mounted);
    const struct transaction *running = mounted->fs->journal->running;
    size_t place = 0;
    while (place < running->buffer_count && running->buffers[place]->kind >> 32 != damage->kind)
        place++;
    assert_true(place < running->buffer_count);
    running->buffers[place]->data[damage->offset] ^= 0x81;

    size_t mark = mounted->drive->count;
    assert_int_equal(fs_sync(mounted->fs), -EIO);
    assert_null(test_device_find(mounted->drive, mark, is_descriptor_write));
    expect_unclean_unmount(mounted);
    assert_int_equal(fs_lookup(fs_root(mounted->fs), "file", &(struct fs_entry){0}), -ENOENT);
}

static void test_each_kind_of_block(void **state)
{
    static const char ext4[] = "-b 4096";
    static const struct damage damages[] = {
        {KIND_BLOCK_BITMAP, ext4, 2000},
        {KIND_INODE_BITMAP, ext4, 1000},
        {KIND_DESCRIPTORS, ext4, offsetof(struct ext2_group_desc, bg_free_blocks_count)},
        {KIND_EXTENT_NODE, ext4, EXTENT_ENTRY_BYTES + 1},
        {KIND_INDIRECT, "-t ext3 -b 4096", 3},
        {KIND_DIR_LEAF, ext4, offsetof(dir_entry, rec_len)},
        {KIND_HTREE_ROOT, ext4, offsetof(dir_entry, rec_len)},
        {KIND_XATTRS, ext4, 0},
    };
    for (size_t i = 0; i < ARRAY_LEN(damages); i++)
        expect_refusal(*state, &damages[i]);
}

static void test_an_inode(void **state)
{
    struct mounted *mounted = *state;
    struct inode *inode = fs_inode_of(open_file(mounted, "file"));
    inode->record.root[0] ^= 1;
    assert_int_equal(fs_setattr(mounted->fs, &ROOT, inode, SET_MODE, &(struct stat){0}), -EUCLEAN);
    expect_unclean_unmount(mounted);
    assert_int_equal(fs_lookup(fs_root(mounted->fs), "file", &(struct fs_entry){0}), -ENOENT);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_each_kind_of_block),
        mounted_test(test_an_inode),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
