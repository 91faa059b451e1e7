/* The blocks that no file may own: superblocks, descriptors, bitmaps, inode tables, the journal. */
#include "alloc/bitmaps.h"

#include "base/bitmap.h"

static void add_zone(struct volume *volume, uint64_t first, uint64_t count)
{
    if (count == 0)
        return;
    volume->system_zones = grow_array(volume->system_zones, &volume->system_zone_capacity,
                                      volume->system_zone_count + 1, sizeof(*volume->system_zones));
    volume->system_zones[volume->system_zone_count++] = (struct block_range){first, first + count};
}

static int compare_zones(const void *a, const void *b)
{
    return compare_u64(((const struct block_range *)a)->first,
                       ((const struct block_range *)b)->first);
}

static void sort_and_merge(struct volume *volume)
{
    struct block_range *zones = volume->system_zones;
    qsort(zones, volume->system_zone_count, sizeof(*zones), compare_zones);
    size_t last = 0;
    for (size_t i = 1; i < volume->system_zone_count; i++) {
        if (zones[i].first < zones[last].end && !*volume->flaw.text)
            give_reason(&volume->flaw, 0, "is damaged (two structures share block %" PRIu64 ")",
                        zones[i].first);
        if (zones[i].first <= zones[last].end)
            zones[last].end = max_u64(zones[last].end, zones[i].end);
        else
            zones[++last] = zones[i];
    }
    volume->system_zone_count = last + 1;
}

void system_zones_add_groups(struct volume *volume)
{
    const struct geometry *geometry = &volume->geometry;
    add_zone(volume, 0, geometry->first_data_block);
    for (uint32_t number = 0; number < geometry->group_count; number++) {
        const struct group_record *record = &volume->groups[number].record;
        add_zone(
            volume, group_first_block(geometry, number),
            min_u64(group_backup_blocks(geometry, number), group_block_count(geometry, number)));
        add_zone(volume, record->block_bitmap, 1);
        add_zone(volume, record->inode_bitmap, 1);
        add_zone(volume, record->inode_table, geometry->inode_table_blocks);
    }
    sort_and_merge(volume);
}

void system_zones_add_journal(struct volume *volume, const struct extent *extents, size_t count)
{
    for (size_t i = 0; i < count; i++)
        add_zone(volume, extents[i].pblk, extents[i].length);
    sort_and_merge(volume);
}

static size_t first_zone_ending_after(const struct volume *volume, uint64_t pblk)
{
    size_t low = 0;
    size_t high = volume->system_zone_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (volume->system_zones[middle].end <= pblk)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool blocks_are_ordinary(const struct volume *volume, uint64_t pblk, uint64_t count)
{
    if (pblk >= volume->geometry.block_count || count > volume->geometry.block_count - pblk)
        return false;
    size_t next = first_zone_ending_after(volume, pblk);
    return next == volume->system_zone_count || volume->system_zones[next].first >= pblk + count;
}

void system_zones_mark_in_bitmap(const struct volume *volume, uint32_t group, uint8_t *bitmap)
{
    uint64_t first = group_first_block(&volume->geometry, group);
    uint64_t end = first + group_block_count(&volume->geometry, group);
    for (size_t i = first_zone_ending_after(volume, first);
         i < volume->system_zone_count && volume->system_zones[i].first < end; i++) {
        uint64_t from = max_u64(volume->system_zones[i].first, first);
        struct clusters run =
            clusters_of(&volume->geometry, from, min_u64(volume->system_zones[i].end, end) - from);
        bitmap_fill(bitmap, run.start, run.count, true);
    }
}

uint64_t system_zones_total_blocks(const struct volume *volume)
{
    uint64_t total = 0;
    for (size_t i = 0; i < volume->system_zone_count; i++)
        total += volume->system_zones[i].end - volume->system_zones[i].first;
    return total;
}
