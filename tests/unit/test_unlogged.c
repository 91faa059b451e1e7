/* An image without a journal, where each operation goes home before it returns. */
#include "support/mounted.h"
#include "support/unit.h"

static int setup(void **state)
{
    int err = mounted_setup(state);
    struct mounted *mounted = *state;
    if (err || (err = fs_unmount(mounted->fs)))
        return err;
    image_format(&mounted->image, "-b 4096 -O ^has_journal");
    mounted->drive->device->is_image = true;
    return fs_mount(mounted->drive->device, &mounted->config, &mounted->fs);
}

/* Otherwise a power cut could keep a later write and lose this one. */
static void assert_durable_before_the_next(struct test_device *drive, size_t from,
                                           command_filter *matches)
{
    struct command *pointed_to = test_device_find(drive, from, matches);
    assert_non_null(pointed_to);
    struct command *flush = test_device_find(drive, from, is_flush);
    assert_non_null(flush);
    assert_true(flush->sent_at > pointed_to->done_at);
    assert_true(test_device_count(drive, from, is_write) > 1);
    for (size_t i = from; i < drive->count; i++)
        if (is_write(drive->trace[i]) && drive->trace[i] != pointed_to)
            assert_true(drive->trace[i]->sent_at > flush->done_at);
}

static void test_data_is_durable_before_a_block_or_a_size_shows_it(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    const size_t piece = BLOCK / 2;
    for (uint64_t offset = 0; offset < 2 * BLOCK; offset += piece) {
        size_t mark = mounted->drive->count;
        write_bytes(mounted, file, offset, piece, FILLER);
        assert_durable_before_the_next(mounted->drive, mark, is_data_write);
    }
}

static bool writes_new_directory(const struct command *command)
{
    const struct ext2_dir_entry_2 *first = (const void *)command->data;
    return is_write(command) && first->inode != EXT2_ROOT_INO && first->name_len == 1 &&
           first->name[0] == '.';
}

static void test_a_directory_block_is_durable_before_its_inode(void **state)
{
    struct mounted *mounted = *state;
    open_file(mounted, "wakes it");
    size_t mark = mounted->drive->count;
    struct fs_entry folder;
    assert_ok(fs_create(mounted->fs, &ROOT, fs_root(mounted->fs),
                        &(struct new_node){.name = "folder", .mode = S_IFDIR | 0755}, &folder));
    assert_durable_before_the_next(mounted->drive, mark, writes_new_directory);

    mark = mounted->drive->count;
    struct fs_entry file;
    assert_ok(fs_create(mounted->fs, &ROOT, folder.inode,
                        &(struct new_node){.name = "file", .mode = S_IFREG | 0644}, &file));
    assert_null(test_device_find(mounted->drive, mark, is_flush));
}

static void test_an_overwrite_takes_no_flush(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 0, BLOCK, 1);
    size_t mark = mounted->drive->count;
    for (int i = 0; i < 3; i++)
        write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_int_equal(test_device_count(mounted->drive, mark, is_data_write), 3);
    assert_null(test_device_find(mounted->drive, mark, is_flush));
}

#define unlogged_test(name) cmocka_unit_test_setup_teardown(name, setup, mounted_teardown)

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        unlogged_test(test_data_is_durable_before_a_block_or_a_size_shows_it),
        unlogged_test(test_a_directory_block_is_durable_before_its_inode),
        unlogged_test(test_an_overwrite_takes_no_flush),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
