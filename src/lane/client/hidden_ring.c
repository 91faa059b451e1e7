#include "hidden_ring.h"

#include <sys/mman.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SQE_BYTES 128
#define CQE_BYTES 32
/* Not DEFER_TASKRUN, under which a recall would wait for this thread's next read. */
#define SETUP_FLAGS                                                                                \
    (IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN | IORING_SETUP_SQE128 | IORING_SETUP_CQE32)
/* Of Linux 6.5, and newer than Debian 12's headers. */
#define SETUP_NO_MMAP (1U << 14)
#define SETUP_REGISTERED_FD_ONLY (1U << 15)
#define REGISTER_USE_REGISTERED_RING (1U << 31)

/* How io_uring_register() is to find the ring. */
struct ring_name {
    int number;
    unsigned flags;
};

static long call_register(struct ring_name name, unsigned request, void *argument, unsigned count)
{
    return syscall(SYS_io_uring_register, name.number, request | name.flags, argument, count);
}

/* A child's copy of the mapping would keep the ring, and so the source. */
static uint8_t *map_page(int flags, int fd, off_t offset)
{
    void *page = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, flags, fd, offset);
    if (page == MAP_FAILED)
        return NULL;
    madvise(page, getpagesize(), MADV_DONTFORK);
    return page;
}

void hidden_ring_unmap(struct hidden_ring *ring)
{
    if (ring->indexes)
        munmap(ring->indexes, getpagesize());
    if (ring->entries)
        munmap(ring->entries, getpagesize());
}

static _Atomic unsigned *index_at(const struct hidden_ring *ring, uint32_t offset)
{
    return (_Atomic unsigned *)(ring->indexes + offset);
}

static bool equip(struct hidden_ring *ring, struct ring_name name, unsigned files,
                  struct iovec fixed_buffer)
{
    struct io_uring_rsrc_register table = {.nr = files, .flags = IORING_RSRC_REGISTER_SPARSE};
    if (call_register(name, IORING_REGISTER_FILES2, &table, sizeof(table)) != 0)
        return false;
    ring->has_fixed_buffer = fixed_buffer.iov_len > 0 &&
                             call_register(name, IORING_REGISTER_BUFFERS, &fixed_buffer, 1) == 0;
    struct io_uring_probe probe = {0};
    call_register(name, IORING_REGISTER_PROBE, &probe, 0);
    ring->is_linux_6_7 = probe.last_op >= OP_FUTEX_WAIT;
    for (unsigned slot = 0; slot < RING_ENTRIES; slot++)
        index_at(ring, ring->layout.sq_off.array)[slot] = slot;
    return true;
}

/* Every kernel has this way, but another thread could see the descriptor. */
static bool open_by_descriptor(struct hidden_ring *ring, unsigned files, struct iovec fixed_buffer)
{
    ring->layout.flags = SETUP_FLAGS;
    int fd = syscall(SYS_io_uring_setup, RING_ENTRIES, &ring->layout);
    if (fd < 0)
        return false;
    ring->indexes = map_page(MAP_SHARED, fd, IORING_OFF_SQ_RING);
    ring->entries = map_page(MAP_SHARED, fd, IORING_OFF_SQES);
    struct ring_name name = {fd, 0};
    struct io_uring_rsrc_update place = {.offset = UINT32_MAX, .data = fd};
    bool is_open = ring->indexes && ring->entries && equip(ring, name, files, fixed_buffer) &&
                   call_register(name, IORING_REGISTER_RING_FDS, &place, 1) == 1;
    ring->number = place.offset;
    close_own(fd);
    return is_open;
}

/* `user_addr` ends each set of offsets. Older headers have another name for it. */
static void give_memory(void *offsets, size_t bytes, const uint8_t *page)
{
    uint64_t address = (uintptr_t)page;
    memcpy((uint8_t *)offsets + bytes - sizeof(address), &address, sizeof(address));
}

static bool open_by_number(struct hidden_ring *ring, unsigned files, struct iovec fixed_buffer)
{
    struct io_uring_params *layout = &ring->layout;
    ring->indexes = map_page(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ring->entries = map_page(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    layout->flags = SETUP_FLAGS | SETUP_NO_MMAP | SETUP_REGISTERED_FD_ONLY;
    give_memory(&layout->cq_off, sizeof(layout->cq_off), ring->indexes);
    give_memory(&layout->sq_off, sizeof(layout->sq_off), ring->entries);
    int number =
        ring->indexes && ring->entries ? syscall(SYS_io_uring_setup, RING_ENTRIES, layout) : -1;
    if (number < 0)
        return false;
    ring->number = number;
    struct ring_name name = {number, REGISTER_USE_REGISTERED_RING};
    if (equip(ring, name, files, fixed_buffer))
        return true;
    call_register(name, IORING_UNREGISTER_RING_FDS,
                  &(struct io_uring_rsrc_update){.offset = number}, 1);
    return false;
}

bool hidden_ring_open(struct hidden_ring *ring, unsigned files, struct iovec fixed_buffer)
{
    *ring = (struct hidden_ring){0};
    if ((__libc_single_threaded ? open_by_descriptor : open_by_number)(ring, files, fixed_buffer))
        return true;
    hidden_ring_unmap(ring);
    *ring = (struct hidden_ring){0};
    return false;
}

static struct io_uring_sqe *entry_at(const struct hidden_ring *ring, unsigned index)
{
    return (struct io_uring_sqe *)(ring->entries + index % RING_ENTRIES * SQE_BYTES);
}

struct io_uring_sqe *hidden_ring_prepare(struct hidden_ring *ring)
{
    return memset(entry_at(ring, ring->prepared_tail++), 0, SQE_BYTES);
}

static unsigned unsubmitted(const struct hidden_ring *ring)
{
    return ring->prepared_tail - *index_at(ring, ring->layout.sq_off.head);
}

bool hidden_ring_is_submitted(const struct hidden_ring *ring)
{
    return unsubmitted(ring) == 0;
}

void hidden_ring_enter(struct hidden_ring *ring, unsigned waits_for)
{
    atomic_store_explicit(index_at(ring, ring->layout.sq_off.tail), ring->prepared_tail,
                          memory_order_release);
    unsigned flags = IORING_ENTER_REGISTERED_RING | (waits_for ? IORING_ENTER_GETEVENTS : 0);
    syscall(SYS_io_uring_enter, ring->number, unsubmitted(ring), waits_for, flags, NULL, 0L);
}

const struct io_uring_sqe *hidden_ring_take_back(struct hidden_ring *ring)
{
    return hidden_ring_is_submitted(ring) ? NULL : entry_at(ring, --ring->prepared_tail);
}

bool hidden_ring_reap(struct hidden_ring *ring, uint64_t *tag, int *result)
{
    const struct io_cqring_offsets *offsets = &ring->layout.cq_off;
    unsigned head = *index_at(ring, offsets->head);
    if (head == *index_at(ring, offsets->tail))
        return false;
    unsigned slot = head & (ring->layout.cq_entries - 1);
    const struct io_uring_cqe *cqe = (void *)(ring->indexes + offsets->cqes + slot * CQE_BYTES);
    *tag = cqe->user_data;
    *result = cqe->res;
    atomic_store_explicit(index_at(ring, offsets->head), head + 1, memory_order_release);
    return true;
}
