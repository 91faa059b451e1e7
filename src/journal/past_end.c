/*
 * Telling damage from the log's end. Neither Linux nor we write a transaction before the one ahead
 * of it is durable. So if a later one than the first that replay lacks is whole, the log is
 * damaged.
 *
 * That first one proves nothing, even if it is found whole: a crash may have torn it, or have come
 * in the middle of its relocation. Nor does a former log, which may have the same numbers, but is
 * older.
 */
#include "journal/internal.h"

/* The search ends after so much without a header of this log, or two descriptors' worth if more. */
#define MAX_GAP_BYTES (8 * MIB)
#define CLOCK_SLACK_NS (24 * 3600 * NS_PER_S)

/* The transaction whose blocks the search is passing. */
struct candidate {
    uint32_t sequence;
    uint32_t next_header; /* its distance */
    uint32_t whole_sum;
    bool is_whole; /* so far */
};

static uint32_t count_tags(const struct jbd2_super *super, const uint8_t *descriptor)
{
    uint32_t count = 0;
    struct jbd2_tag tag;
    for (size_t cursor = 0; jbd2_descriptor_next(super, descriptor, &cursor, &tag);)
        count++;
    return count;
}

/* For a descriptor or a revoke block. */
static void follow(const struct jbd2_super *super, struct candidate *candidate, uint32_t distance,
                   const uint8_t *block)
{
    uint32_t sequence = jbd2_block_sequence(block);
    if (sequence != candidate->sequence)
        *candidate = (struct candidate){sequence, distance, JBD2_EMPTY_SUM, true};
    candidate->is_whole &=
        distance == candidate->next_header && jbd2_tail_checksum_ok(super, block);
    candidate->next_header = distance + 1;
    if (jbd2_block_type(block, sequence) == JBD2_DESCRIPTOR) {
        candidate->whole_sum = jbd2_whole_sum_add(super, candidate->whole_sum, block);
        candidate->next_header += count_tags(super, block);
    }
}

static bool is_committed_by(const struct jbd2_super *super, const struct candidate *candidate,
                            uint32_t distance, const uint8_t *commit)
{
    return candidate->is_whole && candidate->sequence == jbd2_block_sequence(commit) &&
           candidate->next_header == distance &&
           jbd2_commit_checksum_ok(super, commit, candidate->whole_sum);
}

static bool is_of_former_log(const struct jbd2_super *super, const struct log_end *end,
                             const uint8_t *commit)
{
    uint64_t time_ns = jbd2_commit_time_ns(commit);
    /* Its clock may have been ahead, and only block checksums tie a log to its volume. */
    uint64_t latest_ns = max_u64(wall_clock().tv_sec * NS_PER_S, end->time_ns);
    bool is_in_future = time_ns > latest_ns && time_ns - latest_ns > CLOCK_SLACK_NS;
    return time_ns < end->time_ns || (is_in_future && !jbd2_has_block_checksums(super));
}

bool log_goes_on_past(struct log_window *window, const struct log_end *end)
{
    const struct jbd2_super *super = &window->journal->super;
    uint32_t max_gap =
        max_u64(MAX_GAP_BYTES / super->block_bytes, 2 * (jbd2_tags_per_descriptor(super) + 1));
    struct candidate candidate = {.sequence = end->sequence};
    uint32_t last_header = end->distance;
    for (uint32_t distance = end->distance;
         distance < log_capacity(window->journal) && distance - last_header <= max_gap;
         distance++) {
        uint8_t *block;
        /* A bad sector in the log's free part is no reason to refuse the volume. */
        if (log_window_read(window, distance, &block) != 0)
            return false;
        uint32_t sequence = jbd2_block_sequence(block);
        enum jbd2_block_type type = jbd2_block_type(block, sequence);
        /* Each transaction in between would have taken a block at least. */
        if (type == JBD2_NOT_OURS || sequence - end->sequence > distance - end->distance) {
            if (candidate.is_whole && distance < candidate.next_header)
                candidate.whole_sum = jbd2_whole_sum_add(super, candidate.whole_sum, block);
            continue;
        }
        last_header = distance;
        if (type != JBD2_COMMIT) {
            follow(super, &candidate, distance, block);
        } else if (sequence != end->sequence && jbd2_commit_is_well_formed(block)) {
            if (is_of_former_log(super, end, block))
                return false;
            if (is_committed_by(super, &candidate, distance, block))
                return true;
        }
    }
    return false;
}
