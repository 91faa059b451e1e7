/* Which reads a client offers to the fast lane, and how it waits for them. */
#include "client.h"
#include "support/unit.h"
#include "waiting.h"

#define PIECE (4 * KIB)

enum {
    LONGEST_REST = 256,
    MANY = 100 * LONGEST_REST,
};

static struct lane_maps maps = {.switches.preload = true};
static struct mount mount = {.maps = &maps};
static enum residency kernel_says;
static enum lane_outcome lane_says;
static unsigned looks;

bool recall(int fd UNUSED, struct known_file *file)
{
    looks++;
    *file = (struct known_file){.identity.size = INT64_MAX, .ticket.mount = &mount};
    return true;
}

bool is_read_only(int fd UNUSED, struct known_file *file UNUSED)
{
    return true;
}

enum ticket_state ticket_for(int fd UNUSED, struct known_file *file UNUSED)
{
    return TICKET_HELD;
}

bool ticket_renew(int fd UNUSED, struct known_file *file UNUSED)
{
    return true;
}

void ticket_forget(int fd UNUSED)
{
}

bool copy_checked(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return true;
}

enum residency residency_of(int fd UNUSED, uint64_t offset UNUSED, size_t bytes UNUSED)
{
    return kernel_says;
}

bool is_for_the_kernel(const struct lane_read *request UNUSED)
{
    return false;
}

enum lane_outcome read_on_lane(const struct lane_read *request, ssize_t *result)
{
    if (lane_says == LANE_READ_DELIVERED)
        *result = (ssize_t)request->bytes;
    return lane_says;
}

static bool takes_lane(off_t offset)
{
    struct iovec vector = {NULL, PIECE};
    return !is_resting(0) && try_lane((struct call){0, &vector, 1, offset, true}) == PIECE;
}

/* Returns how many took the lane. */
static unsigned read_far_apart(enum residency residency, enum lane_outcome outcome)
{
    static off_t offset;
    kernel_says = residency;
    lane_says = outcome;
    looks = 0;
    unsigned taken = 0;
    for (unsigned i = 0; i < MANY; i++)
        taken += takes_lane(offset += (off_t)MIB);
    return taken;
}

static void assert_cold_reads_take_the_lane(void)
{
    assert_in_range(read_far_apart(NOT_IN_KERNEL, LANE_READ_DELIVERED), MANY - LONGEST_REST, MANY);
}

static void test_ordinary_reads_are_seldom_looked_at_until_they_turn_cold(void **state UNUSED)
{
    const struct {
        enum residency residency;
        enum lane_outcome outcome;
    } kinds[] = {
        {IN_KERNEL, LANE_READ_DELIVERED},
        {NOT_IN_KERNEL, LANE_READ_DECLINED},
        {NOT_IN_KERNEL, LANE_READ_REFUSED},
    };
    for (size_t i = 0; i < ARRAY_LEN(kinds); i++) {
        assert_int_equal(read_far_apart(kinds[i].residency, kinds[i].outcome), 0);
        assert_in_range(looks, 1, MANY / 50);
        assert_cold_reads_take_the_lane();
    }
}

static void test_a_stream_is_left_to_the_kernels_readahead(void **state UNUSED)
{
    assert_cold_reads_take_the_lane();
    assert_true(takes_lane(5 * MIB));
    for (off_t piece = 1; piece < 5; piece++)
        assert_false(takes_lane(5 * MIB + piece * PIECE));
    assert_false(takes_lane(0));
}

static void test_a_read_at_the_position_needs_this_threads_own_seek(void **state UNUSED)
{
    assert_cold_reads_take_the_lane();
    assert_false(takes_lane(AT_POSITION));
    note_seek(1, 7 * MIB);
    assert_false(takes_lane(AT_POSITION));
    note_seek(0, 9 * MIB);
    assert_true(takes_lane(AT_POSITION));
    assert_false(takes_lane(AT_POSITION));
}

/* Returns the percentage of reads that spun. */
static unsigned wait_for_many(struct waiting *waiting, uint64_t sleeping_ns, uint64_t spinning_ns)
{
    unsigned spins = 0;
    for (unsigned i = 0; i < 4 * MANY; i++) {
        bool spins_now = waiting_should_spin(waiting);
        uint64_t stall_ns = i % 1009 == 0 ? NS_PER_S : 0;
        waiting_note(waiting, spins_now,
                     (spins_now ? spinning_ns : sleeping_ns) + (i ? stall_ns : 0));
        spins += spins_now;
    }
    return spins * 100 / (4 * MANY);
}

static void test_a_thread_spins_only_while_that_clearly_pays(void **state UNUSED)
{
    struct waiting waiting = {0};
    assert_in_range(wait_for_many(&waiting, 10000, 10000), 0, 10);
    assert_in_range(wait_for_many(&waiting, 30000, 10000), 90, 100);
    assert_in_range(wait_for_many(&waiting, 30000, 29000), 0, 10);
    assert_in_range(wait_for_many(&waiting, 10000, 50000), 0, 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_ordinary_reads_are_seldom_looked_at_until_they_turn_cold),
        cmocka_unit_test(test_a_stream_is_left_to_the_kernels_readahead),
        cmocka_unit_test(test_a_read_at_the_position_needs_this_threads_own_seek),
        cmocka_unit_test(test_a_thread_spins_only_while_that_clearly_pays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
