/*
 * Registered buffers. Registering pins memory and so makes it resident, which is why each ring
 * registers a slab only when it first sends I/O from there.
 */
#include "lbio_uring/lbio.h"

#include <sys/mman.h>

/* A huge page. */
#define SMALLEST_SLAB_BYTES (2 * MIB)

/* Pinning a part only would use up the user's limit, which other programs' rings need too. */
static bool may_pin(size_t bytes)
{
    void *probe = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return probe != MAP_FAILED && munmap(probe, bytes) == 0;
}

static int open_slots(struct ring *ring, void *argument UNUSED)
{
    memset(ring->has_buffer, 0, sizeof(ring->has_buffer));
    ring->refuses_buffers = false;
    return io_uring_register_buffers_sparse(&ring->uring, RING_BUFFER_SLOTS);
}

static int close_slots(struct ring *ring, void *argument UNUSED)
{
    /* This fails where none were opened, and the other rings must still have their turn. */
    io_uring_unregister_buffers(&ring->uring);
    return 0;
}

void device_register_memory(struct device *device, void *base, size_t bytes)
{
    if (!device->backend->uses_ring || !may_pin(bytes))
        return;
    device->fixed_base = base;
    device->fixed_bytes = bytes;
    device->fixed_slab_bytes =
        round_up(div_round_up(bytes, RING_BUFFER_SLOTS), SMALLEST_SLAB_BYTES);
    if (sched_each_ring(device->sched, open_slots, NULL) == 0)
        device->use_fixed_buffers = true;
    else
        device_unregister_memory(device);
}

void device_unregister_memory(struct device *device)
{
    if (!device->fixed_base)
        return;
    device->use_fixed_buffers = false;
    sched_each_ring(device->sched, close_slots, NULL);
    device->fixed_base = NULL;
}

static void register_slab(const struct device *device, struct ring *ring, unsigned slot)
{
    size_t offset = slot * device->fixed_slab_bytes;
    struct iovec slab = {device->fixed_base + offset,
                         min_u64(device->fixed_slab_bytes, device->fixed_bytes - offset)};
    ring->has_buffer[slot] =
        io_uring_register_buffers_update_tag(&ring->uring, slot, &slab, NULL, 1) == 1;
    ring->refuses_buffers = !ring->has_buffer[slot];
}

int lbio_fixed_buffer(const struct lbio *request)
{
    const struct device *device = request->device;
    if (!device->use_fixed_buffers || request->vector_count != 1)
        return -1;
    uintptr_t first = (uintptr_t)request->vectors[0].iov_base - (uintptr_t)device->fixed_base;
    uintptr_t last = first + request->bytes - 1;
    if (first >= device->fixed_bytes || last >= device->fixed_bytes ||
        first / device->fixed_slab_bytes != last / device->fixed_slab_bytes)
        return -1;
    unsigned slot = first / device->fixed_slab_bytes;
    struct ring *ring = request->ring;
    if (!ring->has_buffer[slot] && !ring->refuses_buffers)
        register_slab(device, ring, slot);
    return ring->has_buffer[slot] ? (int)slot : -1;
}
