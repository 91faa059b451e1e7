#include "file/readahead.h"

#include "base/counters.h"
#include "file/file.h"

/* The kernel cuts one large random read into requests that look sequential for this long. */
#define SHORTEST_RUN_BYTES MIB
#define FETCH_BYTES (512 * KIB)
#define WIDEST_WINDOW_BYTES (4 * MIB)
/* Several workers may take the kernel's requests out of order. */
#define DISORDER_BYTES (256 * KIB)

enum {
    /* One stream's window is at most this part of the cache. */
    WINDOW_SHARE = 32
};

struct fetch {
    struct readahead *readahead;
    struct inode *inode;
    uint64_t offset;
};

static void discard(void *context UNUSED, const struct iovec *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++)
        COUNT(readahead_bytes, pieces[i].iov_len);
}

/* A failure is left for the read that needs the block to meet again. */
static void run_fetch(void *argument)
{
    struct fetch *fetch = argument;
    struct readahead *readahead = fetch->readahead;
    file_read(fetch->inode,
              &(struct file_read){.offset = fetch->offset, .bytes = FETCH_BYTES, .sink = discard});
    inode_put(fetch->inode);
    free(fetch);
    pthread_mutex_lock(&readahead->mutex);
    readahead->fetches--;
    waitq_wake_all(&readahead->fetch_ended);
    pthread_mutex_unlock(&readahead->mutex);
}

static void start_fetch(struct readahead *readahead, struct inode *inode, uint64_t offset)
{
    struct fetch *fetch = must_alloc(sizeof(*fetch));
    *fetch = (struct fetch){readahead, inode, offset};
    inode_hold(inode);
    pthread_mutex_lock(&readahead->mutex);
    readahead->fetches++;
    pthread_mutex_unlock(&readahead->mutex);
    fiber_spawn(worker_self(), "readahead", run_fetch, fetch);
}

void readahead_advance(struct readahead *readahead, struct inode *inode, uint64_t offset,
                       size_t bytes)
{
    uint64_t run_end = readahead->run_end;
    if (offset + DISORDER_BYTES < run_end || offset > run_end + min_u64(bytes, DISORDER_BYTES)) {
        readahead->run_start = offset;
        readahead->run_end = readahead->fetched_end = offset + bytes;
        return;
    }
    run_end = max_u64(run_end, offset + bytes);
    atomic_raise(&readahead->run_end, run_end);
    atomic_raise(&readahead->fetched_end, run_end);

    uint64_t run_bytes = run_end - min_u64(run_end, readahead->run_start);
    uint64_t widest =
        min_u64(WIDEST_WINDOW_BYTES, inode->volume->cache->config.bytes / WINDOW_SHARE);
    uint64_t window = run_bytes > SHORTEST_RUN_BYTES ? min_u64(run_bytes, widest) : 0;
    uint64_t next;
    /* If `fetched_end` is behind this run, another reader has begun a new run. */
    while ((next = readahead->fetched_end) >= run_end && next + FETCH_BYTES <= run_end + window)
        if (atomic_compare_exchange_weak(&readahead->fetched_end, &next, next + FETCH_BYTES))
            start_fetch(readahead, inode, next);
}

void readahead_stop(struct readahead *readahead)
{
    pthread_mutex_lock(&readahead->mutex);
    while (readahead->fetches > 0)
        waitq_wait(&readahead->fetch_ended, &readahead->mutex, "readahead");
    pthread_mutex_unlock(&readahead->mutex);
}
