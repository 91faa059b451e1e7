#include "alloc/bitmaps.h"

#include "alloc/space.h"
#include "base/bitmap.h"

/* What a descriptor says of a bitmap cannot change while that bitmap is being loaded. */
struct expectation {
    struct volume *volume;
    uint32_t number;
    enum bitmap_kind kind;
};

static uint16_t uninitialised_flag(enum bitmap_kind kind)
{
    return kind == BITMAP_OF_BLOCKS ? EXT2_BG_BLOCK_UNINIT : EXT2_BG_INODE_UNINIT;
}

static uint32_t checksum(const struct geometry *geometry, enum bitmap_kind kind,
                         const uint8_t *bitmap)
{
    uint32_t bits = kind == BITMAP_OF_BLOCKS ? geometry->blocks_per_group >> geometry->cluster_shift
                                             : geometry->inodes_per_group;
    return group_bitmap_checksum(geometry, bitmap, bits);
}

static uint32_t bits_in_use(const struct expectation *expected)
{
    const struct geometry *geometry = &expected->volume->geometry;
    return expected->kind == BITMAP_OF_BLOCKS ? group_cluster_count(geometry, expected->number)
                                              : geometry->inodes_per_group;
}

static bool synthesise(const void *context, uint8_t *bitmap)
{
    const struct expectation *expected = context;
    if (!(group_snapshot(expected->volume, expected->number).flags &
          uninitialised_flag(expected->kind)))
        return false;
    uint32_t block_bytes = expected->volume->geometry.block_bytes;
    uint32_t bits = bits_in_use(expected);
    memset(bitmap, 0, block_bytes);
    bitmap_fill(bitmap, bits, block_bytes * 8 - bits, true);
    if (expected->kind == BITMAP_OF_BLOCKS)
        system_zones_mark_in_bitmap(expected->volume, expected->number, bitmap);
    return true;
}

static const char *verify_against(const struct expectation *expected,
                                  const struct group_record *record, const uint8_t *bitmap)
{
    bool of_blocks = expected->kind == BITMAP_OF_BLOCKS;
    uint32_t stored = of_blocks ? record->block_bitmap_checksum : record->inode_bitmap_checksum;
    if (!(record->flags & uninitialised_flag(expected->kind)) &&
        stored != checksum(&expected->volume->geometry, expected->kind, bitmap))
        return BAD_CHECKSUM;
    uint32_t free_count = of_blocks ? record->free_clusters : record->free_inodes;
    if (bitmap_count_clear(bitmap, bits_in_use(expected)) != free_count)
        return "it disagrees with the group's free count";
    return NULL;
}

static const char *verify(const void *context, uint64_t pblk UNUSED, uint8_t *bitmap)
{
    const struct expectation *expected = context;
    struct group_record record = group_snapshot(expected->volume, expected->number);
    return verify_against(expected, &record, bitmap);
}

const char *group_verify_change(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                                const struct page *bitmap)
{
    struct group_record stored;
    const char *problem = group_load(volume, number, &stored);
    if (!problem && !group_lies_in_volume(&volume->geometry, &stored))
        problem = "its descriptor points outside the volume";
    return problem
               ? problem
               : verify_against(&(struct expectation){volume, number, kind}, &stored, bitmap->data);
}

void group_bitmap_give_up(struct volume *volume, uint32_t number, enum bitmap_kind kind)
{
    struct group *group = &volume->groups[number];
    if (kind == BITMAP_OF_BLOCKS) {
        space_write_off(volume, group);
        return;
    }
    pthread_mutex_lock(&group->mutex);
    if (!atomic_exchange(&group->has_lost_inodes, true))
        volume->lost_inodes += group->record.free_inodes;
    pthread_mutex_unlock(&group->mutex);
}

int group_bitmap_damaged(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                         const char *problem)
{
    group_bitmap_give_up(volume, number, kind);
    return volume_damaged(volume, problem, "the %s bitmap of group %" PRIu32,
                          kind == BITMAP_OF_BLOCKS ? "block" : "inode", number);
}

int group_bitmap_get(struct volume *volume, uint32_t number, enum bitmap_kind kind,
                     struct page **bitmap)
{
    const struct group_record *record = &volume->groups[number].record;
    bool of_blocks = kind == BITMAP_OF_BLOCKS;
    struct buffer_type type = {
        .kind = buffer_kind(of_blocks ? KIND_BLOCK_BITMAP : KIND_INODE_BITMAP, number),
        .verify = verify,
        .synthesise = synthesise,
        .context = &(struct expectation){volume, number, kind},
    };
    int err =
        volume_read(volume, of_blocks ? record->block_bitmap : record->inode_bitmap, &type, bitmap);
    if (err == -EUCLEAN || err == -EBADMSG)
        group_bitmap_give_up(volume, number, kind);
    return err;
}

void group_bitmap_end_change(struct handle *handle, struct volume *volume, uint32_t number,
                             enum bitmap_kind kind, struct page *bitmap)
{
    struct group *group = &volume->groups[number];
    uint32_t sum = checksum(&volume->geometry, kind, bitmap->data);
    if (kind == BITMAP_OF_BLOCKS)
        group->record.block_bitmap_checksum = sum;
    else
        group->record.inode_bitmap_checksum = sum;
    group->record.flags &= ~uninitialised_flag(kind);
    struct page *descriptors = group_store(volume, number);
    pthread_mutex_unlock(&group->mutex);
    journal_dirty(handle, bitmap);
    journal_dirty(handle, descriptors);
}
