#include "drive.h"

#include "lbio_uring/lbio.h"

#define CHUNK_BYTES (4 * KIB)
/* After the volume, as in a partition that is larger: the block layer does not guard this. */
#define SLACK_BYTES MIB

static struct medium {
    const struct base *base;
    uint8_t *bytes;
    bool *is_changed; /* for each chunk */
} media[BASE_COUNT], *loaded;

static uint64_t writable_end;

static size_t medium_bytes(void)
{
    return loaded->base->image.size + SLACK_BYTES;
}

void drive_load(const struct base *base)
{
    for (loaded = media; loaded->base && loaded->base != base;)
        loaded++;
    if (!loaded->base) {
        loaded->base = base;
        loaded->bytes = memcpy(must_zalloc(medium_bytes()), base->image.bytes, base->image.size);
        loaded->is_changed = must_zalloc(medium_bytes() / CHUNK_BYTES);
    }
    for (size_t at = 0; at < medium_bytes(); at += CHUNK_BYTES) {
        if (!loaded->is_changed[at / CHUNK_BYTES])
            continue;
        loaded->is_changed[at / CHUNK_BYTES] = false;
        if (at < base->image.size)
            memcpy(loaded->bytes + at, base->image.bytes + at, CHUNK_BYTES);
        else
            memset(loaded->bytes + at, 0, CHUNK_BYTES);
    }
    writable_end = 0;
}

uint8_t *drive_edit(size_t at, size_t bytes)
{
    ASSERT(at + bytes <= medium_bytes());
    for (size_t chunk = at / CHUNK_BYTES; chunk * CHUNK_BYTES < at + bytes; chunk++)
        loaded->is_changed[chunk] = true;
    return loaded->bytes + at;
}

void drive_allow_writes(uint64_t end)
{
    writable_end = end;
}

static size_t place_in_journal_file(size_t offset)
{
    const struct base *base = loaded->base;
    size_t block_bytes = base->geometry.block_bytes;
    uint32_t position = offset / block_bytes;
    return base_file_block(base, EXT2_JOURNAL_INO, position - (position > 0)) - base->image.bytes +
           offset % block_bytes;
}

static void start(struct lbio *request)
{
    const struct device *device = request->device;
    bool is_log = device != device->volume_device;
    ASSERT(request->op == IO_READ || is_log || request->offset + request->bytes <= writable_end);
    size_t at = is_log ? place_in_journal_file(request->offset) : request->offset;
    for (unsigned i = 0; i < request->vector_count; at += request->vectors[i++].iov_len) {
        const struct iovec *vector = &request->vectors[i];
        if (request->op == IO_READ)
            memcpy(vector->iov_base, loaded->bytes + at, vector->iov_len);
        else
            memcpy(drive_edit(at, vector->iov_len), vector->iov_base, vector->iov_len);
    }
    lbio_complete(request, 0);
}

struct device *drive_open(struct sched *sched, bool read_only)
{
    static const struct backend backend = {.name = "fuzz", .start = start};
    struct device *device = device_create(sched, loaded->base->name);
    device->backend = &backend;
    device->size_bytes = medium_bytes();
    device->read_only = read_only;
    return device;
}

void drive_add_log_device(struct device *device)
{
    struct device *log = device->log_device = drive_open(device->sched, device->read_only);
    log->volume_device = device;
    log->max_request_bytes = loaded->base->geometry.block_bytes;
    log->size_bytes = (uint64_t)LOG_DEVICE_BLOCKS * log->max_request_bytes;
}
