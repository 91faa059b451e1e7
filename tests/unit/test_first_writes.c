/*
 * Other programs around the first writes to an image, by a mount or a remount. The bytes are on the
 * test drive, and a real file beside it carries the locks and the lease.
 */
#include "base/log.h"
#include "fs/internal.h"
#include "source/claim.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

static char host_path[32];

static void leave_a_journal_to_replay(struct mounted *mounted)
{
    assert_ok(fs_fsync(mounted->fs, open_file(mounted, "file"), false));
    size_t bytes = mounted->image.size;
    uint8_t *crashed = memcpy(must_alloc(bytes), mounted->image.bytes, bytes);
    assert_ok(fs_unmount(mounted->fs));
    mounted->fs = NULL;
    memcpy(mounted->image.bytes, crashed, bytes);
    free(crashed);
}

static int setup(void **state)
{
    int err = mounted_setup(state);
    leave_a_journal_to_replay(*state);
    snprintf(host_path, sizeof(host_path), "/tmp/aiosfs-host-XXXXXX");
    int fd = mkstemp(host_path);
    return err || fd < 0 || ftruncate(fd, ((struct mounted *)*state)->image.size) || close(fd);
}

static int teardown(void **state)
{
    struct mounted *mounted = *state;
    unlink(host_path);
    if (mounted->fs && !fs_is_read_only(mounted->fs))
        return mounted_teardown(state);
    /* The journal may be left to replay, which e2fsck -n does not do. */
    int err = image_run(&mounted->image, "e2fsck -p", 0);
    return mounted_teardown(state) || err;
}

/* Returns the place in the trace before the mount. */
static size_t mount_image(struct mounted *mounted, int access)
{
    struct device *device = mounted->drive->device;
    size_t mark = mounted->drive->count;
    device->is_image = device->is_direct = true;
    device->opener = &DIRECT_OPENER;
    device->read_only = access == O_RDONLY;
    device->fd = open(host_path, access | O_CLOEXEC);
    assert_ok(claim_image(device));
    assert_ok(claim_volume(device));
    assert_ok(fs_mount(device, &mounted->config, &mounted->fs));
    return mark;
}

static bool always(void *context UNUSED)
{
    return true;
}

static bool never(void *context UNUSED)
{
    return false;
}

static int make_writable(struct mounted *mounted)
{
    return fs_make_writable(mounted->fs, always, NULL, &(struct reason){0});
}

static bool is_write_without_lease(const struct command *command)
{
    return is_write(command) && !claim_lease_is_intact(command->drive->device);
}

static void test_a_mount_replays_under_the_lease(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->fails = is_write_without_lease;
    mount_image(mounted, O_RDWR);
    assert_false(claim_lease_is_intact(mounted->drive->device));
}

static void test_a_remount_replays_under_the_lease(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->fails = is_write_without_lease;
    mount_image(mounted, O_RDONLY);
    assert_ok(make_writable(mounted));
    assert_false(claim_lease_is_intact(mounted->drive->device));
}

static struct ext2_super_block *super_on(const struct test_device *drive)
{
    return (void *)(drive->medium + SUPERBLOCK_AT);
}

/* As far as we can see of e2fsck. */
static void check_elsewhere(const struct test_device *drive)
{
    struct geometry geometry;
    assert_null(superblock_parse(super_on(drive), &geometry));
    super_on(drive)->s_lastcheck = 1;
    superblock_seal(&geometry, super_on(drive));
}

static bool check_elsewhere_at_flush(const struct command *command)
{
    if (is_flush(command))
        check_elsewhere(command->drive);
    return false;
}

static void test_without_a_lease_a_visit_during_the_replay_is_noticed(void **state)
{
    struct mounted *mounted = *state;
    mount_image(mounted, O_RDONLY);
    int bars_lease = open(host_path, O_RDONLY | O_CLOEXEC);
    mounted->drive->fails = check_elsewhere_at_flush;
    int err = make_writable(mounted);
    close(bars_lease);
    assert_int_equal(err, -ESTALE);
    assert_int_equal(super_on(mounted->drive)->s_lastcheck, 1);
}

static void assert_is_still_a_reader(struct mounted *mounted, size_t mark)
{
    struct device *device = mounted->drive->device;
    assert_int_equal(test_device_count(mounted->drive, mark, is_write), 0);
    assert_true(device->read_only);
    assert_int_equal(fcntl(device->fd, F_GETFL) & O_ACCMODE, O_RDONLY);
    assert_int_equal(fcntl(device->claim_fds[0], F_GETFL) & O_ACCMODE, O_RDONLY);

    int other = open(host_path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    assert_int_equal(flock(other, LOCK_EX | LOCK_NB), -1);
    assert_ok(flock(other, LOCK_SH | LOCK_NB));
    struct flock volume_byte = {.l_type = F_WRLCK, .l_start = INT64_C(1) << 62, .l_len = 1};
    assert_ok(fcntl(other, F_OFD_GETLK, &volume_byte));
    assert_int_equal(volume_byte.l_type, F_RDLCK);
    close(other);
}

static bool check_elsewhere_once_claimed(const struct command *command)
{
    if (!command->drive->device->read_only)
        check_elsewhere(command->drive);
    return false;
}

static void test_a_late_refusal_gives_back_the_writers_claim(void **state)
{
    struct mounted *mounted = *state;
    size_t mark = mount_image(mounted, O_RDONLY);
    mounted->drive->fails = check_elsewhere_once_claimed;
    assert_int_equal(make_writable(mounted), -ESTALE);
    assert_is_still_a_reader(mounted, mark);
}

static void test_a_remount_that_is_no_longer_wanted_writes_nothing(void **state)
{
    struct mounted *mounted = *state;
    size_t mark = mount_image(mounted, O_RDONLY);
    assert_int_equal(fs_make_writable(mounted->fs, never, NULL, &(struct reason){0}), -ECANCELED);
    assert_is_still_a_reader(mounted, mark);
    assert_ok(make_writable(mounted));
}

static void test_a_touch_is_no_change(void **state)
{
    struct mounted *mounted = *state;
    mount_image(mounted, O_RDONLY);
    assert_ok(fs_lookup(fs_root(mounted->fs), "file", &(struct fs_entry){0}));
    assert_ok(utimensat(AT_FDCWD, host_path, (struct timespec[]){{1, 1}, {1, 1}}, 0));
    assert_ok(make_writable(mounted));
}

#define image_test(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        image_test(test_a_mount_replays_under_the_lease),
        image_test(test_a_remount_replays_under_the_lease),
        image_test(test_without_a_lease_a_visit_during_the_replay_is_noticed),
        image_test(test_a_late_refusal_gives_back_the_writers_claim),
        image_test(test_a_remount_that_is_no_longer_wanted_writes_nothing),
        image_test(test_a_touch_is_no_change),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
