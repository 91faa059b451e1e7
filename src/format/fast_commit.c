#include "format/fast_commit.h"

#include "base/checksum.h"

#include <bsd/sys/endian.h>

/* These records are ext4's own, and so little-endian. */
enum {
    WORD_BYTES = 4,
    HEADER_BYTES = 4,    /* the tag, and the length of the value */
    TWO_WORDS_BYTES = 8, /* a head: features, sequence. A tail: sequence, sum. */
    DELETION_BYTES = 12, /* inode, first block, count */
    ADDITION_BYTES = WORD_BYTES + EXTENT_ENTRY_BYTES,
};

struct item {
    uint16_t tag;
    uint16_t bytes;
    const uint8_t *value;
};

/* False at the end of the block, and for an item that runs past it. */
static bool next_item(const uint8_t *block, size_t block_bytes, size_t *at, struct item *item)
{
    if (*at + HEADER_BYTES > block_bytes)
        return false;
    const uint8_t *header = block + *at;
    *item = (struct item){le16dec(header), le16dec(header + 2), header + HEADER_BYTES};
    if (*at + HEADER_BYTES + item->bytes > block_bytes)
        return false;
    *at += HEADER_BYTES + item->bytes;
    return true;
}

static uint32_t word(const struct item *item, unsigned index)
{
    return le32dec(item->value + (size_t)index * WORD_BYTES);
}

static bool is_head_of(const struct item *item, uint32_t sequence)
{
    return item->tag == FAST_HEAD && item->bytes >= TWO_WORDS_BYTES && word(item, 1) == sequence;
}

static bool is_good_tail(const struct fast_commit_scan *scan, const struct item *tail)
{
    return tail->bytes >= TWO_WORDS_BYTES && word(tail, 0) == scan->sequence &&
           word(tail, 1) ==
               crc32c(scan->sum, tail->value - HEADER_BYTES, HEADER_BYTES + WORD_BYTES);
}

bool fast_commit_scan_block(struct fast_commit_scan *scan, const uint8_t *block, size_t block_bytes)
{
    size_t at = 0;
    struct item item;
    bool needs_head = scan->blocks++ == 0;
    for (; next_item(block, block_bytes, &at, &item); needs_head = false) {
        if (item.tag == 0 || (needs_head && !is_head_of(&item, scan->sequence)))
            return false;
        if (item.tag == FAST_TAIL) {
            if (!is_good_tail(scan, &item))
                return false;
            scan->whole_blocks = scan->blocks;
            scan->sum = 0;
            return true;
        }
        scan->sum = crc32c(scan->sum, item.value - HEADER_BYTES, HEADER_BYTES + item.bytes);
    }
    return at + HEADER_BYTES > block_bytes;
}

static const char *decode_addition(const struct item *item, struct fast_commit_record *record)
{
    if (item->bytes != ADDITION_BYTES)
        return "a range has the wrong length";
    struct {
        extent_node header;
        struct ext3_extent entry;
    } leaf;
    memcpy(&leaf.entry, item->value + WORD_BYTES, sizeof(leaf.entry));
    record->ino = word(item, 0);
    record->range = extent_leaf_get(&leaf.header, 0);
    bool fits = record->range.length > 0 && record->range.length <= LBLK_END - record->range.lblk;
    return fits ? NULL : "a range is empty, or ends past the largest file";
}

static const char *decode_deletion(const struct item *item, struct fast_commit_record *record)
{
    if (item->bytes != DELETION_BYTES)
        return "a range has the wrong length";
    uint32_t lblk = word(item, 1);
    record->ino = word(item, 0);
    record->range = (struct extent){lblk, min_u64(word(item, 2), LBLK_END - lblk), 0, EXTENT_HOLE};
    return NULL;
}

static const char *decode_name(const struct item *item, struct fast_commit_record *record)
{
    if (item->bytes <= TWO_WORDS_BYTES || item->bytes > TWO_WORDS_BYTES + EXT2_NAME_LEN)
        return "a name is empty, or too long";
    struct name name = {(const char *)item->value + TWO_WORDS_BYTES, item->bytes - TWO_WORDS_BYTES};
    record->parent_ino = word(item, 0);
    record->ino = word(item, 1);
    record->name = name;
    bool is_legal = !name_is_dots(name) && !memchr(name.text, '/', name.length) &&
                    !memchr(name.text, '\0', name.length);
    return is_legal ? NULL : "no file can have one of the names";
}

static const char *decode_inode(const struct item *item, struct fast_commit_record *record)
{
    if (item->bytes < WORD_BYTES + EXT2_GOOD_OLD_INODE_SIZE)
        return "an inode is too short";
    record->ino = word(item, 0);
    record->slot = item->value + WORD_BYTES;
    record->slot_bytes = item->bytes - WORD_BYTES;
    return NULL;
}

static const char *decode(const struct item *item, struct fast_commit_record *record)
{
    *record = (struct fast_commit_record){.tag = item->tag};
    switch (item->tag) {
    case FAST_ADD_RANGE:
        return decode_addition(item, record);
    case FAST_DELETE_RANGE:
        return decode_deletion(item, record);
    case FAST_CREATE:
    case FAST_LINK:
    case FAST_UNLINK:
        return decode_name(item, record);
    case FAST_INODE:
        return decode_inode(item, record);
    case FAST_HEAD:
        return item->bytes == TWO_WORDS_BYTES && word(item, 0) == 0 ? NULL : "an unknown feature";
    case FAST_PADDING:
    case FAST_TAIL:
        return NULL;
    default:
        return "an unknown kind of record";
    }
}

const char *fast_commit_records_decode(const uint8_t *blocks, size_t block_count,
                                       size_t block_bytes, struct fast_commit_record **records,
                                       size_t *count)
{
    size_t capacity = 0;
    *records = NULL;
    *count = 0;
    for (size_t i = 0; i < block_count; i++) {
        size_t at = 0;
        struct item item = {0};
        while (item.tag != FAST_TAIL &&
               next_item(blocks + i * block_bytes, block_bytes, &at, &item)) {
            *records = grow_array(*records, &capacity, *count + 1, sizeof(**records));
            const char *problem = decode(&item, &(*records)[(*count)++]);
            if (problem)
                return problem;
        }
    }
    return NULL;
}
