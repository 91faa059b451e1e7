/*
 * For the guest, on a slow drive with few tags: there the kernel defers commands, and reads them
 * from their submission slots later. Quick operations meanwhile turn the ring over many times.
 * It overwrites the drive, and exits 0 if every write arrived.
 */
#include "base/log.h"
#include "lbio_uring/lbio.h"
#include "source/source.h"
#include "support/task.h"

#define PAGE (4 * KIB)

enum {
    WRITES = 1024
};

static const char *path;
static _Alignas(PAGE) uint8_t pages[WRITES][PAGE];

/* With gaps, so that each is a command of its own. */
static int write_pages(void *device)
{
    struct io_batch batch;
    io_batch_begin(&batch, device, IO_WRITE);
    for (size_t i = 0; i < WRITES; i++)
        io_batch_add(&batch, 2 * i * PAGE, pages[i], PAGE);
    return io_batch_wait(&batch);
}

static bool nop_is_pending;

static void nop_done(struct ring_op *op UNUSED, int result UNUSED)
{
    nop_is_pending = false;
}

static int write_while_ring_turns(struct device *device)
{
    struct task writer;
    struct ring_op nop = {nop_done};
    task_start(&writer, worker_self(), write_pages, device);
    while (!writer.is_done) {
        nop_is_pending = true;
        io_uring_prep_nop(ring_prepare(&worker_self()->ring, &nop));
        while (nop_is_pending)
            fiber_yield();
    }
    return task_join(&writer);
}

static int run(void *sched)
{
    struct device *device;
    if (source_open(sched, path, &(struct source_options){.backend = BACKEND_NVME}, &device) != 0)
        return EXIT_FAILURE;
    unsigned state = random_u32();
    for (size_t i = 0; i < WRITES; i++)
        for (size_t at = 0; at < PAGE; at += 512)
            memcpy(&pages[i][at], &(int){rand_r(&state)}, sizeof(int));

    int err = write_while_ring_turns(device);
    unsigned lost = 0;
    for (size_t i = 0; !err && i < WRITES; i++) {
        static _Alignas(PAGE) uint8_t page[PAGE];
        err = device_read(device, 2 * i * PAGE, page, PAGE);
        lost += memcmp(page, pages[i], PAGE) != 0;
    }
    source_close(device);
    if (err || lost)
        return log_failure(EXIT_FAILURE, "%u of %d writes lost; I/O: %s", lost, WRITES,
                           strerror(-err));
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return log_failure(EXIT_FAILURE, "usage: nvme_slots /dev/ngXnY (which it overwrites)");
    path = argv[1];
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run);
}
