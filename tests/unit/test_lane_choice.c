/* When a client tries the fast lane, against a worker whose time passes in reads. */
#include "client.h"
#include "support/unit.h"

#define PIECE (4 * KIB)
#define NEVER UINT32_MAX

enum {
    LINGER_READS = 2,
    LONGEST_REST = 256,
    MANY = 100 * LONGEST_REST,
};

static struct {
    uint64_t reads_to_wake;
    uint64_t watches_from;
    uint64_t watches_until;
    unsigned tries;
} worker;

static uint64_t reads;

bool describe(int fd UNUSED, struct known_file *file)
{
    *file = (struct known_file){.size = INT64_MAX, .is_direct = true};
    return true;
}

bool recall(int fd, struct known_file *file)
{
    return describe(fd, file);
}

enum token_state token_for(int fd UNUSED, struct known_file *file UNUSED)
{
    return TOKEN_HELD;
}

bool copy_checked(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return true;
}

enum lane_outcome read_on_lane(const struct lane_read *request, ssize_t *result)
{
    worker.tries++;
    if (reads > worker.watches_until) {
        worker.watches_from = reads + worker.reads_to_wake;
        worker.watches_until = worker.watches_from + LINGER_READS;
    }
    if (reads < worker.watches_from)
        return LANE_READ_UNWATCHED;
    worker.watches_until = reads + LINGER_READS;
    *result = (ssize_t)request->bytes;
    return LANE_READ_DELIVERED;
}

/* Returns how many took the lane. */
static unsigned read_at_intervals(unsigned count, size_t stride)
{
    static off_t offset;
    struct iovec vector = {NULL, PIECE};
    unsigned taken = 0;
    while (count-- > 0) {
        reads++;
        offset += (off_t)stride;
        taken += !is_resting(0) && try_lane((struct call){0, &vector, 1, offset, true}) == PIECE;
    }
    return taken;
}

static void put_to_sleep(uint64_t reads_to_wake)
{
    worker = (__typeof__(worker)){.reads_to_wake = reads_to_wake};
}

static void test_cold_reads_return_to_the_lane_after_a_stream(void **state UNUSED)
{
    for (unsigned reads_to_wake = 1; reads_to_wake <= 3; reads_to_wake++) {
        read_at_intervals(MANY, PIECE);
        put_to_sleep(reads_to_wake);
        assert_in_range(read_at_intervals(MANY, MIB), MANY - LONGEST_REST - reads_to_wake, MANY);
    }
}

static void test_a_worker_that_cannot_watch_is_seldom_tried_until_it_can(void **state UNUSED)
{
    put_to_sleep(NEVER);
    assert_int_equal(read_at_intervals(MANY, MIB), 0);
    assert_in_range(worker.tries, 1, MANY / 50);
    put_to_sleep(1);
    assert_in_range(read_at_intervals(MANY, MIB), MANY - 2 * LONGEST_REST, MANY);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_cold_reads_return_to_the_lane_after_a_stream),
        cmocka_unit_test(test_a_worker_that_cannot_watch_is_seldom_tried_until_it_can),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
