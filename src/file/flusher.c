#include "file/flusher.h"

#include "file/writeback.h"

/* These two bound what an unmount has to write, which container runtimes give only a second. */
#define LARGEST_COUNTED_CACHE_BYTES (128 * MIB)
#define MAX_UNFLUSHED_BYTES (128 * MIB)

static size_t unwritten_pages(const struct flusher *flusher)
{
    const struct cache *cache = flusher->volume->cache;
    return cache->dirty_count + cache->writeback_count;
}

static void enqueue_locked(struct flusher *flusher, struct inode *inode)
{
    inode->dirty_sequence = flusher->next_sequence++;
    TAILQ_INSERT_TAIL(&flusher->inodes, inode, dirty_link);
}

static void dequeue_locked(struct flusher *flusher, struct inode *inode)
{
    TAILQ_REMOVE(&flusher->inodes, inode, dirty_link);
    inode->dirty_sequence = 0;
}

static void wake(struct flusher *flusher)
{
    if (!flusher->is_working && !atomic_exchange(&flusher->is_working, true))
        chore_kick(&flusher->chore);
}

void flusher_queue(struct flusher *flusher, struct inode *inode)
{
    pthread_mutex_lock(&flusher->mutex);
    if (inode->dirty_sequence == 0) {
        inode_hold(inode);
        enqueue_locked(flusher, inode);
    }
    pthread_mutex_unlock(&flusher->mutex);
    if (flusher->volume->cache->dirty_count > flusher->background_pages)
        wake(flusher);
}

/* Those with a backlog of their own stop first, which leaves room for a small fsync's write. */
static bool must_throttle(const struct flusher *flusher, struct inode *inode)
{
    size_t unwritten = unwritten_pages(flusher);
    return unwritten > flusher->throttle_all_pages ||
           (unwritten > flusher->throttle_bulk_pages && file_has_backlog(inode));
}

void flusher_throttle(struct flusher *flusher, struct inode *inode)
{
    if (!must_throttle(flusher, inode))
        return;
    pthread_mutex_lock(&flusher->mutex);
    while (must_throttle(flusher, inode)) {
        wake(flusher);
        waitq_wait(&flusher->progress, &flusher->mutex, "dirty data to be written");
    }
    pthread_mutex_unlock(&flusher->mutex);
}

static bool has_backlog(const struct flusher *flusher)
{
    return flusher->volume->cache->dirty_count > flusher->background_pages / 2;
}

void flusher_write_behind(struct flusher *flusher, struct inode *inode)
{
    if (!pace_is_gentle(&flusher->pace) || !has_backlog(flusher))
        return;
    writeback_range(flusher, inode, 0, LBLK_END, WRITEBACK_DATA);
    /* The rest is other files', and would otherwise send every later write here. */
    if (has_backlog(flusher))
        wake(flusher);
}

void flusher_note_progress(struct flusher *flusher)
{
    pthread_mutex_lock(&flusher->mutex);
    waitq_wake_all(&flusher->progress);
    pthread_mutex_unlock(&flusher->mutex);
}

void flusher_job_begins(struct flusher *flusher, struct write_job *job)
{
    pthread_mutex_lock(&flusher->mutex);
    job->sequence = flusher->next_sequence++;
    TAILQ_INSERT_TAIL(&flusher->jobs, job, link);
    pthread_mutex_unlock(&flusher->mutex);
}

void flusher_job_ends(struct flusher *flusher, struct write_job *job)
{
    pthread_mutex_lock(&flusher->mutex);
    uint64_t ticket = device_flush_ticket(flusher->volume->device);
    if (ticket != flusher->flush_ticket)
        flusher->unflushed_bytes = 0;
    flusher->unflushed_bytes += job->count * flusher->volume->geometry.block_bytes;
    flusher->flush_ticket = ticket;
    TAILQ_REMOVE(&flusher->jobs, job, link);
    waitq_wake_all(&flusher->progress);
    pthread_mutex_unlock(&flusher->mutex);
}

static bool is_unreadable_locked(const struct flusher *flusher, const struct inode *inode)
{
    for (size_t i = 0; i < flusher->unreadable_count; i++)
        if (flusher->unreadable[i] == inode->ino)
            return true;
    return false;
}

void flusher_note_loss(struct flusher *flusher, struct inode *inode)
{
    flusher->has_lost_data = true;
    if (!journal_is_aborted(flusher->volume->journal))
        return;
    /* By number, since the inode may leave memory and be loaded again from its buffer. */
    pthread_mutex_lock(&flusher->mutex);
    if (!is_unreadable_locked(flusher, inode)) {
        flusher->unreadable = grow_array(flusher->unreadable, &flusher->unreadable_capacity,
                                         flusher->unreadable_count + 1, sizeof(inode->ino));
        flusher->unreadable[flusher->unreadable_count++] = inode->ino;
    }
    pthread_mutex_unlock(&flusher->mutex);
}

bool flusher_is_unreadable(struct flusher *flusher, const struct inode *inode)
{
    if (!flusher->has_lost_data)
        return false;
    pthread_mutex_lock(&flusher->mutex);
    bool is_unreadable = is_unreadable_locked(flusher, inode);
    pthread_mutex_unlock(&flusher->mutex);
    return is_unreadable;
}

void flusher_release(struct flusher *flusher, struct inode *inode, struct reservation reserved)
{
    inode->delayed_blocks -= reserved.data_blocks;
    space_unreserve(flusher->volume, reserved);
}

void flusher_drop_pages(struct flusher *flusher, struct inode *inode, uint32_t first, uint32_t end)
{
    struct cache *cache = flusher->volume->cache;
    pages_wait_writeback(cache, &inode->pages, first, end);
    flusher_release(flusher, inode, pages_drop(cache, &inode->pages, first, end));
    flusher_note_progress(flusher);
}

void flusher_discard(struct flusher *flusher, struct inode *inode)
{
    flusher_drop_pages(flusher, inode, 0, LBLK_END);
    pthread_mutex_lock(&flusher->mutex);
    bool was_queued = inode->dirty_sequence != 0;
    if (was_queued)
        dequeue_locked(flusher, inode);
    pthread_mutex_unlock(&flusher->mutex);
    if (was_queued)
        inode_put(inode);
}

static bool has_job_before_locked(const struct flusher *flusher, uint64_t sequence)
{
    return !TAILQ_EMPTY(&flusher->jobs) && TAILQ_FIRST(&flusher->jobs)->sequence < sequence;
}

void flusher_wait_for_turn(struct flusher *flusher)
{
    const struct cache *cache = flusher->volume->cache;
    pace_give_way(&flusher->pace);
    pthread_mutex_lock(&flusher->mutex);
    /* Not for later jobs: direct writers could keep the queue full for ever. */
    uint64_t arrival = flusher->next_sequence;
    while (cache->writeback_count * cache->page_bytes >= pace_in_flight_bytes(&flusher->pace) &&
           has_job_before_locked(flusher, arrival))
        waitq_wait(&flusher->progress, &flusher->mutex, "writes in flight");
    uint64_t overdue_ticket =
        flusher->unflushed_bytes > MAX_UNFLUSHED_BYTES ? flusher->flush_ticket : 0;
    pthread_mutex_unlock(&flusher->mutex);
    if (overdue_ticket)
        writeback_flush(flusher->volume, overdue_ticket);
}

/*
 * An inode goes to the back only after all that it had is submitted. So once none is left from
 * before some moment, everything from before that moment is on its way.
 */
static void requeue_or_retire(struct flusher *flusher, struct inode *inode, uint64_t sequence)
{
    inode_lock_shared(inode);
    bool is_dirty = writeback_is_needed(inode);
    pthread_mutex_lock(&flusher->mutex);
    bool is_ours = inode->dirty_sequence == sequence;
    if (is_ours)
        dequeue_locked(flusher, inode);
    if (is_ours && is_dirty)
        enqueue_locked(flusher, inode);
    pthread_mutex_unlock(&flusher->mutex);
    inode_unlock(inode);
    if (is_ours && !is_dirty)
        inode_put(inode);
}

/* False if no inode was queued before `*since`. Given 0, it sets that to now. */
static bool write_oldest(struct flusher *flusher, uint64_t *since)
{
    pthread_mutex_lock(&flusher->mutex);
    /* In one hold of the mutex, or another pass could requeue the first inode in between. */
    uint64_t limit = *since = *since ? *since : flusher->next_sequence;
    struct inode *inode = TAILQ_FIRST(&flusher->inodes);
    uint64_t sequence = inode ? inode->dirty_sequence : limit;
    if (sequence < limit)
        inode_hold(inode);
    pthread_mutex_unlock(&flusher->mutex);
    if (sequence >= limit)
        return false;

    struct writeback writeback = writeback_of(flusher, inode, 0, LBLK_END, WRITEBACK_ALL);
    do {
        flusher_wait_for_turn(flusher);
        fiber_yield();
    } while (writeback_step(&writeback));
    requeue_or_retire(flusher, inode, sequence);
    inode_put(inode);
    return true;
}

static void flusher_main(void *argument)
{
    struct flusher *flusher = argument;
    while (chore_wait(&flusher->chore, NO_DEADLINE)) {
        flusher->is_working = false;
        while (has_backlog(flusher) && write_oldest(flusher, &(uint64_t){0}))
            continue;
    }
}

/* Returns the flush ticket that covers them. */
static uint64_t wait_for_jobs(struct flusher *flusher)
{
    pthread_mutex_lock(&flusher->mutex);
    uint64_t limit = flusher->next_sequence;
    while (has_job_before_locked(flusher, limit))
        waitq_wait(&flusher->progress, &flusher->mutex, "writes in flight");
    uint64_t ticket = flusher->flush_ticket;
    pthread_mutex_unlock(&flusher->mutex);
    return ticket;
}

int flusher_sync_all(struct flusher *flusher)
{
    uint64_t since = 0;
    while (write_oldest(flusher, &since))
        continue;
    uint64_t ticket = wait_for_jobs(flusher);
    int err = journal_commit_all(flusher->volume->journal);
    return err ? err : writeback_flush(flusher->volume, ticket);
}

void flusher_start(struct flusher *flusher, struct volume *volume, struct data_policy policy)
{
    size_t pages = min_u64(volume->cache->page_count,
                           LARGEST_COUNTED_CACHE_BYTES / volume->geometry.block_bytes);
    *flusher = (struct flusher){
        .volume = volume,
        .policy = policy,
        .background_pages = pages / 8,
        .throttle_bulk_pages = pages * 5 / 16,
        .throttle_all_pages = pages * 3 / 8,
        .next_sequence = 1,
    };
    TAILQ_INIT(&flusher->inodes);
    TAILQ_INIT(&flusher->jobs);
    chore_start(&flusher->chore, sched_background_worker(volume->device->sched), "the flusher",
                flusher_main, flusher);
}

void flusher_stop(struct flusher *flusher)
{
    chore_stop(&flusher->chore);
    struct inode *inode;
    while ((inode = TAILQ_FIRST(&flusher->inodes))) {
        inode_hold(inode);
        flusher_discard(flusher, inode);
        inode_put(inode);
    }
    wait_for_jobs(flusher);
    free(flusher->unreadable);
}
