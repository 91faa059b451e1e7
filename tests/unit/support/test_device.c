#include "test_device.h"

#include "base/counters.h"
#include "format/jbd2.h"

#include <bsd/sys/endian.h>

enum {
    MAX_DELAY_TURNS = 6
};

/* The back end is given only the device, so the two lie side by side. */
struct test_backend {
    struct backend backend;
    struct test_device drive;
};

static struct test_device *drive_of(const struct device *device)
{
    return &((struct test_backend *)device->backend)->drive;
}

bool is_any(const struct command *command UNUSED)
{
    return true;
}

bool is_read(const struct command *command)
{
    return command->op == IO_READ;
}

bool is_write(const struct command *command)
{
    return command->op == IO_WRITE || command->op == IO_WRITE_FUA;
}

bool is_flush(const struct command *command)
{
    return command->op == IO_FLUSH;
}

static bool writes_log_block(const struct command *command, enum jbd2_block_type type)
{
    return is_write(command) && be32dec(command->data) == JBD2_MAGIC &&
           be32dec(command->data + 4) == type;
}

bool is_descriptor_write(const struct command *command)
{
    return writes_log_block(command, JBD2_DESCRIPTOR);
}

bool is_commit_write(const struct command *command)
{
    return writes_log_block(command, JBD2_COMMIT);
}

static void transfer(struct command *command)
{
    const struct lbio *request = command->request;
    uint8_t *medium = command->drive->medium + command->offset;
    size_t at = 0;
    for (unsigned i = 0; i < request->vector_count; at += request->vectors[i++].iov_len) {
        const struct iovec *vector = &request->vectors[i];
        if (is_read(command)) {
            memcpy(vector->iov_base, medium + at, vector->iov_len);
        } else {
            ASSERT(memcmp(command->data + at, vector->iov_base, vector->iov_len) == 0);
            memcpy(medium + at, vector->iov_base, vector->iov_len);
        }
    }
}

static void execute(void *argument)
{
    struct command *command = argument;
    struct test_device *drive = command->drive;
    pthread_mutex_lock(&drive->mutex);
    /* Mostly quick, and now and then slow enough to be overtaken by a whole commit. */
    unsigned turns = rand_r(&drive->random_state) % MAX_DELAY_TURNS;
    if (rand_r(&drive->random_state) % 16 == 0)
        turns *= 16;
    pthread_mutex_unlock(&drive->mutex);
    while (turns-- > 0)
        fiber_yield();
    while (drive->holds && drive->holds(command))
        fiber_yield();

    pthread_mutex_lock(&drive->mutex);
    command->has_failed = drive->fails && drive->fails(command);
    if (!command->has_failed)
        transfer(command);
    command->done_at = ++drive->clock;
    TAILQ_REMOVE(&drive->in_flight, command, in_flight_link);
    pthread_mutex_unlock(&drive->mutex);
    lbio_complete(command->request, command->has_failed ? -EIO : 0);
}

static bool overlap(const struct command *a, const struct command *b)
{
    return a->offset < b->offset + b->bytes && b->offset < a->offset + a->bytes;
}

static void start(struct lbio *request)
{
    struct test_device *drive = drive_of(request->device);
    struct command *command = must_alloc(sizeof(*command));
    *command = (struct command){
        .op = request->op,
        .offset = request->offset,
        .bytes = request->bytes,
        .sent_at = NEVER,
        .done_at = NEVER,
        .is_for_log_device = request->device != drive->device,
        .request = request,
        .drive = drive,
        .worker = worker_self(),
    };
    if (is_write(command)) {
        uint8_t *at = command->data = must_alloc(command->bytes);
        for (unsigned i = 0; i < request->vector_count; i++)
            at = mempcpy(at, request->vectors[i].iov_base, request->vectors[i].iov_len);
    }
    pthread_mutex_lock(&drive->mutex);
    struct command *other;
    TAILQ_FOREACH (other, &drive->in_flight, in_flight_link)
        drive->has_seen_racing_writes |=
            is_write(command) && is_write(other) && overlap(command, other);
    TAILQ_INSERT_TAIL(&drive->in_flight, command, in_flight_link);
    pthread_mutex_unlock(&drive->mutex);
}

/* A command leaves only here, as it does only with the system call on a real ring. */
static void unplug(struct device *device)
{
    struct test_device *drive = drive_of(device);
    pthread_mutex_lock(&drive->mutex);
    struct command *command;
    TAILQ_FOREACH (command, &drive->in_flight, in_flight_link) {
        if (command->sent_at != NEVER || command->worker != worker_self())
            continue;
        command->sent_at = ++drive->clock;
        command->pages_indexed = counter_total(COUNTER_lazy_inserts);
        command->pool_refills = counter_total(COUNTER_pool_refills);
        drive->trace =
            grow_array(drive->trace, &drive->capacity, drive->count + 1, sizeof(command));
        drive->trace[drive->count++] = command;
        fiber_spawn(command->worker, "the drive", execute, command);
    }
    pthread_mutex_unlock(&drive->mutex);
}

struct test_device *test_device_create(struct sched *sched, uint8_t *medium, size_t bytes,
                                       unsigned seed)
{
    struct test_backend *both = must_zalloc(sizeof(*both));
    both->backend = (struct backend){.name = "test", .start = start, .unplug = unplug};
    struct test_device *drive = &both->drive;
    drive->medium = medium;
    drive->random_state = seed;
    TAILQ_INIT(&drive->in_flight);
    drive->device = device_create(sched, "test drive");
    drive->device->backend = &both->backend;
    drive->device->size_bytes = bytes;
    return drive;
}

void test_device_add_log_device(struct test_device *drive)
{
    struct device *log = drive->device->log_device =
        device_create(drive->device->sched, "test log");
    log->backend = drive->device->backend;
    log->size_bytes = drive->device->size_bytes;
    log->has_volatile_cache = drive->device->has_volatile_cache;
    log->is_image = drive->device->is_image;
    log->volume_device = drive->device;
}

void test_device_destroy(struct test_device *drive)
{
    ASSERT(TAILQ_EMPTY(&drive->in_flight));
    if (drive->device->log_device)
        device_close(drive->device->log_device);
    device_close(drive->device);
    for (size_t i = 0; i < drive->count; i++) {
        free(drive->trace[i]->data);
        free(drive->trace[i]);
    }
    free(drive->trace);
    free(CONTAINER_OF(drive, struct test_backend, drive));
}

uint64_t test_device_tick(struct test_device *drive)
{
    pthread_mutex_lock(&drive->mutex);
    uint64_t now = ++drive->clock;
    pthread_mutex_unlock(&drive->mutex);
    return now;
}

struct command *test_device_find(struct test_device *drive, size_t from, command_filter *matches)
{
    for (size_t i = from; i < drive->count; i++)
        if (matches(drive->trace[i]))
            return drive->trace[i];
    return NULL;
}

size_t test_device_count(struct test_device *drive, size_t from, command_filter *matches)
{
    size_t count = 0;
    for (size_t i = from; i < drive->count; i++)
        count += matches(drive->trace[i]);
    return count;
}
