#include "file/in_flight.h"

#define MAX_IN_FLIGHT_BYTES (4 * MIB)
/* This bounds what an unmount's FLUSH has to do, which container runtimes give only a second. */
#define MAX_UNFLUSHED_BYTES (128 * MIB)
/* Less than this in a write's lifetime shows the drive's latency, and not its rate. */
#define LEAST_SAMPLE_BYTES MIB
#define ASSUMED_BYTES_PER_S (100 * MIB)

enum {
    /* A new sample counts for this part of the rate. */
    SAMPLE_SHARE = 8
};

struct write_job {
    struct io_batch batch;
    struct data_write write;
    uint64_t sequence;
    uint64_t submitted_ns;
    uint64_t ended_bytes_before;
    TAILQ_ENTRY(write_job) link;
    struct page *pages[];
};

/* A job ends on the worker that submitted it. */
struct job_queue {
    CACHE_ALIGNED pthread_mutex_t mutex;
    TAILQ_HEAD(, write_job) jobs;
    uint64_t next_sequence;
    struct waitq job_ended;
};

struct in_flight {
    struct job_queue *queues;
    _Atomic uint64_t submitted_bytes;
    _Atomic uint64_t ended_bytes;
    _Atomic uint64_t flush_ticket;  /* covers every write that has ended */
    _Atomic uint64_t flushed_bytes; /* of `ended_bytes`, those that need no such FLUSH */
    _Atomic uint64_t bytes_per_s;
    struct notifier progress;

    /*
     * Unreadable files, by number, since an inode may leave memory and be loaded again from its
     * buffer.
     */
    pthread_mutex_t unreadable_mutex;
    uint32_t *unreadable;
    size_t unreadable_count;
    size_t unreadable_capacity;
};

static const struct sched *sched_of(const struct file_table *files)
{
    return files->inodes.volume->device->sched;
}

void in_flight_start(struct file_table *files)
{
    struct in_flight *in_flight = files->in_flight = must_zalloc(sizeof(*in_flight));
    in_flight->bytes_per_s = ASSUMED_BYTES_PER_S;
    in_flight->queues = sched_alloc_per_worker(sched_of(files), sizeof(struct job_queue));
    for (unsigned i = 0; i < sched_of(files)->config.workers; i++)
        TAILQ_INIT(&in_flight->queues[i].jobs);
}

void in_flight_stop(struct file_table *files)
{
    in_flight_drain(files);
    free(files->in_flight->unreadable);
    free(files->in_flight->queues);
    free(files->in_flight);
    files->in_flight = NULL;
}

static bool is_unreadable_locked(const struct in_flight *in_flight, uint32_t ino)
{
    for (size_t i = 0; i < in_flight->unreadable_count; i++)
        if (in_flight->unreadable[i] == ino)
            return true;
    return false;
}

static void mark_unreadable(struct in_flight *in_flight, uint32_t ino)
{
    pthread_mutex_lock(&in_flight->unreadable_mutex);
    if (!is_unreadable_locked(in_flight, ino)) {
        in_flight->unreadable = grow_array(in_flight->unreadable, &in_flight->unreadable_capacity,
                                           in_flight->unreadable_count + 1, sizeof(ino));
        in_flight->unreadable[in_flight->unreadable_count++] = ino;
    }
    pthread_mutex_unlock(&in_flight->unreadable_mutex);
}

bool file_is_unreadable(const struct inode *inode)
{
    if (!files_of(inode)->has_lost_data || !inode->volume->journal)
        return false;
    struct in_flight *in_flight = files_of(inode)->in_flight;
    pthread_mutex_lock(&in_flight->unreadable_mutex);
    bool is_unreadable = is_unreadable_locked(in_flight, inode->ino);
    pthread_mutex_unlock(&in_flight->unreadable_mutex);
    return is_unreadable;
}

void in_flight_note_result(struct inode *inode, enum io_op op, int error)
{
    struct volume *volume = inode->volume;
    struct in_flight *in_flight = files_of(inode)->in_flight;
    if (error) {
        as_file(inode)->write_errors++;
        if (volume->aborts_on_data_error && volume->geometry.has_journal)
            journal_abort(volume->journal, "file data could not be written, under data_err=abort");
        files_of(inode)->has_lost_data = true;
        if (journal_is_aborted(volume->journal))
            mark_unreadable(in_flight, inode->ino);
    }
    if (op == IO_WRITE_FUA)
        return;
    uint64_t ticket = device_flush_ticket(volume->device);
    atomic_raise(&inode->flush_ticket, ticket);
    if (ticket > in_flight->flush_ticket)
        atomic_raise(&in_flight->flushed_bytes, in_flight->ended_bytes);
    atomic_raise(&in_flight->flush_ticket, ticket);
}

static void sample_rate(struct in_flight *in_flight, const struct write_job *job)
{
    uint64_t bytes = in_flight->ended_bytes - job->ended_bytes_before;
    if (bytes < LEAST_SAMPLE_BYTES)
        return;
    uint64_t elapsed_us = (monotonic_ns() - job->submitted_ns) / NS_PER_US + 1;
    uint64_t sample = bytes * (NS_PER_S / NS_PER_US) / elapsed_us;
    in_flight->bytes_per_s = (in_flight->bytes_per_s * (SAMPLE_SHARE - 1) + sample) / SAMPLE_SHARE;
}

static void job_done(struct io_batch *batch)
{
    struct write_job *job = CONTAINER_OF(batch, struct write_job, batch);
    const struct data_write *write = &job->write;
    struct volume *volume = write->inode->volume;
    struct in_flight *in_flight = files_of(write->inode)->in_flight;
    /* Committing would show whatever the blocks held before. */
    if (batch->error && write->is_exposed)
        journal_abort(volume->journal, "new file data could not be written");
    in_flight_note_result(write->inode, write->op, batch->error);

    /* The inode may be gone after this. */
    pages_end_writeback(volume->cache, job->pages, write->run.length, !batch->error);
    if (write->ordered_with)
        journal_data_done(volume->journal, write->ordered_with);
    in_flight->ended_bytes += (uint64_t)write->run.length << volume->geometry.block_shift;
    sample_rate(in_flight, job);
    notify_waiters(&in_flight->progress);

    /* The whole mount may be gone once the job has left its queue. */
    struct job_queue *queue = &in_flight->queues[worker_self()->index];
    pthread_mutex_lock(&queue->mutex);
    TAILQ_REMOVE(&queue->jobs, job, link);
    waitq_wake_all(&queue->job_ended);
    pthread_mutex_unlock(&queue->mutex);
    free(job);
}

static struct write_job *begin_job(const struct data_write *write)
{
    struct in_flight *in_flight = files_of(write->inode)->in_flight;
    struct write_job *job = must_alloc(sizeof(*job) + write->run.length * sizeof(*job->pages));
    *job = (struct write_job){.write = *write,
                              .submitted_ns = monotonic_ns(),
                              .ended_bytes_before = in_flight->ended_bytes};
    in_flight->submitted_bytes += (uint64_t)write->run.length
                                  << write->inode->volume->geometry.block_shift;
    struct job_queue *queue = &in_flight->queues[worker_self()->index];
    pthread_mutex_lock(&queue->mutex);
    job->sequence = queue->next_sequence++;
    TAILQ_INSERT_TAIL(&queue->jobs, job, link);
    pthread_mutex_unlock(&queue->mutex);
    return job;
}

/* Only the ends of a run are cut short, so that it stays one command. */
static void add_block(struct write_job *job, size_t i)
{
    const struct data_write *write = &job->write;
    const struct volume *volume = write->inode->volume;
    const struct page *page = job->pages[i];
    uint32_t block_bytes = volume->geometry.block_bytes;
    uint32_t unit = min_u64(volume->device->physical_sector_bytes, block_bytes);
    uint32_t from = 0;
    uint32_t to = block_bytes;
    if (write->is_overwrite && i == 0)
        from = page->first_changed * SECTOR_BYTES / unit * unit;
    if (write->is_overwrite && i == write->run.length - 1)
        to = round_up((uint64_t)page->end_changed * SECTOR_BYTES, unit);
    io_batch_add(&job->batch, (write->run.pblk + i) * block_bytes + from, page->data + from,
                 to - from);
}

void in_flight_submit(const struct data_write *write)
{
    struct inode *inode = write->inode;
    struct volume *volume = inode->volume;
    const struct extent *run = &write->run;
    struct write_job *job = begin_job(write);
    pages_begin_writeback(volume->cache, &inode->pages, run->lblk, run->length, job->pages);

    struct reservation reserved = {0};
    io_batch_begin(&job->batch, volume->device, write->op);
    job->batch.error = write->error;
    for (size_t i = 0; i < run->length; i++) {
        reservation_add_page(&reserved, job->pages[i]);
        if (!write->error)
            add_block(job, i);
    }
    io_batch_detach(&job->batch, job_done);
    file_release_space(inode, reserved);
}

void in_flight_wait_for_room(struct file_table *files)
{
    struct in_flight *in_flight = files->in_flight;
    struct volume *volume = files->inodes.volume;
    /* Later writes do not count, or other fibers could keep the queue full for ever. */
    uint64_t submitted = in_flight->submitted_bytes;
    WAIT_UNTIL(&in_flight->progress, in_flight->ended_bytes + MAX_IN_FLIGHT_BYTES > submitted,
               "writes in flight");
    journal_check_source(volume->journal);
    if (in_flight->ended_bytes > in_flight->flushed_bytes + MAX_UNFLUSHED_BYTES)
        in_flight_flush(volume, in_flight->flush_ticket);
}

uint64_t in_flight_drain(struct file_table *files)
{
    for (unsigned i = 0; i < sched_of(files)->config.workers; i++) {
        struct job_queue *queue = &files->in_flight->queues[i];
        pthread_mutex_lock(&queue->mutex);
        uint64_t limit = queue->next_sequence;
        while (!TAILQ_EMPTY(&queue->jobs) && TAILQ_FIRST(&queue->jobs)->sequence < limit)
            waitq_wait(&queue->job_ended, &queue->mutex, "writes in flight");
        pthread_mutex_unlock(&queue->mutex);
    }
    return files->in_flight->flush_ticket;
}

int in_flight_flush(struct volume *volume, uint64_t ticket)
{
    int err = device_flush_through(volume->device, ticket);
    if (err)
        journal_abort(volume->journal, "a flush failed");
    return err;
}

uint64_t in_flight_bytes_per_s(const struct file_table *files)
{
    return files->in_flight->bytes_per_s;
}

struct notifier *in_flight_progress(const struct file_table *files)
{
    return &files->in_flight->progress;
}
