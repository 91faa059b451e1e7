/*
 * One read on the lane. The command goes first; checking the descriptor and the buffer and noting
 * the read happen while the device works. Nothing is delivered unless the ticket is still valid
 * afterwards.
 */
#include "source.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct reading {
    const struct lane_read *request;
    const struct ticket *ticket;
    struct source source;
    bool is_checked;
    bool is_wanted; /* as far as is checked */
};

/* Where the byte lies on the volume, and how many follow it there. 0 if the map lacks it. */
static uint64_t look_up(const struct ticket *ticket, uint64_t offset, uint64_t *place)
{
    /* Until the ticket is checked, the daemon may be rewriting any of this. */
    const volatile struct lane_file *map = ticket->map;
    const volatile struct block_run *runs = ticket->mount->maps->runs;
    uint32_t shift = map->block_shift % 32;
    uint64_t low = min_u64(map->first_run, LANE_RUNS - 1);
    uint64_t high = min_u64(low + map->run_count, LANE_RUNS);
    if (low == high)
        return 0;
    while (high - low > 1) {
        uint64_t middle = (low + high) / 2;
        if (runs[middle].lblk <= offset >> shift)
            low = middle;
        else
            high = middle;
    }
    uint64_t within = offset - ((uint64_t)runs[low].lblk << shift);
    uint64_t bytes = (uint64_t)runs[low].count << shift;
    *place = (runs[low].pblk << shift) + within;
    return within < bytes && ticket_is_valid(ticket) ? bytes - within : 0;
}

static bool is_mapped(const struct lane_read *request)
{
    uint64_t place;
    for (uint64_t done = 0, run; done < request->bytes; done += run)
        if (!(run = look_up(&request->file.ticket, request->offset + done, &place)))
            return false;
    return true;
}

static bool is_same_file(const struct lane_read *request)
{
    bool is_same = is_as_recalled(request->call.fd, &request->file);
    if (!is_same)
        ticket_forget(request->call.fd);
    return is_same;
}

static void check_and_note(struct reading *reading)
{
    const struct lane_read *request = reading->request;
    if (reading->is_checked)
        return;
    reading->is_checked = true;
    reading->is_wanted =
        is_same_file(request) && are_writable(request->call.vectors, request->call.count);
    if (reading->is_wanted && !request->file.is_direct)
        note_bypass(request);
}

/* The range and the memory are aligned to `lba_bytes`. */
static bool fetch(struct reading *reading, uint64_t offset, uint8_t *memory, size_t bytes)
{
    size_t done = 0;
    uint64_t place;
    for (uint64_t run; done < bytes && (run = look_up(reading->ticket, offset + done, &place));) {
        run = min_u64(run, bytes - done);
        source_add(&reading->source, place, memory + done, run);
        done += run;
    }
    source_submit(&reading->source);
    check_and_note(reading);
    return source_wait(&reading->source) && done == bytes && reading->is_wanted &&
           ticket_is_valid(reading->ticket);
}

static bool needs_no_copy(const struct reading *reading)
{
    const struct lane_read *request = reading->request;
    uint64_t bits = request->offset;
    for (int i = 0; i < request->call.count; i++)
        bits |= (uintptr_t)request->call.vectors[i].iov_base | request->call.vectors[i].iov_len;
    return request->file.is_direct && bits % reading->source.layout.lba_bytes == 0;
}

/* A failure may put another file's bytes in the buffer, and a short read would leave them. */
static bool fetch_in_place(struct reading *reading)
{
    const struct call *call = &reading->request->call;
    uint64_t offset = reading->request->offset;
    check_and_note(reading);
    for (const struct iovec *vector = call->vectors;
         reading->is_wanted && vector < call->vectors + call->count; offset += vector++->iov_len) {
        if (vector->iov_len > 0 && !fetch(reading, offset, vector->iov_base, vector->iov_len)) {
            memset(vector->iov_base, 0, vector->iov_len);
            return false;
        }
    }
    return reading->is_wanted;
}

static void copy_out(const struct call *call, size_t skip, const uint8_t *from, size_t bytes)
{
    for (const struct iovec *vector = call->vectors; bytes > 0; vector++) {
        size_t skipped = min_u64(skip, vector->iov_len);
        size_t length = min_u64(bytes, vector->iov_len - skipped);
        if (length > 0)
            memcpy((uint8_t *)vector->iov_base + skipped, from, length);
        skip -= skipped;
        from += length;
        bytes -= length;
    }
}

static bool fetch_through(struct reading *reading, uint8_t *pool)
{
    const struct lane_read *request = reading->request;
    for (size_t done = 0, length; done < request->bytes; done += length) {
        uint64_t offset = request->offset + done;
        size_t lead = offset % reading->source.layout.lba_bytes;
        length = min_u64(request->bytes - done, POOL_BYTES - lead);
        if (!fetch(reading, offset - lead, pool,
                   round_up(lead + length, reading->source.layout.lba_bytes)))
            return false;
        copy_out(&request->call, done, pool + lead, length);
    }
    return true;
}

/* The conventional way, kept for comparison. */
static bool fetch_through_new_pages(struct reading *reading)
{
    void *pages =
        mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return false;
    bool is_read = fetch_through(reading, pages);
    munmap(pages, POOL_BYTES);
    return is_read;
}

static enum lane_outcome fill_buffers(const struct lane_read *request)
{
    const struct mount *mount = request->file.ticket.mount;
    struct reading reading = {.request = request, .ticket = &request->file.ticket};
    /* A fault on the buffer may wake an image, and that waits until we have closed it. */
    if (!mount->maps->switches.cache.lazy_insert || S_ISREG(mount->maps->source.file.type))
        check_and_note(&reading);
    int err = source_begin(&reading.source, reading.ticket);
    if (err)
        return err == -EAGAIN ? LANE_READ_DECLINED : LANE_READ_REFUSED;
    const struct cache_config *switches = &reading.source.switches.cache;
    bool is_read = needs_no_copy(&reading) ? fetch_in_place(&reading)
                   : switches->use_pool    ? fetch_through(&reading, reading.source.queue->pool)
                                           : fetch_through_new_pages(&reading);
    source_end(&reading.source);
    if (!is_read)
        mount_count(mount, LANE_DECLINED, 1);
    return is_read ? LANE_READ_DELIVERED : LANE_READ_DECLINED;
}

/* Someone moved the position at the last moment, so the range that we took is not the one read. */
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

/* The kernel moves the position in one step, so no two readers take the same range. */
static bool take_range(const struct lane_read *request, ssize_t *result)
{
    int fd = request->call.fd;
    if (!is_same_file(request) || lseek(fd, 0, SEEK_CUR) != (off_t)request->offset)
        return false;
    off_t end = lseek(fd, (off_t)request->bytes, SEEK_CUR);
    bool is_ours = end == (off_t)(request->offset + request->bytes);
    if (!is_ours && end >= 0)
        *result = read_taken_range(request, end - (off_t)request->bytes);
    return is_ours;
}

enum lane_outcome read_on_lane(const struct lane_read *request, ssize_t *result)
{
    const struct ticket *ticket = &request->file.ticket;
    if (!is_mapped(request)) {
        if (monotonic_ns() >= ticket->map->improves_at_ns || !is_same_file(request))
            ticket_forget(request->call.fd);
        return LANE_READ_DECLINED;
    }
    pthread_testcancel();
    struct shield shield;
    shield_raise(&shield);
    enum lane_outcome outcome = fill_buffers(request);
    if (outcome == LANE_READ_DELIVERED && request->call.offset == AT_POSITION &&
        !take_range(request, result))
        outcome = LANE_READ_DECLINED;
    if (outcome == LANE_READ_DELIVERED) {
        *result = (ssize_t)request->bytes;
        mount_count(ticket->mount, LANE_READS, 1);
        mount_count(ticket->mount, LANE_READ_BYTES, request->bytes);
    }
    int error = errno;
    shield_lower(&shield);
    errno = error;
    return outcome;
}
