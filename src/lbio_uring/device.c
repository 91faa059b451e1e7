#include "lbio_uring/device.h"

#include "lbio_uring/lbio.h"
#include "lbio_uring/overlay.h"

#include <unistd.h>

struct device *device_create(struct sched *sched, const char *path)
{
    struct device *device = must_zalloc(sizeof(*device));
    device->sched = sched;
    device->volume_device = device;
    device->path = must_strdup(path);
    device->fd = -1;
    device->lba_bytes = device->physical_sector_bytes = 512;
    device->max_request_bytes = MIB;
    device->max_segments = UINT32_MAX;
    device->max_discard_bytes = MAX_DISCARD_BYTES;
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
    overlay_destroy(device->overlay);
    free(device->queues);
    free(device->path);
    free(device->block_path);
    free(device);
}

void device_drop_overlay(struct device *device)
{
    struct overlay *overlay = atomic_exchange(&device->overlay, NULL);
    while (device->overlaid_reads > 0)
        fiber_sleep(NS_PER_MS);
    overlay_destroy(overlay);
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

int device_read_stored(struct device *device, uint64_t offset, void *buffer, size_t bytes)
{
    struct io_batch batch;
    io_batch_begin(&batch, device, IO_READ);
    batch.skips_overlay = true;
    io_batch_add(&batch, offset, buffer, bytes);
    return io_batch_wait(&batch);
}

int device_write_fua(struct device *device, uint64_t offset, const void *buffer, size_t bytes)
{
    return transfer(device, IO_WRITE_FUA, offset, buffer, bytes);
}

int device_discard(struct device *device, uint64_t offset, uint64_t bytes)
{
    int err = 0;
    for (uint64_t done = 0, piece; !err && done < bytes && device->can_discard; done += piece) {
        piece = min_u64(bytes - done, device->max_discard_bytes);
        err = lbio_discard(device, offset + done, piece);
    }
    return device->can_discard ? err : -EOPNOTSUPP;
}

int device_zero(struct device *device, uint64_t offset, uint64_t bytes)
{
    int err = device->is_image ? device_discard(device, offset, bytes) : -EOPNOTSUPP;
    if (err != -EOPNOTSUPP)
        return err;
    size_t most = min_u64(bytes, MIB);
    void *zeros = memset(must_alloc_aligned(SEGMENT_BYTES, most), 0, most);
    err = 0;
    for (uint64_t done = 0; !err && done < bytes; done += most)
        err = transfer(device, IO_WRITE, offset + done, zeros, min_u64(bytes - done, most));
    free(zeros);
    return err;
}

uint64_t device_flush_ticket(struct device *device)
{
    return device->flushes_started + 1;
}

bool device_is_flushed(struct device *device, uint64_t ticket)
{
    return (device->flushes_done >= ticket && !device->flush_error) || !device->has_volatile_cache;
}

static void wait_for_flush(struct device *device)
{
    waitq_wait(&device->flush_ended, &device->flush_mutex, "another's flush");
}

static void begin_flush_and_unlock(struct device *device)
{
    device->is_flushing = true;
    pthread_mutex_unlock(&device->flush_mutex);
}

static void lock_and_end_flush(struct device *device, int result)
{
    pthread_mutex_lock(&device->flush_mutex);
    if (result)
        device->flush_error = result;
    device->is_flushing = false;
    waitq_wake_all(&device->flush_ended);
}

int device_flush_through(struct device *device, uint64_t ticket)
{
    if (!device->has_volatile_cache || device->read_only)
        return 0;
    pthread_mutex_lock(&device->flush_mutex);
    while (device->flushes_done < ticket && !device->flush_error) {
        if (device->is_flushing) {
            wait_for_flush(device);
            continue;
        }
        device->flushes_started++;
        begin_flush_and_unlock(device);
        lock_and_end_flush(device, lbio_flush(device));
        device->flushes_done++;
    }
    int err = device->flush_error;
    pthread_mutex_unlock(&device->flush_mutex);
    return err;
}

int device_flush_ranges(struct device *device, const struct byte_range *ranges, size_t count)
{
    pthread_mutex_lock(&device->flush_mutex);
    while (device->is_flushing)
        wait_for_flush(device);
    begin_flush_and_unlock(device);
    lock_and_end_flush(device, lbio_flush_ranges(device, ranges, count));
    int err = device->flush_error;
    pthread_mutex_unlock(&device->flush_mutex);
    return err;
}

int device_flush(struct device *device)
{
    return device_flush_through(device, device_flush_ticket(device));
}
