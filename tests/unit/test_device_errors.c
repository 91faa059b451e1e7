/*
 * Fails each command of one mount in turn: recovery, work and unmount. Whichever it is, the
 * mount ends, somebody is told of a lost write, and what fsync promised is there afterwards.
 */
#include "support/mounted.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>

#define IMAGE_BYTES (10 * MIB)
#define NEW_FILE_BYTES (5 * BLOCK + 100)
#define PATCH_BYTES 100

enum {
    ROUNDS = 3,
    /* One extent each, so that the map needs a block of its own. */
    ISLANDS = 8,
    OLD_BYTE = 1,
    NEW_BYTE = 2,
};

static struct {
    size_t countdown;
    bool is_lasting;
    bool has_struck;
    bool has_hit_a_change;
} fault;

static bool is_struck(const struct command *command)
{
    bool strikes = fault.has_struck ? fault.is_lasting : fault.countdown-- == 0;
    fault.has_struck |= strikes;
    fault.has_hit_a_change |= strikes && !is_read(command);
    return strikes;
}

struct trial {
    struct fs *fs;
    bool has_seen_error;
    bool promised_file[ROUNDS];
    bool promised_patch[ROUNDS];
    bool promised_removal[ROUNDS];
};

static bool succeeds(struct trial *trial, ssize_t result)
{
    trial->has_seen_error |= result < 0;
    return result >= 0;
}

static const char *numbered(const char *stem, unsigned round)
{
    static char name[16];
    snprintf(name, sizeof(name), "%s%u", stem, round);
    return name;
}

static uint64_t island_at(unsigned number)
{
    return 2 * BLOCK * number;
}

static bool is_all(const uint8_t *bytes, size_t count, uint8_t value)
{
    return bytes[0] == value && memcmp(bytes, bytes + 1, count - 1) == 0;
}

static bool write_and_sync(struct trial *trial, struct inode *inode, uint64_t offset, size_t bytes)
{
    static uint8_t data[NEW_FILE_BYTES];
    memset(data, NEW_BYTE, sizeof(data));
    struct fs_file *file;
    if (!succeeds(trial, fs_open(trial->fs, inode, O_RDWR, &file)))
        return false;
    ssize_t written = fs_write(trial->fs, &ROOT, file, offset, data, bytes, 0);
    return succeeds(trial, written) && succeeds(trial, fs_fsync(trial->fs, file, true)) &&
           (size_t)written == bytes;
}

static void read_an_island(struct trial *trial, struct inode *old, unsigned number)
{
    struct fs_file *file;
    uint8_t bytes[BLOCK];
    if (succeeds(trial, fs_open(trial->fs, old, O_RDONLY, &file)) &&
        succeeds(trial, read_into(trial->fs, file, island_at(number), BLOCK, bytes)))
        assert_true(is_all(bytes, BLOCK, OLD_BYTE));
}

/* The unmount closes the files and ends the uses. */
static void work(struct trial *trial, unsigned round)
{
    struct fs *fs = trial->fs;
    struct inode *root = fs_root(fs);
    struct fs_entry entry;
    struct new_node node = {.name = numbered("new", round), .mode = S_IFREG | 0644};
    trial->promised_file[round] = succeeds(trial, fs_create(fs, &ROOT, root, &node, &entry)) &&
                                  write_and_sync(trial, entry.inode, 0, NEW_FILE_BYTES);
    if (succeeds(trial, fs_lookup(root, "old", &entry))) {
        read_an_island(trial, entry.inode, ROUNDS + round);
        trial->promised_patch[round] =
            write_and_sync(trial, entry.inode, island_at(round), PATCH_BYTES);
    }
    trial->promised_removal[round] =
        succeeds(trial, fs_unlink(fs, root, numbered("doomed", round))) &&
        succeeds(trial, fs_fsync_directory(fs, root));
}

static void mount_and_work(struct mounted *mounted, struct trial *trial)
{
    if (!succeeds(trial, fs_mount(mounted->drive->device, &mounted->config, &trial->fs)))
        return;
    for (unsigned round = 0; round < ROUNDS; round++)
        work(trial, round);
    succeeds(trial, fs_unmount(trial->fs));
}

static void expect_promises_kept(struct mounted *mounted, const struct trial *trial)
{
    static uint8_t bytes[2 * NEW_FILE_BYTES];
    struct fs *fs = mounted->fs;
    struct fs_file *old = open_file(mounted, "old");
    for (unsigned round = 0; round < ROUNDS; round++) {
        ssize_t size =
            read_into(fs, open_file(mounted, numbered("new", round)), 0, sizeof(bytes), bytes);
        assert_in_range(size, trial->promised_file[round] ? NEW_FILE_BYTES : 0, NEW_FILE_BYTES);
        assert_true(size == 0 || is_all(bytes, size, NEW_BYTE));

        assert_int_equal(read_into(fs, old, island_at(round), BLOCK, bytes), BLOCK);
        assert_true(is_all(bytes, PATCH_BYTES, NEW_BYTE) ||
                    (is_all(bytes, PATCH_BYTES, OLD_BYTE) && !trial->promised_patch[round]));
        assert_true(is_all(bytes + PATCH_BYTES, BLOCK - PATCH_BYTES, OLD_BYTE));

        struct fs_entry entry;
        if (trial->promised_removal[round])
            assert_int_equal(fs_lookup(fs_root(fs), numbered("doomed", round), &entry), -ENOENT);
    }
}

/* A failed flush is final for a device, so each mount gets a new one. */
static void replace_drive(struct mounted *mounted)
{
    test_device_destroy(mounted->drive);
    mounted->drive = test_device_create(worker_self()->sched, mounted->image.bytes, IMAGE_BYTES, 1);
}

static void unmount(struct mounted *mounted)
{
    int err = fs_unmount(mounted->fs);
    mounted->fs = NULL;
    assert_ok(err);
}

/* Returns a copy of the volume as a kill would leave it: with a log to replay, and an orphan. */
static uint8_t *make_crashed_volume(struct mounted *mounted)
{
    unmount(mounted);
    image_destroy(&mounted->image);
    image_create(&mounted->image, IMAGE_BYTES);
    memset(mounted->image.bytes, 0xee, IMAGE_BYTES);
    image_format(&mounted->image, "-b 4096 -J size=4 -E nodiscard");
    replace_drive(mounted);
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));

    for (unsigned i = 0; i < ISLANDS; i++)
        write_bytes(mounted, open_file(mounted, "old"), island_at(i), BLOCK, OLD_BYTE);
    for (unsigned round = 0; round <= ROUNDS; round++)
        write_bytes(mounted, open_file(mounted, numbered("doomed", round)), 0, BLOCK, OLD_BYTE);
    assert_ok(fs_unlink(mounted->fs, fs_root(mounted->fs), numbered("doomed", ROUNDS)));
    assert_ok(fs_sync(mounted->fs));
    uint8_t *crashed = memcpy(must_alloc(IMAGE_BYTES), mounted->image.bytes, IMAGE_BYTES);
    unmount(mounted);
    return crashed;
}

static void fail_each_command(struct mounted *mounted, bool is_lasting)
{
    uint8_t *crashed = make_crashed_volume(mounted);
    size_t position = 0;
    do {
        memcpy(mounted->image.bytes, crashed, IMAGE_BYTES);
        replace_drive(mounted);
        fault = (typeof(fault)){.countdown = position++, .is_lasting = is_lasting};
        mounted->drive->fails = is_struck;
        struct trial trial = {0};
        mount_and_work(mounted, &trial);
        assert_true(trial.has_seen_error || !fault.has_hit_a_change);
        assert_true(fault.has_struck || !trial.has_seen_error);

        replace_drive(mounted);
        assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
        expect_promises_kept(mounted, &trial);
        unmount(mounted);
        assert_ok(image_check(&mounted->image));
    } while (fault.has_struck);
    assert_true(position > 50);
    free(crashed);
}

static void test_one_command_fails(void **state)
{
    fail_each_command(*state, false);
}

static void test_the_drive_dies(void **state)
{
    fail_each_command(*state, true);
}

static bool is_read_only_after_failed_overwrite(struct mounted *mounted, bool aborts)
{
    mounted->config.aborts_on_data_error = aborts;
    remount(mounted);
    struct fs_file *file = open_file(mounted, aborts ? "strict" : "lenient");
    write_bytes(mounted, file, 0, MIB, OLD_BYTE);
    assert_ok(fs_rest(mounted->fs));
    mounted->drive->fails = is_data_write;
    write_bytes(mounted, file, 0, MIB, FILLER);
    assert_int_not_equal(fs_fsync(mounted->fs, file, true), 0);
    bool is_read_only = fs_is_read_only(mounted->fs);
    mounted->drive->fails = NULL;
    assert_int_not_equal(fs_unmount(mounted->fs), 0);
    mounted->fs = NULL;
    /* The abort is on record, which e2fsck would hold against the volume. */
    image_format(&mounted->image, "-b 4096");
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    return is_read_only;
}

static void test_only_data_err_abort_ends_changes_after_a_failed_overwrite(void **state)
{
    assert_false(is_read_only_after_failed_overwrite(*state, false));
    assert_true(is_read_only_after_failed_overwrite(*state, true));
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_one_command_fails),
        mounted_test(test_the_drive_dies),
        mounted_test(test_only_data_err_abort_ends_changes_after_a_failed_overwrite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
