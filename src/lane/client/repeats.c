/*
 * The lane leaves nothing in the kernel's cache, where a repeat would have found its bytes. So the
 * clients note which pieces of a file they have read, and hand them to the kernel once most reads
 * are repeats. That takes it far fewer requests than the first reads would have.
 *
 * A repeat counts only if the kernel would still have had the piece. The *canary* tells: it is a
 * piece that the kernel did read, when the file's history began.
 */
#include "client.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_cachestat
#define SYS_cachestat 451
#endif

#define PIECE_BYTES (4 * KIB)
#define STRETCH_BYTES (STRETCH_PIECES * PIECE_BYTES)

enum {
    STRETCH_PIECES = 32,
    /* From here on, one read of the whole stretch is cheaper than those of its pieces. */
    DENSE_PIECES = 6,
    /* A first read on the lane saves about what a repeat there loses, so it earns one. */
    MAX_CREDIT = 32,
    /* So great a debt means a new pass, and each repeat then hands over other stretches too. */
    PASS_DEBT = 4,
    STRETCHES_AHEAD = 32,
    STRETCHES_SEARCHED = 4096,
};

PER_THREAD int credit;
PER_THREAD uint64_t next_to_hand_over;

enum residency residency_of(int fd, uint64_t offset, size_t bytes)
{
    uint64_t range[] = {offset, bytes};
    struct {
        uint64_t cached_pages;
        uint64_t other_counts[4];
    } found;
    if (syscall(SYS_cachestat, fd, range, &found, 0) != 0)
        return KERNEL_WILL_NOT_SAY;
    uint64_t page_bytes = getpagesize();
    uint64_t pages = div_round_up(offset % page_bytes + bytes, page_bytes);
    return found.cached_pages >= pages ? IN_KERNEL : NOT_IN_KERNEL;
}

static struct lane_history *history_of(const struct lane_read *request)
{
    struct lane_notes *notes = request->file.ticket.mount->notes;
    return &notes->histories[request->file.identity.ino % LANE_HISTORY_FILES];
}

/* A word of the notes holds a tag and then a bit for each piece. Other stretches may take it. */
struct stretch {
    _Atomic uint64_t *word;
    uint64_t tag;
    uint32_t pieces;
};

static struct stretch find_stretch(const struct lane_read *request, uint64_t number)
{
    uint64_t key = history_of(request)->epoch + number;
    struct stretch stretch = {
        .word = &request->file.ticket.mount->notes->stretches[key % LANE_HISTORY_STRETCHES],
        .tag = key / LANE_HISTORY_STRETCHES << STRETCH_PIECES,
    };
    uint64_t found = atomic_load_explicit(stretch.word, memory_order_relaxed) ^ stretch.tag;
    stretch.pieces = found <= UINT32_MAX ? found : 0;
    return stretch;
}

static void set_pieces(struct stretch stretch, uint32_t pieces)
{
    atomic_store_explicit(stretch.word, stretch.tag | pieces, memory_order_relaxed);
}

static uint64_t first_stretch(const struct lane_read *request)
{
    return request->offset / STRETCH_BYTES;
}

static uint64_t end_stretch(const struct lane_read *request)
{
    return div_round_up(request->offset + request->bytes, STRETCH_BYTES);
}

static uint32_t pieces_read(const struct lane_read *request, uint64_t stretch)
{
    uint64_t start = stretch * STRETCH_BYTES;
    uint64_t first = (max_u64(request->offset, start) - start) / PIECE_BYTES;
    uint64_t end = div_round_up(request->offset + request->bytes - start, PIECE_BYTES);
    return (UINT64_C(1) << min_u64(end, STRETCH_PIECES)) - (UINT64_C(1) << first);
}

void note_bypass(const struct lane_read *request)
{
    for (uint64_t number = first_stretch(request); number < end_stretch(request); number++) {
        struct stretch stretch = find_stretch(request, number);
        set_pieces(stretch, stretch.pieces | pieces_read(request, number));
    }
}

static bool is_repeat(const struct lane_read *request)
{
    for (uint64_t number = first_stretch(request); number < end_stretch(request); number++)
        if (pieces_read(request, number) & ~find_stretch(request, number).pieces)
            return false;
    return true;
}

/* False if the lane has read nothing there. */
static bool hand_over(const struct lane_read *request, uint64_t number)
{
    struct stretch stretch = find_stretch(request, number);
    if (stretch.pieces == 0)
        return false;
    set_pieces(stretch, 0);
    uint64_t left =
        __builtin_popcount(stretch.pieces) >= DENSE_PIECES ? UINT32_MAX : stretch.pieces;
    while (left != 0) {
        unsigned first = __builtin_ctzll(left);
        unsigned count = __builtin_ctzll(~(left >> first));
        posix_fadvise(request->call.fd, (off_t)(number * STRETCH_BYTES + first * PIECE_BYTES),
                      (off_t)(count * PIECE_BYTES), POSIX_FADV_WILLNEED);
        left &= UINT64_MAX << (first + count);
    }
    return true;
}

static void hand_over_ahead(const struct lane_read *request)
{
    uint64_t stretches = div_round_up(request->file.identity.size, STRETCH_BYTES);
    unsigned found = 0;
    for (unsigned i = 0; i < min_u64(stretches, STRETCHES_SEARCHED) && found < STRETCHES_AHEAD; i++)
        found += hand_over(request, next_to_hand_over++ % stretches);
}

/* A canary is the inode's number and then the piece's. */
static void begin_history(const struct lane_read *request)
{
    struct lane_history *history = history_of(request);
    history->epoch = random_u64();
    history->canary = request->file.identity.ino << 32 | (uint32_t)(request->offset / PIECE_BYTES);
}

bool is_for_the_kernel(const struct lane_read *request)
{
    uint64_t canary = history_of(request)->canary;
    bool has_history = canary >> 32 == request->file.identity.ino;
    if (has_history && !is_repeat(request)) {
        credit += credit < MAX_CREDIT;
        return false;
    }
    if (has_history && credit > 0) {
        credit--;
        return false;
    }
    if (!has_history ||
        residency_of(request->call.fd, (uint32_t)canary * PIECE_BYTES, 1) == NOT_IN_KERNEL) {
        begin_history(request);
        return true;
    }
    for (uint64_t number = first_stretch(request); number < end_stretch(request); number++)
        hand_over(request, number);
    if (credit > -PASS_DEBT)
        credit--;
    else
        hand_over_ahead(request);
    return true;
}
