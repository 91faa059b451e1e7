#include "lane/history.h"

enum {
    PIECES = 32,
    PIECE_BYTES = LANE_STRETCH_BYTES / PIECES,
    /* From here on, one read of the whole stretch is cheaper than those of its pieces. */
    MOST_PIECES = PIECES * 3 / 4,
    EAGER_READS = 16,
};

/* Only the pieces in the stretch where the read begins. */
static uint32_t pieces_of(const struct carried_read *read)
{
    uint64_t start = read->offset % LANE_STRETCH_BYTES;
    uint64_t end = min_u64(div_round_up(start + read->bytes, PIECE_BYTES), PIECES);
    return (UINT64_C(1) << end) - (UINT64_C(1) << start / PIECE_BYTES);
}

/* Returns the pieces that were noted before. */
static uint32_t note(struct history *history, const struct carried_read *read)
{
    uint64_t hash = ((uint64_t)read->ino << 32 ^ read->offset / LANE_STRETCH_BYTES) *
                    UINT64_C(0x9e3779b97f4a7c15);
    _Atomic uint64_t *slot = &history->slots[hash / (UINT64_MAX / HISTORY_SLOTS + 1)];
    uint32_t tag = hash >> 15;
    uint64_t found = atomic_load_explicit(slot, memory_order_relaxed);
    uint32_t seen = found >> 32 == tag ? (uint32_t)found : 0;
    atomic_store_explicit(slot, (uint64_t)tag << 32 | seen | pieces_of(read), memory_order_relaxed);
    return seen;
}

enum lane_advice history_advise(struct history *history, const struct carried_read *read,
                                unsigned *eagerness)
{
    uint32_t seen = note(history, read);
    if (pieces_of(read) & ~seen) {
        if (*eagerness == 0)
            return LANE_KEEP_NOTHING;
        --*eagerness;
        return LANE_KEEP_READ;
    }
    /* Our cache was too small to wait for the repeat, and may be for the next ones too. */
    if (read->needed_device)
        *eagerness = EAGER_READS;
    return __builtin_popcount(seen) >= MOST_PIECES ? LANE_KEEP_STRETCH : LANE_KEEP_READ;
}
