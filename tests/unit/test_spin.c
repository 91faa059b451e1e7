/* When a worker may spin, on a clock of the test's own. */
#include "sched/spin.h"
#include "support/unit.h"

#define SLICE_NS (3 * NS_PER_MS)

/* A worker that always wants to spin, beside a program that takes every CPU it is offered. */
static uint64_t stalled_ns_until(struct spin_governor *governor, uint64_t *now_ns, uint64_t end_ns)
{
    uint64_t stalled_ns = 0;
    for (; *now_ns < end_ns; *now_ns += 100 * NS_PER_US) {
        if (spin_is_allowed(governor, *now_ns)) {
            spin_note_yield(governor, *now_ns, *now_ns + SLICE_NS);
            *now_ns += SLICE_NS;
            stalled_ns += SLICE_NS;
        }
    }
    return stalled_ns;
}

static void test_yield_to_a_client_is_no_stall(void **state UNUSED)
{
    struct spin_governor governor = {0};
    spin_note_yield(&governor, NS_PER_S, NS_PER_S + 200 * NS_PER_US);
    assert_true(spin_is_allowed(&governor, NS_PER_S + 200 * NS_PER_US));
}

static void test_busy_machine_costs_few_stalls_and_is_soon_forgotten(void **state UNUSED)
{
    struct spin_governor governor = {0};
    uint64_t now_ns = 0;
    assert_in_range(stalled_ns_until(&governor, &now_ns, 10 * NS_PER_S), 1, 100 * NS_PER_MS);
    assert_true(spin_is_allowed(&governor, now_ns + NS_PER_S));

    now_ns += 2 * NS_PER_S;
    spin_note_yield(&governor, now_ns, now_ns + SLICE_NS);
    assert_true(spin_is_allowed(&governor, now_ns + 2 * SLICE_NS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_yield_to_a_client_is_no_stall),
        cmocka_unit_test(test_busy_machine_costs_few_stalls_and_is_soon_forgotten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
