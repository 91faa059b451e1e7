/* One read on a lane, with all that the system call would have done around it. */
#include "client.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

enum {
    /* What the kernel has evicted is offered to it again only one time in so many. */
    EVICTED_ODDS = 8
};

/* What the kernel's cache is still to get. */
PER_THREAD struct {
    int fd;
    uint64_t offset;
    size_t bytes;
} owed;

static void take_advice(const struct lane_read *request, enum lane_advice advice)
{
    PER_THREAD unsigned evicted_reads;
    if (request->was_evicted)
        advice = ++evicted_reads % EVICTED_ODDS ? LANE_KEEP_NOTHING : LANE_KEEP_READ;
    if (advice == LANE_KEEP_NOTHING || request->file.is_direct)
        return;
    uint64_t start = request->offset;
    uint64_t end = start + request->bytes;
    if (advice == LANE_KEEP_STRETCH) {
        start -= start % LANE_STRETCH_BYTES;
        end = max_u64(end, start + LANE_STRETCH_BYTES);
    }
    owed.fd = request->call.fd;
    owed.offset = start;
    owed.bytes = end - start;
}

/*
 * The kernel reads the pending range from the daemon's cache while the device works on the next
 * read. A repeat then finds it there, as it would without us. To any other file this is harmless.
 */
static void insert_lazily(void)
{
    if (owed.bytes > 0)
        posix_fadvise(owed.fd, (off_t)owed.offset, (off_t)owed.bytes, POSIX_FADV_WILLNEED);
    owed.bytes = 0;
}

/* Returns the lane if it holds the bytes, and the caller can take them. */
static const struct lane *fetch(const struct lane_read *request, struct own_lane *own)
{
    const struct call *call = &request->call;
    if (!lane_ask(own, &request->file.token, request->offset, request->bytes))
        return NULL;
    /* The position may have been another file's. */
    bool is_certain = !request->is_recalled && call->offset != AT_POSITION;
    bool is_wanted = (is_certain || is_as_recalled(call->fd, &request->file)) &&
                     are_writable(call->vectors, call->count);
    insert_lazily();
    const struct lane *lane;
    enum lane_state answer = lane_await(own, &lane);
    if (answer == LANE_BAD_TOKEN)
        token_forget(call->fd);
    return answer == LANE_DELIVERED && is_wanted && !was_swapped(call->fd, &request->file.identity)
               ? lane
               : NULL;
}

static void unload(const struct lane_read *request, const struct lane *lane)
{
    const struct call *call = &request->call;
    const uint8_t *next = lane->data;
    for (int i = 0; i < call->count; next += call->vectors[i++].iov_len)
        if (call->vectors[i].iov_len > 0)
            memcpy(call->vectors[i].iov_base, next, call->vectors[i].iov_len);
    take_advice(request, lane->advice);
}

/* Someone moved the position meanwhile, so the range that we took is not the one on the lane. */
static ssize_t read_taken_range(const struct lane_read *request, off_t offset)
{
    const struct call *call = &request->call;
    ssize_t result = syscall(SYS_preadv, call->fd, call->vectors, call->count, offset, 0L);
    int error = errno;
    off_t unread = (off_t)request->bytes - (result > 0 ? result : 0);
    if (unread > 0)
        lseek(call->fd, -unread, SEEK_CUR);
    errno = error;
    return result;
}

enum lane_outcome read_on_lane(const struct lane_read *request, ssize_t *result)
{
    const struct call *call = &request->call;
    pthread_testcancel();
    /* A handler or a cancellation could leave, or fork, with the lane half used. */
    int cancel_state;
    sigset_t all;
    sigset_t mask;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &mask);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    bool is_refused;
    off_t taken_end = -1;
    struct own_lane *own = lane_claim(call->fd, &request->file, &is_refused);
    const struct lane *lane = own ? fetch(request, own) : NULL;
    /* The kernel moves the position atomically, so those who share it get different ranges. */
    if (lane && call->offset == AT_POSITION)
        taken_end = lseek(call->fd, (off_t)request->bytes, SEEK_CUR);
    bool is_delivered = lane && (call->offset != AT_POSITION ||
                                 (uint64_t)taken_end == request->offset + request->bytes);
    if (is_delivered)
        unload(request, lane);
    if (own)
        lane_release(own);
    pthread_setcancelstate(cancel_state, NULL);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);

    if (is_delivered)
        *result = (ssize_t)request->bytes;
    else if (taken_end >= 0)
        *result = read_taken_range(request, taken_end - (off_t)request->bytes);
    if (!own)
        return is_refused ? LANE_READ_REFUSED : LANE_READ_UNWATCHED;
    return is_delivered ? LANE_READ_DELIVERED : LANE_READ_DECLINED;
}
