#include "cut.h"

#define SECTORS (IMAGE_BYTES / SECTOR_BYTES)
#define HOST_PAGE_BYTES (4 * KIB)

/* Where each sector's surviving version is. Most are written many times, and copied only once. */
static const uint8_t *survivors[SECTORS];

static void keep(const struct request *write, uint32_t from, uint32_t bytes)
{
    for (uint32_t at = from; at < from + bytes; at += SECTOR_BYTES)
        survivors[(write->offset + at) / SECTOR_BYTES] = write->data + at;
}

static void keep_only_the_beginning(const struct trace *trace)
{
    keep(&(struct request){.data = trace->before}, 0, IMAGE_BYTES);
}

static void copy_survivors(uint8_t *medium)
{
    for (size_t first = 0, end = 1; first < SECTORS; first = end++) {
        while (end < SECTORS && survivors[end] == survivors[end - 1] + SECTOR_BYTES)
            end++;
        memcpy(medium + first * SECTOR_BYTES, survivors[first], (end - first) * SECTOR_BYTES);
    }
}

static bool happens(unsigned percent, unsigned *random_state)
{
    return rand_r(random_state) % 100U < percent;
}

/* For each sector: the writes to it that were done before this moment are sure to survive. */
static uint64_t kept_until[SECTORS];

static void keep_until(uint64_t moment, uint64_t offset, uint64_t bytes)
{
    uint64_t end = min_u64(div_round_up(offset + bytes, SECTOR_BYTES), SECTORS);
    for (uint64_t sector = offset / SECTOR_BYTES; sector < end; sector++)
        kept_until[sector] = max_u64(kept_until[sector], moment);
}

/* Returns when the last finished flush of the whole medium was sent. */
static uint64_t apply_flushes(const struct trace *trace, uint64_t cut_at)
{
    memset(kept_until, 0, sizeof(kept_until));
    for (size_t i = trace->count; i-- > 0;) {
        const struct request *flush = &trace->requests[i];
        if (flush->kind != REQUEST_FLUSH || flush->done_at > cut_at)
            continue;
        keep_until(flush->sent_at, flush->offset, flush->bytes);
        if (flush->bytes == IMAGE_BYTES)
            return flush->sent_at;
    }
    return 0;
}

/*
 * As a cache that writes back by place: each region is as it was at a moment of its own. Losing
 * writes one by one would hardly ever leave a long unflushed transaction whole.
 */
static void write_back_regions(const struct trace *trace, uint64_t flushed_at, uint64_t cut_at,
                               unsigned *random_state)
{
    uint64_t region_bytes = (uint64_t)trace->atomic_bytes << rand_r(random_state) % 13;
    unsigned current_percent = rand_r(random_state) % 101;
    for (uint64_t offset = 0; offset < IMAGE_BYTES; offset += region_bytes) {
        if (happens(current_percent, random_state))
            keep_until(NEVER, offset, region_bytes);
        else if (happens(50, random_state))
            keep_until(flushed_at + rand_r(random_state) % (cut_at + 1 - flushed_at), offset,
                       region_bytes);
    }
}

/* The bytes of the write from `from` to the next multiple of `unit` on the medium. */
static uint32_t piece_bytes(const struct request *write, uint32_t from, uint32_t unit)
{
    return min_u64(unit - (write->offset + from) % unit, write->bytes - from);
}

static void keep_some_pieces(const struct trace *trace, const struct request *write,
                             unsigned percent, unsigned *random_state)
{
    for (uint32_t at = 0, bytes; at < write->bytes; at += bytes) {
        bytes = piece_bytes(write, at, trace->atomic_bytes);
        if (write->done_at < kept_until[(write->offset + at) / SECTOR_BYTES] ||
            happens(percent, random_state))
            keep(write, at, bytes);
    }
}

void cut_power(const struct trace *trace, uint64_t cut_at, unsigned *random_state, uint8_t *medium)
{
    keep_only_the_beginning(trace);
    uint64_t flushed_at = apply_flushes(trace, cut_at);
    bool goes_by_region = happens(40, random_state);
    if (goes_by_region)
        write_back_regions(trace, flushed_at, cut_at, random_state);
    unsigned torn_percent = goes_by_region ? 0 : 33;
    unsigned kept_percent = goes_by_region ? 0 : rand_r(random_state) % 101;

    /* Writes to one sector never overlap in time, so the order of sending is theirs too. */
    for (size_t i = 0; i < trace->count && trace->requests[i].sent_at <= cut_at; i++) {
        const struct request *write = &trace->requests[i];
        if (write->kind == REQUEST_FLUSH)
            continue;
        if (write->done_at < flushed_at ||
            (write->kind == REQUEST_DURABLE_WRITE && write->done_at <= cut_at))
            keep(write, 0, write->bytes);
        else if (happens(torn_percent, random_state))
            keep_some_pieces(trace, write, 50, random_state);
        else
            keep_some_pieces(trace, write, happens(kept_percent, random_state) ? 100 : 0,
                             random_state);
    }
    copy_survivors(medium);
}

/* Adds the first few pages of a write in flight, or any of them, as writes that end at the kill. */
static void add_some_pages(struct trace *left, const struct request *write, unsigned *random_state)
{
    bool is_prefix = happens(50, random_state);
    uint32_t end = is_prefix ? rand_r(random_state) % (write->bytes + HOST_PAGE_BYTES) : UINT32_MAX;
    for (uint32_t at = 0, bytes; at < write->bytes; at += bytes) {
        bytes = piece_bytes(write, at, HOST_PAGE_BYTES);
        if (is_prefix ? at + bytes <= end : happens(50, random_state))
            trace_add(left,
                      (struct request){REQUEST_WRITE, write->offset + at, bytes, write->data + at,
                                       write->sent_at, left->clock, write->is_for_log_device});
    }
}

struct trace cut_by_kill(const struct trace *trace, uint64_t kill_at, unsigned *random_state,
                         uint8_t *medium)
{
    struct trace left = {
        .before = trace->before, .atomic_bytes = trace->atomic_bytes, .clock = kill_at};
    for (size_t i = 0; i < trace->count && trace->requests[i].sent_at <= kill_at; i++) {
        const struct request *request = &trace->requests[i];
        if (request->done_at <= kill_at)
            trace_add(&left, *request);
        else if (request->kind != REQUEST_FLUSH)
            add_some_pages(&left, request, random_state);
    }
    keep_only_the_beginning(&left);
    for (size_t i = 0; i < left.count; i++)
        if (left.requests[i].kind != REQUEST_FLUSH)
            keep(&left.requests[i], 0, left.requests[i].bytes);
    copy_survivors(medium);
    return left;
}
