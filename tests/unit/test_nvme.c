/* Passthrough against answers that no emulated drive gives. The test plays the kernel's part. */
#include "lbio_uring/nvme.h"
#include "source/source.h"
#include "support/task.h"
#include "support/unit.h"

#include <fcntl.h>
#include <libnvme.h>
#include <unistd.h>

#define PAGE (4 * KIB)
#define FUA_BIT ((uint32_t)NVME_IO_FUA << 16)

enum {
    WRITER_FD = 1000,
    PATH_ERROR = 0x370,
    WRITE_FAULT = 0x280,
    SECOND_DELAY = 0x1000,
    PENDING = 1,
};

static _Alignas(PAGE) uint8_t memory[PAGE];
static struct backend unsent_backend;
static struct nvme_drive drive;
static struct device *device;
static struct io_batch batch;
static int outcome;

static int setup(void **state UNUSED)
{
    unsent_backend = (struct backend){.start = nvme_backend.start};
    /* With no reader to reopen, there is a writer only where a test gives one. */
    drive = (struct nvme_drive){.has_fua = true, .block_reader_fd = 999, .block_writer_fd = -1};
    device = device_create(worker_self()->sched, "drive");
    device->backend = &unsent_backend;
    device->nvme = &drive;
    device->opener = &DIRECT_OPENER;
    device->size_bytes = GIB;
    device->nvme_first_lba = 100;
    device->start_bytes = MIB;
    device->fixed_base = memory;
    device->fixed_bytes = device->fixed_slab_bytes = sizeof(memory);
    worker_self()->ring.has_buffer[0] = true;
    device->use_fixed_buffers = true;
    ring_submit(&worker_self()->ring);
    return 0;
}

static int teardown(void **state UNUSED)
{
    device_close(device);
    return 0;
}

static void note_outcome(struct io_batch *done)
{
    outcome = done->error;
}

static void start(enum io_op op)
{
    outcome = PENDING;
    io_batch_begin(&batch, device, op);
    io_batch_add(&batch, PAGE, memory, PAGE);
    io_batch_detach(&batch, note_outcome);
}

/* The one entry that waits for the kernel. */
static struct io_uring_sqe *entry(void)
{
    struct io_uring *uring = &worker_self()->ring.uring;
    assert_int_equal(io_uring_sq_ready(uring), 1);
    size_t slot = uring->sq.array[(uring->sq.sqe_tail - 1) % RING_SLOTS];
    return &uring->sq.sqes[2 * slot];
}

static struct nvme_uring_cmd *command(void)
{
    assert_int_equal(entry()->opcode, IORING_OP_URING_CMD);
    return (struct nvme_uring_cmd *)entry()->cmd;
}

static bool is_fixed(void)
{
    return command() && entry()->uring_cmd_flags == IORING_URING_CMD_FIXED;
}

/* Takes the entry back before the kernel sees it. */
static void answer(int result)
{
    struct ring *ring = &worker_self()->ring;
    unsigned slot = entry()->user_data;
    ring->uring.sq.sqe_tail--;
    ring->free_slots[ring->free_count++] = slot;
    ring->owners[slot]->done(ring->owners[slot], result);
}

static void answer_wait(int result)
{
    if (entry()->opcode == IORING_OP_TIMEOUT)
        answer(-ETIME);
    assert_int_equal(entry()->opcode, IORING_OP_READ);
    assert_ptr_not_equal(entry()->addr, memory);
    answer(result);
}

static void test_failed_fua_write_is_resent_durably_at_the_same_place(void **state UNUSED)
{
    drive.block_writer_fd = WRITER_FD;
    start(IO_WRITE_FUA);
    assert_int_equal(command()->cdw10, 100 + (MIB + PAGE) / 512);
    assert_true(command()->cdw12 & FUA_BIT);
    answer(PATH_ERROR);
    assert_int_equal(entry()->fd, WRITER_FD);
    assert_int_equal(entry()->off, MIB + PAGE);
    assert_int_equal(entry()->rw_flags, RWF_DSYNC);
    answer(PAGE);
    assert_ok(outcome);
}

static void test_short_resend_is_no_success(void **state UNUSED)
{
    drive.block_writer_fd = WRITER_FD;
    start(IO_WRITE);
    answer(-EINTR);
    answer(0);
    assert_int_equal(command()->opcode, nvme_cmd_write);
    answer(WRITE_FAULT | NVME_SC_DNR);
    assert_int_equal(outcome, -EIO);
}

static void test_retry_waits_for_the_delay_that_the_status_names(void **state UNUSED)
{
    drive.retry_delays_ns[1] = 2500 * NS_PER_MS;
    start(IO_READ);
    answer(NVME_SC_CMD_INTERRUPTED | SECOND_DELAY);
    assert_int_equal(entry()->opcode, IORING_OP_TIMEOUT);
    const struct __kernel_timespec *delay = (void *)(uintptr_t)entry()->addr;
    assert_int_equal(delay->tv_sec * NS_PER_S + delay->tv_nsec, 2500 * NS_PER_MS);
    answer(-ETIME);
    assert_int_equal(entry()->fd, drive.block_reader_fd);
    answer(PAGE);
    assert_ok(outcome);
}

static unsigned tries_until_failure(int failure, int result_of_wait)
{
    unsigned tries = 0;
    for (start(IO_WRITE); outcome == PENDING; tries++) {
        assert_int_equal(command()->opcode, nvme_cmd_write);
        answer(failure);
        answer_wait(result_of_wait);
    }
    assert_int_equal(outcome, -EIO);
    return tries;
}

static void test_without_a_writer_only_path_errors_get_many_tries(void **state UNUSED)
{
    assert_int_equal(tries_until_failure(WRITE_FAULT, 512), 6);
    assert_int_equal(tries_until_failure(PATH_ERROR, -EIO), 6);
    assert_int_equal(tries_until_failure(PATH_ERROR, 512), 51);
}

static void test_path_errors_use_up_no_other_tries(void **state UNUSED)
{
    start(IO_WRITE);
    for (int i = 0; i < 11; i++) {
        answer(i < 10 ? PATH_ERROR : WRITE_FAULT);
        answer_wait(512);
    }
    assert_int_equal(outcome, PENDING);
    answer(0);
    assert_ok(outcome);
}

static void test_flush_stands_in_for_fua(void **state UNUSED)
{
    drive.has_fua = false;
    start(IO_WRITE_FUA);
    assert_false(command()->cdw12 & FUA_BIT);
    answer(0);
    assert_int_equal(command()->opcode, nvme_cmd_flush);
    answer(PATH_ERROR);
    answer_wait(512);
    assert_int_equal(command()->opcode, nvme_cmd_write);
    answer(0);
    assert_int_equal(outcome, PENDING);
    answer(0);
    assert_ok(outcome);

    start(IO_WRITE_FUA);
    answer(0);
    answer(WRITE_FAULT | NVME_SC_DNR);
    assert_int_equal(outcome, -EIO);
    assert_int_equal(device_flush(device), -EIO);
}

static void test_deallocate_has_a_whole_zeroed_page_at_every_try(void **state UNUSED)
{
    static const uint8_t zeros[PAGE];
    start(IO_DISCARD);
    for (int tries = 0; tries < 2; tries++) {
        struct nvme_dsm_range *ranges = (void *)(uintptr_t)command()->addr;
        assert_int_equal(command()->addr % PAGE, 0);
        assert_int_equal(command()->data_len, PAGE);
        assert_int_equal(ranges->slba, 100 + (MIB + PAGE) / 512);
        assert_int_equal(ranges->nlb, PAGE / 512);
        assert_memory_equal(ranges + 1, zeros, PAGE - sizeof(*ranges));
        answer(PATH_ERROR);
        memset(ranges, 0xff, 512);
        answer_wait(512);
    }
    answer(0);
    assert_ok(outcome);
}

/* The kernel refuses the registered buffer, or the path comes back at just that moment. */
static void read_with_one_refusal(void)
{
    start(IO_READ);
    assert_true(is_fixed());
    answer(-EINVAL);
    answer(entry()->opcode == IORING_OP_URING_CMD ? 0 : PAGE);
    assert_ok(outcome);
}

static void test_registered_buffers_outlast_an_outage(void **state UNUSED)
{
    for (int i = 0; i < 100; i++) {
        start(IO_READ);
        answer(-EINVAL);
        assert_false(is_fixed());
        answer(-EINVAL);
        answer(PAGE);
    }
    read_with_one_refusal();
    start(IO_READ);
    answer(0);
    for (int i = 0; i < 100; i++)
        read_with_one_refusal();
    assert_true(device->use_fixed_buffers);
}

static void test_registered_buffers_that_never_work_are_given_up(void **state UNUSED)
{
    for (int i = 0; i < 100 && device->use_fixed_buffers; i++)
        read_with_one_refusal();
    assert_false(device->use_fixed_buffers);
}

static void test_which_kernels_are_trusted(void **state UNUSED)
{
    const char *sound[] = {"6.1.0-59-amd64", "6.1.63",  "6.1.141-x",      "6.6.30",
                           "6.7.0",          "6.11.11", "6.12.0-55.el10", "6.14.0-15-generic",
                           "7.0.1"};
    const char *unsound[] = {"5.14.0-503.el9",   "6.1.0-9-amd64", "6.1.0-1036-oem",   "6.1.9",
                             "6.5.0-45-generic", "6.6.1",         "6.8.0-51-generic", "6.10.14",
                             "6.11.0-29-generic"};
    for (size_t i = 0; i < ARRAY_LEN(sound); i++)
        assert_true(kernel_reports_unsent_commands(sound[i]));
    for (size_t i = 0; i < ARRAY_LEN(unsound); i++)
        assert_false(kernel_reports_unsent_commands(unsound[i]));
}

#define drive_test(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        drive_test(test_failed_fua_write_is_resent_durably_at_the_same_place),
        drive_test(test_short_resend_is_no_success),
        drive_test(test_retry_waits_for_the_delay_that_the_status_names),
        drive_test(test_without_a_writer_only_path_errors_get_many_tries),
        drive_test(test_path_errors_use_up_no_other_tries),
        drive_test(test_flush_stands_in_for_fua),
        drive_test(test_deallocate_has_a_whole_zeroed_page_at_every_try),
        drive_test(test_registered_buffers_outlast_an_outage),
        drive_test(test_registered_buffers_that_never_work_are_given_up),
        cmocka_unit_test(test_which_kernels_are_trusted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
