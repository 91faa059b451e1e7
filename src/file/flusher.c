#include "file/flusher.h"

#include "sched/service.h"

/*
 * Container runtimes give an unmount only a second, so the drive must be able to write all dirty
 * data in half of one.
 */
#define DIRTY_SECONDS_DIVISOR 2
#define SMALLEST_DIRTY_LIMIT_BYTES (8 * MIB)
/* In place of a sequence number. */
#define NOW UINT64_MAX

struct flusher_queue {
    CACHE_ALIGNED pthread_mutex_t mutex;
    TAILQ_HEAD(, file_inode) inodes;
    uint64_t next_sequence;
    struct file_table *files;
    struct service service;
    CACHE_ALIGNED atomic_bool has_inodes;
    atomic_bool is_working;
};

static struct cache *cache_of(const struct file_table *files)
{
    return files->inodes.volume->cache;
}

static unsigned queue_count(const struct file_table *files)
{
    return cache_of(files)->device->sched->config.workers;
}

size_t flusher_dirty_limit(const struct file_table *files)
{
    const struct cache *cache = cache_of(files);
    uint64_t drive_bytes =
        max_u64(in_flight_bytes_per_s(files) / DIRTY_SECONDS_DIVISOR, SMALLEST_DIRTY_LIMIT_BYTES);
    return min_u64(cache->page_count * 3 / 8, drive_bytes / cache->page_bytes);
}

/* Background writeback begins at a third of the limit, and goes on down to a sixth. */
static bool should_begin(const struct file_table *files)
{
    return cache_of(files)->dirty_count > flusher_dirty_limit(files) / 3;
}

static bool should_go_on(const struct file_table *files)
{
    return cache_of(files)->dirty_count > flusher_dirty_limit(files) / 6;
}

static void wake_queues(const struct file_table *files)
{
    for (unsigned i = 0; i < queue_count(files); i++) {
        struct flusher_queue *queue = &files->flusher_queues[i];
        if (queue->has_inodes && !queue->is_working && !atomic_exchange(&queue->is_working, true))
            service_kick(&queue->service);
    }
}

static void enqueue_locked(struct flusher_queue *queue, struct file_inode *file)
{
    file->dirty_queue = queue;
    file->dirty_sequence = queue->next_sequence++;
    TAILQ_INSERT_TAIL(&queue->inodes, file, dirty_link);
    queue->has_inodes = true;
}

static void dequeue_locked(struct flusher_queue *queue, struct file_inode *file)
{
    TAILQ_REMOVE(&queue->inodes, file, dirty_link);
    file->dirty_queue = NULL;
    queue->has_inodes = !TAILQ_EMPTY(&queue->inodes);
}

void flusher_queue(struct inode *inode)
{
    ASSERT_INODE_EXCLUSIVE(inode);
    const struct file_table *files = files_of(inode);
    if (!as_file(inode)->dirty_queue) {
        /* The next worker's queue, so that this worker can go on taking the file's writes. */
        struct flusher_queue *queue =
            &files->flusher_queues[(worker_self()->index + 1) % queue_count(files)];
        inode_hold(inode);
        pthread_mutex_lock(&queue->mutex);
        enqueue_locked(queue, as_file(inode));
        pthread_mutex_unlock(&queue->mutex);
    }
    if (should_begin(files))
        wake_queues(files);
}

/* Files with much dirty data wait first, which leaves room for a small fsync's write. */
static bool find_room(struct inode *inode)
{
    const struct file_table *files = files_of(inode);
    const struct cache *cache = cache_of(files);
    size_t limit = flusher_dirty_limit(files);
    size_t small_pages = SMALL_SYNC_BYTES / cache->page_bytes;
    size_t unwritten = cache->dirty_count + cache->writeback_count;
    if (unwritten <= limit * 5 / 6 ||
        (unwritten <= limit && pages_survey(&inode->pages, small_pages + 1).pages <= small_pages))
        return true;
    wake_queues(files);
    return false;
}

void flusher_throttle(struct inode *inode)
{
    WAIT_UNTIL(in_flight_progress(files_of(inode)), find_room(inode), "dirty data to be written");
}

void flusher_discard(struct inode *inode)
{
    writeback_cancel(inode, 0, LBLK_END);
    struct flusher_queue *queue = as_file(inode)->dirty_queue;
    if (!queue)
        return;
    pthread_mutex_lock(&queue->mutex);
    dequeue_locked(queue, as_file(inode));
    pthread_mutex_unlock(&queue->mutex);
    inode_put(inode);
}

/*
 * An inode goes to the back only after all that it had is submitted. So once none is left from
 * before some moment, everything from before that moment is on its way.
 */
static void requeue_or_retire(struct flusher_queue *queue, struct file_inode *file,
                              uint64_t sequence)
{
    inode_lock_shared(&file->inode);
    bool is_dirty = writeback_is_needed(&file->inode);
    pthread_mutex_lock(&queue->mutex);
    /* Another fiber may have written the inode back as well, and been quicker. */
    bool is_ours = TAILQ_FIRST(&queue->inodes) == file && file->dirty_sequence == sequence;
    if (is_ours)
        dequeue_locked(queue, file);
    if (is_ours && is_dirty)
        enqueue_locked(queue, file);
    pthread_mutex_unlock(&queue->mutex);
    inode_unlock(&file->inode);
    if (is_ours && !is_dirty)
        inode_put(&file->inode);
}

/*
 * False if no inode was queued before `*since`. NOW there is replaced by the next sequence number.
 */
static bool write_oldest(struct flusher_queue *queue, uint64_t *since)
{
    pthread_mutex_lock(&queue->mutex);
    /* In one hold of the mutex, or an older sweep could requeue the first inode in between. */
    uint64_t limit = *since = min_u64(*since, queue->next_sequence);
    struct file_inode *file = TAILQ_FIRST(&queue->inodes);
    uint64_t sequence = file ? file->dirty_sequence : limit;
    if (sequence < limit)
        inode_hold(&file->inode);
    pthread_mutex_unlock(&queue->mutex);
    if (sequence >= limit)
        return false;

    fiber_yield();
    in_flight_wait_for_room(queue->files);
    writeback_range(&file->inode, 0, LBLK_END, WRITEBACK_ALL);
    requeue_or_retire(queue, file, sequence);
    inode_put(&file->inode);
    return true;
}

static void flusher_main(void *argument)
{
    struct flusher_queue *queue = argument;
    while (service_wait(&queue->service, NO_DEADLINE)) {
        queue->is_working = false;
        while (should_go_on(queue->files) && write_oldest(queue, &(uint64_t){NOW}))
            continue;
    }
}

int flusher_sync_all(struct file_table *files)
{
    for (unsigned i = 0; i < queue_count(files); i++) {
        uint64_t since = NOW;
        while (write_oldest(&files->flusher_queues[i], &since))
            continue;
    }
    uint64_t ticket = in_flight_drain(files);
    struct volume *volume = files->inodes.volume;
    int err = journal_commit_all(volume->journal);
    return err ? err : in_flight_flush(volume, ticket);
}

void flusher_start(struct file_table *files, struct data_policy policy)
{
    struct sched *sched = cache_of(files)->device->sched;
    files->policy = policy;
    in_flight_start(files);
    files->flusher_queues = sched_alloc_per_worker(sched, sizeof(struct flusher_queue));
    for (unsigned i = 0; i < queue_count(files); i++) {
        struct flusher_queue *queue = &files->flusher_queues[i];
        queue->files = files;
        TAILQ_INIT(&queue->inodes);
        service_start(&queue->service, &sched->workers[i], "the flusher", flusher_main, queue);
    }
}

void flusher_pause(struct file_table *files)
{
    for (unsigned i = 0; i < queue_count(files); i++)
        service_stop(&files->flusher_queues[i].service);
}

void flusher_stop(struct file_table *files)
{
    for (unsigned i = 0; i < queue_count(files); i++) {
        struct file_inode *file;
        while ((file = TAILQ_FIRST(&files->flusher_queues[i].inodes))) {
            inode_hold(&file->inode);
            inode_lock(&file->inode);
            flusher_discard(&file->inode);
            inode_unlock(&file->inode);
            inode_put(&file->inode);
        }
    }
    in_flight_stop(files);
    free(files->flusher_queues);
    files->flusher_queues = NULL;
}
