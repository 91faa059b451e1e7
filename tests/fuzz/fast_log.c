/* Fast commits for a base's journal. They leave alone the names that exercise.c knows. */
#include "base.h"

#include "format/fast_commit.h"

#include <bsd/sys/endian.h>

enum {
    HEADER_BYTES = 4,
    /* Nothing has them yet. The first lies past some that were never used. */
    NEW_FOLDER = 100,
    NEW_FILE = 101,
    UNWRITTEN = EXTENT_MAX_WRITTEN,
};

struct writer {
    struct base *base;
    uint32_t sequence;
    uint32_t position;
    size_t at;
    unsigned count;
};

static uint8_t *begin_record(struct writer *writer, enum fast_commit_tag tag, size_t bytes)
{
    struct base *base = writer->base;
    ASSERT(writer->at + HEADER_BYTES + bytes <= base->geometry.block_bytes);
    uint8_t *header = base_file_block(base, EXT2_JOURNAL_INO, writer->position) + writer->at;
    le16enc(header, tag);
    le16enc(header + 2, bytes);
    size_t listed = tag == FAST_TAIL || tag == FAST_PADDING ? 8 : min_u64(bytes, 180);
    base_add_region(base, JOURNAL | FAST_COMMITS, header, HEADER_BYTES + listed, "fast:%u",
                    writer->count++);
    writer->at += HEADER_BYTES + bytes;
    return header + HEADER_BYTES;
}

#define WRITE_NAMES(writer, tag, ...)                                                              \
    memcpy(begin_record(writer, tag, sizeof((uint32_t[]){__VA_ARGS__})),                           \
           (uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}))

static void write_name(struct writer *writer, enum fast_commit_tag tag, uint32_t parent,
                       uint32_t ino, const char *text)
{
    struct name name = name_of(text);
    uint8_t *value = begin_record(writer, tag, 8 + name.length);
    le32enc(value, parent);
    le32enc(value + 4, ino);
    memcpy(value + 8, name.text, name.length);
}

static void write_inode(struct writer *writer, uint32_t ino, const char *model, uint32_t generation)
{
    const struct base *base = writer->base;
    uint8_t *value = begin_record(writer, FAST_INODE, 4 + sizeof(struct ext2_inode_large));
    le32enc(value, ino);
    memcpy(value + 4, base->image.bytes + base_find_region(base, model)->at,
           sizeof(struct ext2_inode_large));
    le32enc(value + 4 + offsetof(struct ext2_inode_large, i_generation), generation);
}

/* With a tail, whose sum is 0 like all the others, or with padding. */
static void end_block(struct writer *writer, enum fast_commit_tag tag)
{
    size_t rest = writer->base->geometry.block_bytes - writer->at - HEADER_BYTES;
    le32enc(begin_record(writer, tag, rest), writer->sequence);
    writer->position++;
    writer->at = 0;
}

void base_write_fast_commits(struct base *base, uint32_t position, uint32_t sequence)
{
    struct writer *writer =
        &(struct writer){.base = base, .sequence = sequence, .position = position};
    uint32_t free_pblk = base->geometry.block_count - 40;
    uint32_t six = base_ino(base, "inode:/six");
    uint32_t hashed = base_ino(base, "inode:/hashed");

    WRITE_NAMES(writer, FAST_HEAD, 0, sequence);
    write_inode(writer, NEW_FOLDER, "inode:/empty", 1);
    write_name(writer, FAST_CREATE, EXT2_ROOT_INO, NEW_FOLDER, "fast");
    write_inode(writer, NEW_FILE, "inode:/four", 1);
    WRITE_NAMES(writer, FAST_ADD_RANGE, NEW_FILE, 0, 2, free_pblk);
    WRITE_NAMES(writer, FAST_ADD_RANGE, NEW_FILE, 5, UNWRITTEN + 3, free_pblk + 2);
    write_name(writer, FAST_CREATE, NEW_FOLDER, NEW_FILE, "new");
    end_block(writer, FAST_TAIL);

    write_name(writer, FAST_LINK, hashed, NEW_FILE, "moved");
    write_name(writer, FAST_UNLINK, NEW_FOLDER, NEW_FILE, "new");
    WRITE_NAMES(writer, FAST_DELETE_RANGE, base_ino(base, "inode:/fragments"), 9, 30);
    end_block(writer, FAST_PADDING);
    WRITE_NAMES(writer, FAST_ADD_RANGE, six, 2, 4, free_pblk + 10);
    write_inode(writer, six, "inode:/six", 0);
    end_block(writer, FAST_TAIL);

    write_name(writer, FAST_UNLINK, hashed, NEW_FILE, "moved");
    write_inode(writer, NEW_FILE, "inode:/four", 2);
    WRITE_NAMES(writer, FAST_ADD_RANGE, NEW_FILE, 1, 4, free_pblk + 1);
    write_name(writer, FAST_CREATE, NEW_FOLDER, NEW_FILE, "again");
    write_name(writer, FAST_LINK, NEW_FOLDER, base_ino(base, "inode:/doomed"), "saved");
    end_block(writer, FAST_TAIL);
}
