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
    struct flusher *flusher;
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
    file_read(fetch->flusher, fetch->inode, fetch->offset, FETCH_BYTES, discard, NULL);
    free(fetch);
    pthread_mutex_lock(&readahead->mutex);
    readahead->fetches--;
    waitq_wake_all(&readahead->fetch_ended);
    pthread_mutex_unlock(&readahead->mutex);
}

static void extend_run(struct readahead *readahead, uint64_t offset, size_t bytes)
{
    bool is_near = offset + DISORDER_BYTES >= readahead->run_end &&
                   offset <= readahead->run_end + min_u64(bytes, DISORDER_BYTES);
    if (!is_near)
        readahead->run_start = readahead->run_end = readahead->fetched_end = offset;
    readahead->run_end = max_u64(readahead->run_end, offset + bytes);
    readahead->fetched_end = max_u64(readahead->fetched_end, readahead->run_end);
}

void readahead_advance(struct readahead *readahead, struct flusher *flusher, struct inode *inode,
                       uint64_t offset, size_t bytes)
{
    uint64_t widest =
        min_u64(WIDEST_WINDOW_BYTES, inode->volume->cache->config.bytes / WINDOW_SHARE);
    pthread_mutex_lock(&readahead->mutex);
    extend_run(readahead, offset, bytes);
    uint64_t run_bytes = readahead->run_end - readahead->run_start;
    uint64_t window = run_bytes > SHORTEST_RUN_BYTES ? min_u64(run_bytes, widest) : 0;
    while (readahead->fetched_end + FETCH_BYTES <= readahead->run_end + window) {
        struct fetch *fetch = must_alloc(sizeof(*fetch));
        *fetch = (struct fetch){readahead, flusher, inode, readahead->fetched_end};
        readahead->fetched_end += FETCH_BYTES;
        readahead->fetches++;
        fiber_spawn(worker_self(), "readahead", run_fetch, fetch);
    }
    pthread_mutex_unlock(&readahead->mutex);
}

void readahead_stop(struct readahead *readahead)
{
    pthread_mutex_lock(&readahead->mutex);
    while (readahead->fetches > 0)
        waitq_wait(&readahead->fetch_ended, &readahead->mutex, "readahead");
    pthread_mutex_unlock(&readahead->mutex);
}
