#include "lbio_uring/device.h"

#include "lbio_uring/lbio.h"
#include "lbio_uring/overlay.h"

#include <sys/file.h>
#include <unistd.h>

/* Short, since some back ends hold up their worker meanwhile. */
#define MAX_DISCARD_BYTES (64 * MIB)

struct device *device_create(struct sched *sched, const char *path)
{
    struct device *device = must_zalloc(sizeof(*device));
    device->sched = sched;
    device->path = must_strdup(path);
    device->fd = -1;
    device->lba_bytes = 512;
    device->max_request_bytes = MIB;
    device->max_segments = UINT32_MAX;
    device->has_volatile_cache = true;
    device->queues = lbio_queues_create(sched->config.workers);
    return device;
}

void device_close(struct device *device)
{
    if (device->backend && device->backend->close)
        device->backend->close(device);
    if (device->fd >= 0)
        close(device->fd);
    for (unsigned i = 0; i < device->claim_count; i++) {
        /* An inherited descriptor would keep its lock for as long as its giver has it. */
        flock(device->claim_fds[i], LOCK_UN);
        close(device->claim_fds[i]);
    }
    overlay_destroy(device->overlay);
    free(device->queues);
    free(device->path);
    free(device);
}

static int register_on_ring(struct ring *ring, void *argument)
{
    struct device *device = argument;
    size_t count = div_round_up(device->fixed_bytes, FIXED_BUFFER_BYTES);
    struct iovec *pieces = must_alloc(count * sizeof(*pieces));
    for (size_t i = 0; i < count; i++) {
        size_t offset = i * FIXED_BUFFER_BYTES;
        pieces[i].iov_base = device->fixed_base + offset;
        pieces[i].iov_len = min_u64(FIXED_BUFFER_BYTES, device->fixed_bytes - offset);
    }
    int err = io_uring_register_buffers(&ring->uring, pieces, count);
    free(pieces);
    return err;
}

static int unregister_on_ring(struct ring *ring, void *argument UNUSED)
{
    /* This fails where none were registered, and the other rings must still have their turn. */
    io_uring_unregister_buffers(&ring->uring);
    return 0;
}

void device_register_memory(struct device *device, void *base, size_t bytes)
{
    if (!device->backend->uses_ring)
        return;
    device->fixed_base = base;
    device->fixed_bytes = bytes;
    if (sched_each_ring(device->sched, register_on_ring, device) == 0)
        device->use_fixed_buffers = true;
    else
        device_unregister_memory(device);
}

void device_unregister_memory(struct device *device)
{
    if (!device->fixed_base)
        return;
    device->use_fixed_buffers = false;
    sched_each_ring(device->sched, unregister_on_ring, NULL);
    device->fixed_base = NULL;
}

static int transfer(struct device *device, enum io_op op, uint64_t offset, const void *buffer,
                    size_t bytes)
{
    struct io_batch batch;
    io_batch_begin(&batch, device, op);
    io_batch_add(&batch, offset, buffer, bytes);
    return io_batch_wait(&batch);
}

int device_read(struct device *device, uint64_t offset, void *buffer, size_t bytes)
{
    return transfer(device, IO_READ, offset, buffer, bytes);
}

int device_write_fua(struct device *device, uint64_t offset, const void *buffer, size_t bytes)
{
    return transfer(device, IO_WRITE_FUA, offset, buffer, bytes);
}

int device_discard(struct device *device, uint64_t offset, uint64_t bytes)
{
    int err = 0;
    for (uint64_t done = 0; !err && done < bytes; done += MAX_DISCARD_BYTES)
        err = lbio_discard(device, offset + done, min_u64(bytes - done, MAX_DISCARD_BYTES));
    return device->can_discard ? err : -EOPNOTSUPP;
}

uint64_t device_flush_ticket(struct device *device)
{
    return device->flushes_started + 1;
}

bool device_is_flushed(struct device *device, uint64_t ticket)
{
    pthread_mutex_lock(&device->flush_mutex);
    bool is_done = device->flushes_done >= ticket && !device->flush_error;
    pthread_mutex_unlock(&device->flush_mutex);
    return is_done || !device->has_volatile_cache;
}

int device_flush_through(struct device *device, uint64_t ticket)
{
    if (!device->has_volatile_cache || device->read_only)
        return 0;
    pthread_mutex_lock(&device->flush_mutex);
    while (device->flushes_done < ticket && !device->flush_error) {
        if (device->flushes_started > device->flushes_done) {
            waitq_wait(&device->flush_ended, &device->flush_mutex, "another's flush");
            continue;
        }
        device->flushes_started++;
        pthread_mutex_unlock(&device->flush_mutex);
        int err = lbio_flush(device);
        pthread_mutex_lock(&device->flush_mutex);
        device->flush_error = err;
        device->flushes_done++;
        waitq_wake_all(&device->flush_ended);
    }
    int err = device->flush_error;
    pthread_mutex_unlock(&device->flush_mutex);
    return err;
}

int device_flush(struct device *device)
{
    return device_flush_through(device, device_flush_ticket(device));
}
