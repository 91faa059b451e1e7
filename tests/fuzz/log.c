/* Transactions for a base's journal. They hold its blocks as they are, so replay does no harm. */
#include "base.h"

#include "format/jbd2.h"

enum {
    COPIES = 3,
    LISTED_BYTES = 80,
};

struct writer {
    struct base *base;
    struct jbd2_super super;
    uint32_t position;
};

static uint8_t *next_block(struct writer *writer)
{
    uint8_t *block = base_file_block(writer->base, EXT2_JOURNAL_INO, writer->position);
    if (++writer->position == writer->super.end)
        writer->position = writer->super.first;
    return block;
}

static uint8_t *next_control_block(struct writer *writer, const char *kind, unsigned number)
{
    uint8_t *block = next_block(writer);
    base_add_region(writer->base, JOURNAL, block, LISTED_BYTES, "log-%s:%u", kind, number)
        ->is_big_endian = true;
    return block;
}

static void write_transaction(struct writer *writer, unsigned number, const char *const *names)
{
    struct base *base = writer->base;
    const struct jbd2_super *super = &writer->super;
    uint32_t sequence = super->sequence + number;
    struct region logged[COPIES];
    struct jbd2_tag tags[COPIES];
    for (unsigned i = 0; i < COPIES; i++) {
        const struct region *region = base_find_region(base, names[i]);
        ASSERT(region);
        logged[i] = *region;
        tags[i] = (struct jbd2_tag){.pblk = region->at / super->block_bytes};
    }
    jbd2_descriptor_encode(super, sequence, tags, COPIES,
                           next_control_block(writer, "descriptor", number));
    for (unsigned i = 0; i < COPIES; i++) {
        uint8_t *copy =
            memcpy(next_block(writer), base->image.bytes + tags[i].pblk * super->block_bytes,
                   super->block_bytes);
        base_add_region(base, JOURNAL, copy + logged[i].at % super->block_bytes,
                        min_u64(logged[i].bytes, 104), "copy:%s", names[i]);
    }
    uint64_t revoked[] = {tags[COPIES - 1].pblk, base->geometry.block_count - 1};
    jbd2_revoke_encode(super, sequence, revoked, ARRAY_LEN(revoked),
                       next_control_block(writer, "revoke", number));
    jbd2_commit_encode(super, sequence, (struct timespec){.tv_sec = 100 + number}, JBD2_EMPTY_SUM,
                       next_control_block(writer, "commit", number));
}

void base_write_log(struct base *base, uint32_t journal_features, uint32_t start)
{
    static const char *const transactions[][COPIES] = {
        {"super", "group:0", "entry:/file"},
        {"extents:journal:0", "inode:/", "extents:/six:1"},
        {"entry:/file", "inode:/file", "inode-bitmap:0"},
    };
    struct writer writer = {.base = base, .position = start};
    uint8_t *block = base_file_block(base, EXT2_JOURNAL_INO, 0);
    ASSERT(!jbd2_super_decode(block, &writer.super));
    writer.super.incompat = JBD2_INCOMPAT_REVOKE | journal_features;
    jbd2_super_encode(&writer.super, block);
    /* The log's end depends on the features. */
    ASSERT(!jbd2_super_decode(block, &writer.super));
    base_add_region(base, JOURNAL, block, 48, "log-super")->is_big_endian = true;
    base->log_start = start;
    for (unsigned number = 0; number < ARRAY_LEN(transactions); number++)
        write_transaction(&writer, number, transactions[number]);
    if (journal_features & JBD2_INCOMPAT_FAST_COMMIT)
        base_write_fast_commits(base, jbd2_fast_commit_position(&writer.super),
                                writer.super.sequence + ARRAY_LEN(transactions));
}
