/* The ring transport's entries, with the test in the kernel's place. */
#include "fuse/server.h"
#include "support/task.h"
#include "support/unit.h"

/* In the kernel's struct fuse_uring_req_header. */
#define COMMIT_ID_AT 264

/* The entry that was last handed to the kernel. */
static struct io_uring_sqe *handed;
static struct ring_op *handed_op;

/* The build gives ring_prepare() another name, here and in the transport. */
struct io_uring_sqe *ring_prepare(struct ring *ring UNUSED, struct ring_op *op)
{
    static union {
        struct io_uring_sqe sqe;
        uint8_t room[128];
    } slot;
    handed_op = op;
    handed = &slot.sqe;
    return handed;
}

void server_dispatch(struct endpoint *endpoint UNUSED, uint8_t *message UNUSED, size_t bytes UNUSED,
                     struct ring_entry *entry UNUSED)
{
    abort();
}

bool endpoint_has_room(const struct endpoint *endpoint UNUSED)
{
    return true;
}

size_t protocol_reply_bytes(const uint8_t *message UNUSED)
{
    return 0;
}

static void test_a_queue_never_runs_dry_however_often_its_entry_fails(void **state UNUSED)
{
    struct options options = {.sched.workers = 1};
    struct server server = {.options = &options, .uses_ring = true, .ring_queues = 1};
    struct endpoint endpoint = {.server = &server, .worker = worker_self()};
    ring_transport_start(&endpoint);
    for (int failures = 0; failures < 2 * RING_SLOTS; failures++) {
        struct ring_op *op = handed_op;
        assert_non_null(op);
        const struct iovec *buffers = (const struct iovec *)(uintptr_t)handed->addr;
        ((uint8_t *)buffers[0].iov_base)[COMMIT_ID_AT] = 1;
        handed_op = NULL;
        op->done(op, -ENOENT);
    }
    assert_true(server.uses_ring);
    ring_transport_destroy(endpoint.ring);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_queue_never_runs_dry_however_often_its_entry_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
