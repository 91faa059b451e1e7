/*
 * Which reads take the lane: those that are cold and not part of a stream. What is remembered here
 * is only ever a guess, and a wrong one costs only time.
 */
#include "client.h"

#include <pthread.h>
#include <sys/resource.h>

#ifndef SYS_cachestat
#define SYS_cachestat 451
#endif

#define PAGE_BYTES (4 * KIB)

enum {
    HABITS = 1024,
    STREAMS = 64,
    MAX_VECTORS = 64,
    /* After so many ordinary reads in a row, the rests between looks begin, and double. */
    FIRST_RESTING_STREAK = 8,
    LONGEST_STREAK = FIRST_RESTING_STREAK + 8,
    /* A worker that was woken would sleep again during a rest, so it gets so many looks first. */
    WAKING_LOOKS = 4,
    /* Without cachestat(): so many cold samples in a row earn a read on the lane, and more double.
     */
    FIRST_COLD_STREAK = 3,
    LONGEST_COLD_STREAK = FIRST_COLD_STREAK + 5,
};

/* Of a descriptor's number, whatever is behind it. */
struct habit {
    uint8_t rest;
    uint8_t ordinary_streak;
    uint8_t waking_looks;
    uint8_t cold_streak;
    uint8_t credit;
    bool has_just_ridden;
};

PER_THREAD struct habit habits[HABITS];
/* Where recent reads ended. */
PER_THREAD uint32_t stream_ends[STREAMS];

bool is_resting(int fd)
{
    struct habit *habit = &habits[fd % HABITS];
    if (habit->rest == 0)
        return false;
    habit->rest--;
    return true;
}

static void note_ordinary(struct habit *habit, bool is_for_good)
{
    unsigned streak = is_for_good ? LONGEST_STREAK : habit->ordinary_streak + 1U;
    habit->ordinary_streak = streak = min_u64(streak, LONGEST_STREAK);
    if (streak > FIRST_RESTING_STREAK)
        habit->rest = (1U << (streak - FIRST_RESTING_STREAK)) - 1;
}

static void note_outcome(struct habit *habit, enum lane_outcome outcome)
{
    habit->has_just_ridden = outcome == LANE_READ_DELIVERED;
    if (outcome == LANE_READ_UNWATCHED && ++habit->waking_looks < WAKING_LOOKS)
        return;
    habit->waking_looks = 0;
    if (outcome == LANE_READ_DELIVERED)
        habit->ordinary_streak = 0;
    else
        note_ordinary(habit, outcome == LANE_READ_REFUSED);
}

static uint32_t stream_key(int fd, uint64_t page)
{
    return ((page ^ (uint64_t)fd << 44) * UINT64_C(0x9e3779b97f4a7c15)) >> 32;
}

static bool a_read_ended_in(int fd, uint64_t page)
{
    uint32_t key = stream_key(fd, page);
    return stream_ends[key / (UINT32_MAX / STREAMS + 1)] == key;
}

/* The kernel reads ahead of a stream, and takes a read from the start for one. */
static bool continues_stream(const struct lane_read *request)
{
    uint64_t page = request->offset / PAGE_BYTES;
    bool continues = page == 0 || a_read_ended_in(request->call.fd, page) ||
                     a_read_ended_in(request->call.fd, page - 1);
    uint32_t key = stream_key(request->call.fd, (request->offset + request->bytes) / PAGE_BYTES);
    stream_ends[key / (UINT32_MAX / STREAMS + 1)] = key;
    return continues;
}

static bool measure(struct lane_read *request, struct iovec *own_vectors)
{
    struct call *call = &request->call;
    if (call->count < 1 || call->count > MAX_VECTORS)
        return false;
    if (!call->has_own_vector) {
        size_t bytes = call->count * sizeof(*own_vectors);
        if (!copy_checked(own_vectors, call->vectors, bytes))
            return false;
        call->vectors = own_vectors;
    }
    for (int i = 0; i < call->count; i++)
        request->bytes += min_u64(call->vectors[i].iov_len, LANE_MAX_BYTES + 1);
    return request->bytes > 0 && request->bytes <= LANE_MAX_BYTES;
}

static bool is_candidate(struct lane_read *request, const struct habit *habit,
                         struct iovec *own_vectors)
{
    int fd = request->call.fd;
    /* A position is not moved on a guess. */
    request->is_recalled =
        habit->has_just_ridden && request->call.offset != AT_POSITION && recall(fd, &request->file);
    if (!(request->is_recalled || describe(fd, &request->file)) || !measure(request, own_vectors))
        return false;
    off_t offset =
        request->call.offset == AT_POSITION ? lseek(fd, 0, SEEK_CUR) : request->call.offset;
    request->offset = offset;
    return offset >= 0 && !continues_stream(request) &&
           request->offset + request->bytes <= request->file.size;
}

enum residency {
    IN_KERNEL,
    NOT_IN_KERNEL,
    /* Before Linux 6.5; and for a file that the caller may not write, as with mincore(). */
    KERNEL_WILL_NOT_SAY,
};

static enum residency residency_of(struct lane_read *request)
{
    uint64_t range[] = {request->offset, request->bytes};
    struct {
        uint64_t cached_pages;
        uint64_t dirty_pages;
        uint64_t writeback_pages;
        uint64_t evicted_pages;
        uint64_t recently_evicted_pages;
    } found;
    if (request->file.is_direct)
        return NOT_IN_KERNEL;
    if (syscall(SYS_cachestat, request->call.fd, range, &found, 0) != 0)
        return KERNEL_WILL_NOT_SAY;
    request->was_evicted = found.evicted_pages > 0;
    uint64_t page_bytes = getpagesize();
    uint64_t pages = div_round_up(request->offset % page_bytes + request->bytes, page_bytes);
    return found.cached_pages >= pages ? IN_KERNEL : NOT_IN_KERNEL;
}

static long context_switches(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

/* An ordinary read that had to wait was cold, and then the next few are likely to be. */
static ssize_t sample(const struct call *call, struct habit *habit)
{
    pthread_testcancel();
    long before = context_switches();
    ssize_t result =
        syscall(SYS_preadv2, call->fd, call->vectors, call->count, call->offset, 0L, 0);
    int error = errno;
    if (context_switches() == before) {
        habit->cold_streak = 0;
        note_ordinary(habit, false);
    } else {
        habit->ordinary_streak = 0;
        habit->cold_streak = min_u64(habit->cold_streak + 1, LONGEST_COLD_STREAK);
        habit->credit = (1U << habit->cold_streak) >> FIRST_COLD_STREAK;
    }
    errno = error;
    return result;
}

static ssize_t choose_and_read(struct call call)
{
    struct habit *habit = &habits[call.fd % HABITS];
    struct iovec own_vectors[MAX_VECTORS];
    struct lane_read request = {.call = call};
    enum residency residency =
        is_candidate(&request, habit, own_vectors) ? residency_of(&request) : IN_KERNEL;
    habit->has_just_ridden = false;
    if (residency == KERNEL_WILL_NOT_SAY && habit->credit == 0)
        return sample(&call, habit);
    habit->credit -= habit->credit > 0;

    enum token_state token = TOKEN_NOT_YET;
    if (residency != IN_KERNEL)
        token = request.is_recalled ? TOKEN_HELD : token_for(call.fd, &request.file);
    ssize_t result = NOT_TAKEN;
    enum lane_outcome outcome = token == TOKEN_REFUSED ? LANE_READ_REFUSED : LANE_READ_DECLINED;
    if (token == TOKEN_HELD)
        outcome = read_on_lane(&request, &result);
    note_outcome(habit, outcome);
    return result;
}

ssize_t try_lane(struct call call)
{
    int error = errno;
    ssize_t result = choose_and_read(call);
    if (result != -1)
        errno = error;
    return result;
}
