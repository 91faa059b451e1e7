/* The blocks of a jbd2 log. All of it is big-endian. */
#pragma once

#include "format/ext4.h"

#define JBD2_MAGIC 0xc03b3998U

enum jbd2_block_type {
    JBD2_NOT_OURS = 0,
    JBD2_DESCRIPTOR = 1,
    JBD2_COMMIT = 2,
    JBD2_SUPER_V1 = 3,
    JBD2_SUPER_V2 = 4,
    JBD2_REVOKE = 5,
};

enum {
    JBD2_COMPAT_CHECKSUM = 1,

    JBD2_INCOMPAT_REVOKE = 1,
    JBD2_INCOMPAT_64BIT = 2,
    JBD2_INCOMPAT_ASYNC_COMMIT = 4,
    JBD2_INCOMPAT_CSUM_V2 = 8,
    JBD2_INCOMPAT_CSUM_V3 = 16,
    JBD2_INCOMPAT_FAST_COMMIT = 32,
    JBD2_INCOMPAT_KNOWN = 63,

    JBD2_MIN_BLOCKS = 1024,
};

/* The journal's superblock, which also says how every other block is laid out. */
struct jbd2_super {
    uint32_t block_bytes;
    uint32_t end;                /* the log's blocks are [first, end) */
    uint32_t file_end;           /* beyond `end` only where fast commits take the rest */
    uint32_t fast_commit_blocks; /* how many they would take */
    uint32_t first;
    uint32_t sequence; /* of the transaction at `start` */
    uint32_t start;    /* 0 when the log is empty */
    int32_t error;
    uint32_t compat;
    uint32_t incompat;
    uint32_t seed;
    uint8_t uuid[16];
};

struct jbd2_tag {
    uint64_t pblk;
    uint32_t checksum;
    bool is_escaped;
};

/* On a device of its own, the journal's superblock follows the block that has ext4's. */
static inline uint32_t jbd2_external_super_position(uint32_t block_bytes)
{
    return EXT2_MIN_BLOCK_SIZE / block_bytes + 1;
}

/* How many volumes use an external journal. */
uint32_t jbd2_super_users(const uint8_t *block);
const char *jbd2_super_decode(const uint8_t *block, struct jbd2_super *super);
/* Updates the block that it was decoded from. */
void jbd2_super_encode(const struct jbd2_super *super, uint8_t *block);

/* JBD2_NOT_OURS unless the block belongs to that transaction. */
enum jbd2_block_type jbd2_block_type(const uint8_t *block, uint32_t sequence);
/* Meaningless for a block without a header. */
uint32_t jbd2_block_sequence(const uint8_t *block);
bool jbd2_has_block_checksums(const struct jbd2_super *super);
/* For descriptor and revoke blocks. */
bool jbd2_tail_checksum_ok(const struct jbd2_super *super, const uint8_t *block);

bool jbd2_needs_escape(const uint8_t *block);
/* Hides a leading magic number in a block that is about to be logged. True if there was one. */
bool jbd2_escape(uint8_t *block);
void jbd2_unescape(uint8_t *block);
/* Over the escaped block; 0 without per-block checksums. */
uint32_t jbd2_tag_checksum(const struct jbd2_super *super, uint32_t sequence, const uint8_t *block);

unsigned jbd2_tags_per_descriptor(const struct jbd2_super *super);
void jbd2_descriptor_encode(const struct jbd2_super *super, uint32_t sequence,
                            const struct jbd2_tag *tags, unsigned count, uint8_t *block);
/* True if its first tag denies the UUID behind it, which Linux leaves zero: a sign of damage. */
bool jbd2_descriptor_hides_uuid(const struct jbd2_super *super, const uint8_t *block);
/* Start `*cursor` at 0. False after the last tag. */
bool jbd2_descriptor_next(const struct jbd2_super *super, const uint8_t *block, size_t *cursor,
                          struct jbd2_tag *tag);

unsigned jbd2_revokes_per_block(const struct jbd2_super *super);
void jbd2_revoke_encode(const struct jbd2_super *super, uint32_t sequence, const uint64_t *pblks,
                        unsigned count, uint8_t *block);
/* -1 if the block's length is impossible. */
int jbd2_revoke_count(const struct jbd2_super *super, const uint8_t *block);
uint64_t jbd2_revoke_get(const struct jbd2_super *super, const uint8_t *block, unsigned index);

/* JBD2_COMPAT_CHECKSUM has one sum, of a transaction's descriptors and copies in their order. */
#define JBD2_EMPTY_SUM (~0U)
uint32_t jbd2_whole_sum_add(const struct jbd2_super *super, uint32_t whole_sum,
                            const uint8_t *block);

void jbd2_commit_encode(const struct jbd2_super *super, uint32_t sequence, struct timespec time,
                        uint32_t whole_sum, uint8_t *block);
bool jbd2_commit_checksum_ok(const struct jbd2_super *super, const uint8_t *block,
                             uint32_t whole_sum);
uint64_t jbd2_commit_seconds(const uint8_t *block);
uint64_t jbd2_commit_time_ns(const uint8_t *block);
/* True if its first sector is zero wherever a commit block has no field in use. */
bool jbd2_commit_is_well_formed(const uint8_t *block);

/* Where Linux ends the log on a volume with fast_commit. */
uint32_t jbd2_end_before_fast_commits(const struct jbd2_super *super);
/* Where ext4's fast commits begin, if the journal has room for them. */
uint32_t jbd2_fast_commit_position(const struct jbd2_super *super);
