#include "format/jbd2.h"

#include "base/checksum.h"

#include <bsd/sys/endian.h>

/* Byte offsets. */
enum {
    HEADER_TYPE = 4,
    HEADER_SEQUENCE = 8,
    HEADER_BYTES = 12,

    SUPER_BLOCK_BYTES = 12,
    SUPER_END = 16,
    SUPER_FIRST = 20,
    SUPER_SEQUENCE = 24,
    SUPER_START = 28,
    SUPER_ERROR = 32,
    SUPER_COMPAT = 36,
    SUPER_INCOMPAT = 40,
    SUPER_RO_COMPAT = 44,
    SUPER_UUID = 48,
    SUPER_USERS = 64,
    SUPER_CHECKSUM_TYPE = 80,
    SUPER_FAST_COMMIT_BLOCKS = 84,
    SUPER_CHECKSUM = 252,
    SUPER_BYTES = 1024,

    /* A v3 tag has 32 bits of flags where older ones have 16 of checksum and 16 of flags. */
    TAG_SHORT_CHECKSUM = 4,
    TAG_FLAGS = 6,
    TAG_PBLK_HIGH = 8,
    TAG_CHECKSUM = 12,

    REVOKE_USED_BYTES = 12,
    REVOKE_RECORDS = 16,

    COMMIT_CHECKSUM_TYPE = 12,
    COMMIT_CHECKSUM_BYTES = 13,
    COMMIT_PADDING = 14,
    COMMIT_CHECKSUM = 16,
    COMMIT_SPARE_CHECKSUMS = 20,
    COMMIT_SECONDS = 48,
    COMMIT_NANOSECONDS = 56,
    COMMIT_BYTES = 60,
};

enum {
    TAG_ESCAPED = 1,
    TAG_SAME_UUID = 2,
    TAG_LAST = 8,

    CHECKSUM_CRC32 = 1,
    CHECKSUM_CRC32C = 4,
    SUM_BYTES = 4,
    UUID_BYTES = 16,
    SECTOR_BYTES = 512,

    DEFAULT_FAST_COMMIT_BLOCKS = 256,
};

static bool has(const struct jbd2_super *super, uint32_t features)
{
    return super->incompat & features;
}

bool jbd2_has_block_checksums(const struct jbd2_super *super)
{
    return has(super, JBD2_INCOMPAT_CSUM_V2 | JBD2_INCOMPAT_CSUM_V3);
}

static uint32_t super_checksum(const uint8_t *block)
{
    return crc32c_without_field(~0U, block, SUPER_BYTES, SUPER_CHECKSUM, SUM_BYTES);
}

uint32_t jbd2_super_users(const uint8_t *block)
{
    return be32dec(block + SUPER_USERS);
}

const char *jbd2_super_decode(const uint8_t *block, struct jbd2_super *super)
{
    uint32_t type = be32dec(block + HEADER_TYPE);
    if (be32dec(block) != JBD2_MAGIC || (type != JBD2_SUPER_V1 && type != JBD2_SUPER_V2))
        return "bad magic number";
    bool has_features = type == JBD2_SUPER_V2;
    *super = (struct jbd2_super){
        .block_bytes = be32dec(block + SUPER_BLOCK_BYTES),
        .end = be32dec(block + SUPER_END),
        .file_end = be32dec(block + SUPER_END),
        .first = be32dec(block + SUPER_FIRST),
        .sequence = be32dec(block + SUPER_SEQUENCE),
        .start = be32dec(block + SUPER_START),
        .error = (int32_t)be32dec(block + SUPER_ERROR),
        .compat = has_features ? be32dec(block + SUPER_COMPAT) : 0,
        .incompat = has_features ? be32dec(block + SUPER_INCOMPAT) : 0,
        .seed = crc32c(~0U, block + SUPER_UUID, UUID_BYTES),
    };
    memcpy(super->uuid, block + SUPER_UUID, UUID_BYTES);

    if (jbd2_has_block_checksums(super) && be32dec(block + SUPER_CHECKSUM) != super_checksum(block))
        return BAD_CHECKSUM;
    if ((super->incompat & ~JBD2_INCOMPAT_KNOWN) ||
        (has_features && be32dec(block + SUPER_RO_COMPAT)))
        return "unknown journal feature";
    int checksum_kinds = (super->compat & JBD2_COMPAT_CHECKSUM) +
                         has(super, JBD2_INCOMPAT_CSUM_V2) + has(super, JBD2_INCOMPAT_CSUM_V3);
    if (checksum_kinds > 1)
        return "two kinds of journal checksum";
    uint32_t fast_blocks = has_features ? be32dec(block + SUPER_FAST_COMMIT_BLOCKS) : 0;
    super->fast_commit_blocks = fast_blocks ? fast_blocks : DEFAULT_FAST_COMMIT_BLOCKS;
    if (has(super, JBD2_INCOMPAT_FAST_COMMIT))
        super->end -= min_u64(super->end, super->fast_commit_blocks);
    if (super->first == 0 || (uint64_t)super->first + JBD2_MIN_BLOCKS - 1 > super->end)
        return "bad log size";
    if (super->start != 0 && (super->start < super->first || super->start >= super->end))
        return "bad log start";
    return NULL;
}

void jbd2_super_encode(const struct jbd2_super *super, uint8_t *block)
{
    if (be32dec(block + HEADER_TYPE) == JBD2_SUPER_V1) {
        memset(block + SUPER_COMPAT, 0, SUPER_BYTES - SUPER_COMPAT);
        memcpy(block + SUPER_UUID, super->uuid, UUID_BYTES);
        be32enc(block + SUPER_USERS, 1);
    }
    be32enc(block + HEADER_TYPE, JBD2_SUPER_V2);
    be32enc(block + SUPER_SEQUENCE, super->sequence);
    be32enc(block + SUPER_START, super->start);
    be32enc(block + SUPER_ERROR, super->error);
    be32enc(block + SUPER_COMPAT, super->compat);
    be32enc(block + SUPER_INCOMPAT, super->incompat);
    if (jbd2_has_block_checksums(super)) {
        block[SUPER_CHECKSUM_TYPE] = CHECKSUM_CRC32C;
        be32enc(block + SUPER_CHECKSUM, super_checksum(block));
    }
}

static void begin_block(const struct jbd2_super *super, enum jbd2_block_type type,
                        uint32_t sequence, uint8_t *block)
{
    memset(block, 0, super->block_bytes);
    be32enc(block, JBD2_MAGIC);
    be32enc(block + HEADER_TYPE, type);
    be32enc(block + HEADER_SEQUENCE, sequence);
}

enum jbd2_block_type jbd2_block_type(const uint8_t *block, uint32_t sequence)
{
    uint32_t type = be32dec(block + HEADER_TYPE);
    bool is_ours = be32dec(block) == JBD2_MAGIC && be32dec(block + HEADER_SEQUENCE) == sequence &&
                   (type == JBD2_DESCRIPTOR || type == JBD2_COMMIT || type == JBD2_REVOKE);
    return is_ours ? type : JBD2_NOT_OURS;
}

uint32_t jbd2_block_sequence(const uint8_t *block)
{
    return be32dec(block + HEADER_SEQUENCE);
}

/* Where the tags or records must end. */
static size_t tail_at(const struct jbd2_super *super)
{
    return super->block_bytes - (jbd2_has_block_checksums(super) ? SUM_BYTES : 0);
}

static uint32_t tail_checksum(const struct jbd2_super *super, const uint8_t *block)
{
    return crc32c_without_field(super->seed, block, super->block_bytes, tail_at(super), SUM_BYTES);
}

bool jbd2_tail_checksum_ok(const struct jbd2_super *super, const uint8_t *block)
{
    return !jbd2_has_block_checksums(super) ||
           be32dec(block + tail_at(super)) == tail_checksum(super, block);
}

static void seal_tail(const struct jbd2_super *super, uint8_t *block)
{
    if (jbd2_has_block_checksums(super))
        be32enc(block + tail_at(super), tail_checksum(super, block));
}

bool jbd2_needs_escape(const uint8_t *block)
{
    return be32dec(block) == JBD2_MAGIC;
}

bool jbd2_escape(uint8_t *block)
{
    if (!jbd2_needs_escape(block))
        return false;
    be32enc(block, 0);
    return true;
}

void jbd2_unescape(uint8_t *block)
{
    be32enc(block, JBD2_MAGIC);
}

uint32_t jbd2_tag_checksum(const struct jbd2_super *super, uint32_t sequence, const uint8_t *block)
{
    if (!jbd2_has_block_checksums(super))
        return 0;
    uint8_t prefix[sizeof(sequence)];
    be32enc(prefix, sequence);
    uint32_t sum = crc32c(crc32c(super->seed, prefix, sizeof(prefix)), block, super->block_bytes);
    return has(super, JBD2_INCOMPAT_CSUM_V3) ? sum : (uint16_t)sum;
}

static size_t tag_bytes(const struct jbd2_super *super)
{
    if (has(super, JBD2_INCOMPAT_CSUM_V3))
        return 16;
    return 8 + 4 * has(super, JBD2_INCOMPAT_64BIT) + 2 * has(super, JBD2_INCOMPAT_CSUM_V2);
}

unsigned jbd2_tags_per_descriptor(const struct jbd2_super *super)
{
    return (tail_at(super) - HEADER_BYTES - UUID_BYTES) / tag_bytes(super);
}

void jbd2_descriptor_encode(const struct jbd2_super *super, uint32_t sequence,
                            const struct jbd2_tag *tags, unsigned count, uint8_t *block)
{
    begin_block(super, JBD2_DESCRIPTOR, sequence, block);
    uint8_t *at = block + HEADER_BYTES;
    for (unsigned i = 0; i < count; i++) {
        be32enc(at, tags[i].pblk);
        be16enc(at + TAG_FLAGS, (tags[i].is_escaped ? TAG_ESCAPED : 0) |
                                    (i > 0 ? TAG_SAME_UUID : 0) | (i + 1 == count ? TAG_LAST : 0));
        if (has(super, JBD2_INCOMPAT_64BIT))
            be32enc(at + TAG_PBLK_HIGH, tags[i].pblk >> 32);
        if (has(super, JBD2_INCOMPAT_CSUM_V3))
            be32enc(at + TAG_CHECKSUM, tags[i].checksum);
        else
            be16enc(at + TAG_SHORT_CHECKSUM, tags[i].checksum);
        at += tag_bytes(super);
        if (i == 0)
            at = mempcpy(at, super->uuid, UUID_BYTES);
    }
    seal_tail(super, block);
}

bool jbd2_descriptor_hides_uuid(const struct jbd2_super *super, const uint8_t *block)
{
    const uint8_t *tag = block + HEADER_BYTES;
    return (be16dec(tag + TAG_FLAGS) & (TAG_SAME_UUID | TAG_LAST)) == TAG_SAME_UUID &&
           all_zero(tag + tag_bytes(super), UUID_BYTES);
}

bool jbd2_descriptor_next(const struct jbd2_super *super, const uint8_t *block, size_t *cursor,
                          struct jbd2_tag *tag)
{
    if (HEADER_BYTES + *cursor + tag_bytes(super) > tail_at(super))
        return false;
    const uint8_t *at = block + HEADER_BYTES + *cursor;
    uint16_t flags = be16dec(at + TAG_FLAGS);
    uint32_t pblk_high = has(super, JBD2_INCOMPAT_64BIT) ? be32dec(at + TAG_PBLK_HIGH) : 0;
    *tag = (struct jbd2_tag){
        .pblk = join_halves(be32dec(at), pblk_high),
        .is_escaped = flags & TAG_ESCAPED,
    };
    if (has(super, JBD2_INCOMPAT_CSUM_V3))
        tag->checksum = be32dec(at + TAG_CHECKSUM);
    else if (has(super, JBD2_INCOMPAT_CSUM_V2))
        tag->checksum = be16dec(at + TAG_SHORT_CHECKSUM);

    *cursor += tag_bytes(super) + (flags & TAG_SAME_UUID ? 0 : UUID_BYTES);
    if (flags & TAG_LAST)
        *cursor = super->block_bytes;
    return true;
}

static size_t revoke_record_bytes(const struct jbd2_super *super)
{
    return has(super, JBD2_INCOMPAT_64BIT) ? 8 : 4;
}

unsigned jbd2_revokes_per_block(const struct jbd2_super *super)
{
    return (tail_at(super) - REVOKE_RECORDS) / revoke_record_bytes(super);
}

void jbd2_revoke_encode(const struct jbd2_super *super, uint32_t sequence, const uint64_t *pblks,
                        unsigned count, uint8_t *block)
{
    begin_block(super, JBD2_REVOKE, sequence, block);
    size_t at = REVOKE_RECORDS;
    for (unsigned i = 0; i < count; i++, at += revoke_record_bytes(super)) {
        if (has(super, JBD2_INCOMPAT_64BIT))
            be64enc(block + at, pblks[i]);
        else
            be32enc(block + at, pblks[i]);
    }
    be32enc(block + REVOKE_USED_BYTES, at);
    seal_tail(super, block);
}

int jbd2_revoke_count(const struct jbd2_super *super, const uint8_t *block)
{
    uint32_t used = be32dec(block + REVOKE_USED_BYTES);
    if (used < REVOKE_RECORDS || used > tail_at(super))
        return -1;
    return (used - REVOKE_RECORDS) / revoke_record_bytes(super);
}

uint64_t jbd2_revoke_get(const struct jbd2_super *super, const uint8_t *block, unsigned index)
{
    const uint8_t *record = block + REVOKE_RECORDS + index * revoke_record_bytes(super);
    return has(super, JBD2_INCOMPAT_64BIT) ? be64dec(record) : be32dec(record);
}

/* Takes all past the header as zero, which also passes a block torn after its first sector. */
static uint32_t commit_checksum(const struct jbd2_super *super, const uint8_t *block)
{
    static const uint8_t zeros[1024];
    uint32_t sum =
        crc32c_without_field(super->seed, block, COMMIT_BYTES, COMMIT_CHECKSUM, SUM_BYTES);
    for (size_t at = COMMIT_BYTES; at < super->block_bytes; at += sizeof(zeros))
        sum = crc32c(sum, zeros, min_u64(sizeof(zeros), super->block_bytes - at));
    return sum;
}

uint32_t jbd2_whole_sum_add(const struct jbd2_super *super, uint32_t whole_sum,
                            const uint8_t *block)
{
    if (!(super->compat & JBD2_COMPAT_CHECKSUM))
        return whole_sum;
    return crc32_big_endian(whole_sum, block, super->block_bytes);
}

void jbd2_commit_encode(const struct jbd2_super *super, uint32_t sequence, struct timespec time,
                        uint32_t whole_sum, uint8_t *block)
{
    begin_block(super, JBD2_COMMIT, sequence, block);
    be64enc(block + COMMIT_SECONDS, time.tv_sec);
    be32enc(block + COMMIT_NANOSECONDS, time.tv_nsec);
    if (jbd2_has_block_checksums(super)) {
        be32enc(block + COMMIT_CHECKSUM, commit_checksum(super, block));
    } else if (super->compat & JBD2_COMPAT_CHECKSUM) {
        block[COMMIT_CHECKSUM_TYPE] = CHECKSUM_CRC32;
        block[COMMIT_CHECKSUM_BYTES] = SUM_BYTES;
        be32enc(block + COMMIT_CHECKSUM, whole_sum);
    }
}

bool jbd2_commit_checksum_ok(const struct jbd2_super *super, const uint8_t *block,
                             uint32_t whole_sum)
{
    uint32_t stored = be32dec(block + COMMIT_CHECKSUM);
    if (jbd2_has_block_checksums(super))
        return stored == commit_checksum(super, block);
    if (!(super->compat & JBD2_COMPAT_CHECKSUM))
        return true;
    if (block[COMMIT_CHECKSUM_TYPE] == 0 && block[COMMIT_CHECKSUM_BYTES] == 0)
        return stored == 0;
    return block[COMMIT_CHECKSUM_TYPE] == CHECKSUM_CRC32 &&
           block[COMMIT_CHECKSUM_BYTES] == SUM_BYTES && stored == whole_sum;
}

uint64_t jbd2_commit_seconds(const uint8_t *block)
{
    return be64dec(block + COMMIT_SECONDS);
}

uint64_t jbd2_commit_time_ns(const uint8_t *block)
{
    uint64_t seconds = jbd2_commit_seconds(block);
    /* debugfs puts the seconds in the wrong half of the field. */
    if ((uint32_t)seconds == 0)
        seconds >>= 32;
    return seconds * NS_PER_S + be32dec(block + COMMIT_NANOSECONDS);
}

bool jbd2_commit_is_well_formed(const uint8_t *block)
{
    return all_zero(block + COMMIT_PADDING, COMMIT_CHECKSUM - COMMIT_PADDING) &&
           all_zero(block + COMMIT_SPARE_CHECKSUMS, COMMIT_SECONDS - COMMIT_SPARE_CHECKSUMS) &&
           all_zero(block + COMMIT_BYTES, SECTOR_BYTES - COMMIT_BYTES);
}

uint32_t jbd2_end_before_fast_commits(const struct jbd2_super *super)
{
    bool has_room =
        (uint64_t)super->first + JBD2_MIN_BLOCKS - 1 + super->fast_commit_blocks <= super->file_end;
    return super->file_end - (has_room ? super->fast_commit_blocks : 0);
}

uint32_t jbd2_fast_commit_position(const struct jbd2_super *super)
{
    return super->end + 1;
}
