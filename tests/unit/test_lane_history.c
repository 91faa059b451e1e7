/* What a client of the fast lane is told to put in the kernel's cache. */
#include "lane/history.h"
#include "support/unit.h"

#define PIECE (4 * KIB)

static struct history history;
static unsigned eagerness;

static int forget(void **state UNUSED)
{
    memset(&history, 0, sizeof(history));
    eagerness = 0;
    return 0;
}

static enum lane_advice carry(uint32_t ino, uint64_t offset, size_t bytes, bool needed_device)
{
    return history_advise(&history, &(struct carried_read){ino, offset, bytes, needed_device},
                          &eagerness);
}

static void test_only_a_repeat_is_kept(void **state UNUSED)
{
    for (uint32_t ino = 12; ino < 20; ino++)
        for (uint64_t offset = 0; offset < 64 * MIB; offset += PIECE)
            assert_int_equal(carry(ino, offset, PIECE, true), LANE_KEEP_NOTHING);
    assert_int_equal(carry(20, 100, PIECE, true), LANE_KEEP_NOTHING);
    assert_int_equal(carry(20, PIECE + 100, PIECE, true), LANE_KEEP_NOTHING);
    assert_int_equal(carry(20, 2 * PIECE, 1, false), LANE_KEEP_READ);
    assert_int_equal(carry(20, 3 * PIECE, 1, true), LANE_KEEP_NOTHING);
}

static void test_a_repeat_in_a_well_read_stretch_brings_all_of_it(void **state UNUSED)
{
    assert_int_equal(carry(12, PIECE, LANE_MAX_BYTES, true), LANE_KEEP_NOTHING);
    assert_int_equal(carry(12, LANE_STRETCH_BYTES - 1, 1, false), LANE_KEEP_STRETCH);
}

static void test_a_repeat_from_the_device_makes_the_next_few_eager(void **state UNUSED)
{
    carry(12, 0, PIECE, true);
    assert_int_equal(carry(12, 0, PIECE, true), LANE_KEEP_READ);
    unsigned kept = 0;
    for (unsigned i = 1; i < 100; i++)
        kept += carry(12, i * MIB, PIECE, true) == LANE_KEEP_READ;
    assert_int_equal(kept, 16);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_only_a_repeat_is_kept, forget),
        cmocka_unit_test_setup(test_a_repeat_in_a_well_read_stretch_brings_all_of_it, forget),
        cmocka_unit_test_setup(test_a_repeat_from_the_device_makes_the_next_few_eager, forget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
