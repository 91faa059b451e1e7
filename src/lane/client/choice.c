/*
 * Which reads take the lane: those with O_DIRECT, and those that are cold and not part of a stream.
 * What is remembered here is only ever a guess, and a wrong one costs only time.
 */
#include "client.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE_BYTES (4 * KIB)
/* Below what Linux moves in one call, so that no read of ours is one that it would cut short. */
#define MAX_BYTES GIB

enum {
    HABITS = 1024,
    STREAMS = 64,
    MAX_VECTORS = 64,
    /* After so many ordinary reads in a row, the rests between looks begin, and double. */
    FIRST_RESTING_STREAK = 8,
    LONGEST_STREAK = FIRST_RESTING_STREAK + 8,
    /* Without cachestat(), so many cold samples in a row earn a lane read. More double that. */
    FIRST_COLD_STREAK = 3,
    LONGEST_COLD_STREAK = FIRST_COLD_STREAK + 5,
};

/* Of a descriptor's number, whatever is behind it. */
struct habit {
    uint8_t rest;
    uint8_t ordinary_streak;
    uint8_t cold_streak;
    uint8_t credit;
};

PER_THREAD struct habit habits[HABITS];
/* Where recent reads ended. */
PER_THREAD uint32_t stream_ends[STREAMS];
PER_THREAD struct {
    bool is_unread;
    int fd;
    off_t position;
} last_seek;

bool is_resting(int fd)
{
    struct habit *habit = &habits[fd % HABITS];
    if (habit->rest == 0)
        return false;
    habit->rest--;
    last_seek.is_unread = false;
    return true;
}

void note_seek(int fd, off_t position)
{
    last_seek.is_unread = true;
    last_seek.fd = fd;
    last_seek.position = position;
}

void note_close(int fd)
{
    habits[fd % HABITS] = (struct habit){0};
    ticket_forget(fd);
}

static void note_ordinary(struct habit *habit, bool is_for_good)
{
    unsigned streak = is_for_good ? LONGEST_STREAK : habit->ordinary_streak + 1U;
    habit->ordinary_streak = streak = min_u64(streak, LONGEST_STREAK);
    if (streak > FIRST_RESTING_STREAK)
        habit->rest = (1U << (streak - FIRST_RESTING_STREAK)) - 1;
}

/*
 * Only the kernel can read and move a shared position in one step. So a read at the position is
 * ours only if this thread has just set that, which those who share a stream never do; and if no
 * other thread can put another file behind the descriptor between our steps. Else -1.
 */
static off_t offset_of(const struct call *call)
{
    if (call->offset != AT_POSITION)
        return call->offset;
    bool is_own = last_seek.is_unread && last_seek.fd == call->fd && __libc_single_threaded;
    last_seek.is_unread = false;
    return is_own ? last_seek.position : -1;
}

static uint32_t stream_key(int fd, uint64_t page)
{
    return hash_to_bits(page ^ (uint64_t)fd << 44, 32);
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
        request->bytes += min_u64(call->vectors[i].iov_len, MAX_BYTES + 1);
    return request->bytes > 0 && request->bytes <= MAX_BYTES;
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
        habit->cold_streak = min_u64(habit->cold_streak + 1, LONGEST_COLD_STREAK);
        habit->credit = (1U << habit->cold_streak) >> FIRST_COLD_STREAK;
    }
    errno = error;
    return result;
}

static enum lane_outcome read_cold(struct lane_read *request, ssize_t *result)
{
    struct known_file *file = &request->file;
    enum ticket_state state = file->ticket.mount ? TICKET_HELD : ticket_for(request->call.fd, file);
    if (state != TICKET_HELD)
        return state == TICKET_REFUSED ? LANE_READ_REFUSED : LANE_READ_DECLINED;
    if (request->offset + request->bytes > file->identity.size)
        return LANE_READ_DECLINED;
    if (!file->is_direct && is_for_the_kernel(request))
        return LANE_READ_REPEATED;
    /* Without preloading, each read has to ask where its blocks are. */
    if (!file->ticket.mount->maps->switches.preload && !ticket_renew(request->call.fd, file))
        return LANE_READ_DECLINED;
    return read_on_lane(request, result);
}

/* IN_KERNEL also stands for any other reason to leave the read alone. */
static enum residency examine(struct lane_read *request, struct iovec *own_vectors)
{
    int fd = request->call.fd;
    if (!recall(fd, &request->file)) {
        request->file.ticket.mount = NULL;
        if (!is_read_only(fd, &request->file))
            return IN_KERNEL;
    }
    if (!measure(request, own_vectors))
        return IN_KERNEL;
    if (request->file.is_direct)
        return NOT_IN_KERNEL;
    return continues_stream(request) ? IN_KERNEL
                                     : residency_of(fd, request->offset, request->bytes);
}

static ssize_t choose_and_read(struct call call, off_t offset)
{
    struct habit *habit = &habits[call.fd % HABITS];
    struct iovec own_vectors[MAX_VECTORS];
    struct lane_read request = {.call = call, .offset = offset};
    enum residency residency = examine(&request, own_vectors);
    if (residency == KERNEL_WILL_NOT_SAY && habit->credit == 0)
        return sample(&call, habit);
    habit->credit -= habit->credit > 0;

    ssize_t result = NOT_TAKEN;
    enum lane_outcome outcome =
        residency == IN_KERNEL ? LANE_READ_DECLINED : read_cold(&request, &result);
    if (outcome == LANE_READ_DELIVERED || outcome == LANE_READ_REPEATED)
        habit->ordinary_streak = 0;
    else
        note_ordinary(habit, outcome == LANE_READ_REFUSED);
    return result;
}

ssize_t try_lane(struct call call)
{
    off_t offset = offset_of(&call);
    if (offset < 0)
        return NOT_TAKEN;
    int error = errno;
    ssize_t result = choose_and_read(call, offset);
    if (result != -1)
        errno = error;
    return result;
}
