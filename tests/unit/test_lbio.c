/* The block layer: splitting, tags, bounds, shared flushes, and the ring's slots. */
#include "support/task.h"
#include "support/test_device.h"
#include "support/unit.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MEDIUM_BYTES (4 * MIB)
#define PAGE (4 * KIB)

static _Alignas(PAGE) uint8_t medium[MEDIUM_BYTES];
static _Alignas(PAGE) uint8_t memory[MEDIUM_BYTES];

static int setup(void **state)
{
    memset(medium, 0, sizeof(medium));
    for (size_t i = 0; i < sizeof(memory); i++)
        memory[i] = i % 251;
    *state = test_device_create(worker_self()->sched, medium, sizeof(medium), 1);
    return 0;
}

static int teardown(void **state)
{
    test_device_destroy(*state);
    return 0;
}

static void test_transfer_is_split_at_the_limit(void **state)
{
    struct test_device *drive = *state;
    drive->device->max_request_bytes = 32 * KIB;
    assert_ok(device_write_fua(drive->device, 512, memory, 100 * KIB));
    assert_int_equal(drive->count, 4);
    for (size_t i = 0; i < drive->count; i++) {
        assert_int_equal(drive->trace[i]->bytes, i < 3 ? 32 * KIB : PAGE);
        assert_int_equal(drive->trace[i]->op, IO_WRITE_FUA);
    }
    assert_memory_equal(medium + 512, memory, 100 * KIB);
}

static void test_transfer_is_split_where_the_drives_chunks_end(void **state)
{
    struct test_device *drive = *state;
    drive->device->chunk_bytes = 16 * KIB;
    /* As in a partition that starts 1 KiB into a chunk. */
    drive->device->nvme_first_lba = 2;
    assert_ok(device_write_fua(drive->device, 0, memory, 32 * KIB));
    assert_int_equal(drive->count, 3);
    assert_int_equal(drive->trace[0]->bytes, 15 * KIB);
    assert_int_equal(drive->trace[1]->bytes, 16 * KIB);
    assert_memory_equal(medium, memory, 32 * KIB);
}

static void test_segments_count_memory_pages(void **state)
{
    struct test_device *drive = *state;
    drive->device->max_segments = 2;
    /* Two pages' worth, but it touches three. */
    assert_ok(device_read(drive->device, 0, memory + KIB, 2 * PAGE));
    assert_int_equal(drive->count, 2);
    assert_int_equal(drive->trace[0]->bytes, 2 * PAGE - KIB);
}

static void test_neighbours_on_disk_make_one_command(void **state)
{
    struct test_device *drive = *state;
    struct io_batch batch;
    io_batch_begin(&batch, drive->device, IO_WRITE);
    io_batch_add(&batch, 0, memory + 8 * PAGE, PAGE);
    io_batch_add(&batch, PAGE, memory, PAGE);
    assert_ok(io_batch_wait(&batch));
    assert_int_equal(drive->count, 1);
    assert_memory_equal(medium, memory + 8 * PAGE, PAGE);
    assert_memory_equal(medium + PAGE, memory, PAGE);
}

static int write_every_other_page(void *argument)
{
    struct io_batch batch;
    io_batch_begin(&batch, argument, IO_WRITE);
    for (size_t at = 0; at < MEDIUM_BYTES; at += 2 * PAGE)
        io_batch_add(&batch, at, memory + at, PAGE);
    return io_batch_wait(&batch);
}

static void test_writer_waits_for_a_free_tag(void **state)
{
    struct test_device *drive = *state;
    struct task writer;
    drive->holds = is_any;
    task_start(&writer, worker_self(), write_every_other_page, drive->device);
    let_others_run();
    assert_int_equal(drive->count, LBIO_TAGS);
    drive->holds = NULL;
    assert_ok(task_join(&writer));
    for (size_t at = 0; at < MEDIUM_BYTES; at += 2 * PAGE)
        assert_memory_equal(medium + at, memory + at, PAGE);
}

static void test_nothing_is_sent_out_of_bounds_or_under_ro(void **state)
{
    struct test_device *drive = *state;
    assert_int_equal(device_write_fua(drive->device, MEDIUM_BYTES - 512, memory, KIB), -EIO);
    assert_int_equal(device_read(drive->device, UINT64_MAX - 511, memory, KIB), -EIO);
    drive->device->read_only = true;
    assert_int_equal(device_write_fua(drive->device, 0, memory, KIB), -EIO);
    assert_ok(device_flush(drive->device));
    assert_int_equal(drive->count, 0);
}

static int flush(void *device)
{
    return device_flush(device);
}

static void test_flush_in_flight_does_not_cover_later_callers(void **state)
{
    struct test_device *drive = *state;
    struct task tasks[4];
    drive->holds = is_any;
    for (size_t i = 0; i < ARRAY_LEN(tasks); i++) {
        task_start(&tasks[i], worker_self(), flush, drive->device);
        let_others_run();
    }
    drive->holds = NULL;
    for (size_t i = 0; i < ARRAY_LEN(tasks); i++)
        assert_ok(task_join(&tasks[i]));
    assert_int_equal(drive->count, 2);
}

static void test_failed_flush_fails_for_good(void **state)
{
    struct test_device *drive = *state;
    drive->fails = is_flush;
    assert_int_equal(device_flush(drive->device), -EIO);
    drive->fails = NULL;
    assert_int_equal(device_flush(drive->device), -EIO);
}

static int flush_a_range(void *device)
{
    return device_flush_ranges(device, &(struct byte_range){0, PAGE}, 1);
}

static bool is_range_flush(const struct command *command)
{
    return command->op == IO_FLUSH_RANGE;
}

/* The host reports a failed page once, to whichever sync of the image comes first. */
static void test_flush_beside_a_failing_range_flush_fails(void **state)
{
    struct test_device *drive = *state;
    struct task range;
    struct task whole;
    drive->holds = drive->fails = is_range_flush;
    task_start(&range, worker_self(), flush_a_range, drive->device);
    let_others_run();
    task_start(&whole, worker_self(), flush, drive->device);
    let_others_run();
    drive->holds = NULL;
    assert_int_equal(task_join(&range), -EIO);
    assert_int_equal(task_join(&whole), -EIO);
}

static void test_flushes_fail_after_a_failed_fua_write_to_an_image(void **state)
{
    struct test_device *drive = *state;
    drive->device->is_image = true;
    drive->fails = is_write;
    assert_int_equal(device_write_fua(drive->device, 0, memory, PAGE), -EIO);
    assert_int_equal(flush_a_range(drive->device), -EIO);
    assert_int_equal(device_flush(drive->device), -EIO);
}

static int write_with_fua(void *device)
{
    return device_write_fua(device, 0, memory, PAGE);
}

/* Returns the result of the `quick` sync, which the host answers while it holds the `slow` one. */
static int overlap_syncs(struct test_device *drive, int (*slow)(void *), int (*quick)(void *))
{
    struct task tasks[2];
    drive->device->is_image = true;
    task_start(&tasks[0], worker_self(), slow, drive->device);
    let_others_run();
    task_start(&tasks[1], worker_self(), quick, drive->device);
    let_others_run();
    drive->holds = NULL;
    assert_int_equal(task_join(&tasks[0]), drive->fails ? -EIO : 0);
    return task_join(&tasks[1]);
}

static void test_flush_beside_a_failing_fua_write_fails(void **state)
{
    struct test_device *drive = *state;
    drive->holds = drive->fails = is_write;
    assert_int_equal(overlap_syncs(drive, write_with_fua, flush), -EIO);
}

static void test_fua_write_beside_a_failing_flush_fails(void **state)
{
    struct test_device *drive = *state;
    drive->holds = drive->fails = is_flush;
    assert_int_equal(overlap_syncs(drive, flush, write_with_fua), -EIO);
    /* A later one answers for itself, so that the failure can be put on record. */
    assert_ok(write_with_fua(drive->device));
}

static void test_syncs_that_overlap_succeed_together(void **state)
{
    struct test_device *drive = *state;
    drive->holds = is_range_flush;
    assert_ok(overlap_syncs(drive, flush_a_range, write_with_fua));
    assert_int_equal(drive->count, 2);
}

struct probe {
    struct ring_op op;
    bool is_done;
};

static void probe_done(struct ring_op *op, int result UNUSED)
{
    CONTAINER_OF(op, struct probe, op)->is_done = true;
}

static void wait_for(const struct probe *probe)
{
    while (!probe->is_done)
        fiber_yield();
}

static void test_slot_is_untouched_until_its_completion(void **state UNUSED)
{
    struct ring *ring = &worker_self()->ring;
    int fd = eventfd(0, 0);
    struct probe slow = {.op.done = probe_done};
    struct io_uring_sqe *slot = ring_prepare(ring, &slow.op);
    io_uring_prep_poll_add(slot, fd, POLLIN);
    uint8_t as_sent[sizeof(*slot)];
    memcpy(as_sent, slot, sizeof(as_sent));

    for (unsigned i = 0; i < 3 * RING_SLOTS; i++) {
        struct probe quick = {.op.done = probe_done};
        io_uring_prep_nop(ring_prepare(ring, &quick.op));
        wait_for(&quick);
    }
    assert_false(slow.is_done);
    assert_memory_equal(slot, as_sent, sizeof(as_sent));
    eventfd_write(fd, 1);
    wait_for(&slow);
    close(fd);
}

#define drive_test(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        drive_test(test_transfer_is_split_at_the_limit),
        drive_test(test_transfer_is_split_where_the_drives_chunks_end),
        drive_test(test_segments_count_memory_pages),
        drive_test(test_neighbours_on_disk_make_one_command),
        drive_test(test_writer_waits_for_a_free_tag),
        drive_test(test_nothing_is_sent_out_of_bounds_or_under_ro),
        drive_test(test_flush_in_flight_does_not_cover_later_callers),
        drive_test(test_failed_flush_fails_for_good),
        drive_test(test_flush_beside_a_failing_range_flush_fails),
        drive_test(test_flushes_fail_after_a_failed_fua_write_to_an_image),
        drive_test(test_flush_beside_a_failing_fua_write_fails),
        drive_test(test_fua_write_beside_a_failing_flush_fails),
        drive_test(test_syncs_that_overlap_succeed_together),
        cmocka_unit_test(test_slot_is_untouched_until_its_completion),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
