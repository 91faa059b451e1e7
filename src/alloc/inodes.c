#include "alloc/inodes.h"

#include "alloc/bitmaps.h"
#include "alloc/quarantine.h"
#include "base/bitmap.h"

static uint32_t preferred_group(struct volume *volume, uint32_t parent_ino, bool is_directory)
{
    const struct geometry *geometry = &volume->geometry;
    if (!is_directory || parent_ino != EXT2_ROOT_INO)
        return group_of_inode(geometry, parent_ino);
    uint32_t flexes = div_round_up(geometry->group_count, geometry->groups_per_flex);
    return volume->top_directory_turn++ % flexes * geometry->groups_per_flex;
}

/* e2fsck rejects a group that has inodes in use while its block bitmap is uninitialised. */
static int initialise_block_bitmap(struct handle *handle, struct volume *volume, uint32_t number)
{
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_BLOCKS, &bitmap);
    if (err && volume->groups[number].has_lost_blocks)
        group_bitmap_give_up(volume, number, BITMAP_OF_INODES);
    if (err)
        return err;
    pthread_mutex_lock(&volume->groups[number].mutex);
    group_bitmap_end_change(handle, volume, number, BITMAP_OF_BLOCKS, bitmap);
    page_put(volume->cache, bitmap);
    return 0;
}

static void take_slot(const struct geometry *geometry, struct group_record *record, uint32_t slot,
                      struct inode_grant *grant)
{
    uint32_t ever_used = group_inodes_ever_used(geometry, record);
    uint32_t per_block = geometry->block_bytes / geometry->inode_bytes;
    grant->is_block_unused = slot - slot % per_block >= ever_used;
    grant->skipped = slot - min_u64(slot, ever_used);
    record->unused_inodes = geometry->inodes_per_group - max_u64(ever_used, slot + 1);
    record->free_inodes--;
}

/* Takes the group's first free number that is not below `least_ino`. */
static int try_group(struct handle *handle, struct volume *volume, uint32_t number,
                     uint32_t least_ino, bool is_directory, struct inode_grant *grant)
{
    const struct geometry *geometry = &volume->geometry;
    struct group *group = &volume->groups[number];
    struct group_record seen = group_snapshot(volume, number);
    if (seen.free_inodes == 0 || group->has_lost_inodes)
        return -ENOSPC;
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_INODES, &bitmap);
    if (!err && (seen.flags & EXT2_BG_BLOCK_UNINIT))
        err = initialise_block_bitmap(handle, volume, number);
    if (err) {
        page_put(volume->cache, bitmap);
        return err;
    }

    uint32_t first_ino = number * geometry->inodes_per_group + 1;
    uint32_t from = least_ino - min_u64(least_ino, first_ino);
    pthread_mutex_lock(&group->mutex);
    uint32_t slot =
        bitmap_find(bitmap->data, group->held_inodes, from, geometry->inodes_per_group, false);
    if (slot == geometry->inodes_per_group || group->has_lost_inodes) {
        pthread_mutex_unlock(&group->mutex);
        err = -ENOSPC;
    } else {
        bitmap_fill(bitmap->data, slot, 1, true);
        take_slot(geometry, &group->record, slot, grant);
        group->record.directories += is_directory;
        group_bitmap_end_change(handle, volume, number, BITMAP_OF_INODES, bitmap);
        volume->free_inodes--;
        grant->ino = first_ino + slot;
    }
    page_put(volume->cache, bitmap);
    return err;
}

uint32_t inode_numbers_usable(const struct volume *volume)
{
    uint32_t lost = volume->lost_inodes;
    return max_u64(volume->free_inodes, lost) - lost;
}

int inode_number_allocate(struct handle *handle, struct volume *volume, uint32_t parent_ino,
                          bool is_directory, struct inode_grant *grant)
{
    uint32_t groups = volume->geometry.group_count;
    uint32_t first = preferred_group(volume, parent_ino, is_directory);
    int failure = -ENOSPC;
    for (uint64_t i = 0; i < groups && inode_numbers_usable(volume) > 0; i++) {
        uint32_t number = (first + i) % groups;
        int err =
            try_group(handle, volume, number, volume->geometry.first_user_ino, is_directory, grant);
        if (err == -ENOSPC)
            continue;
        /* A failed read ends the search: one more, after a change, would abort the journal. */
        if (!err || !volume->groups[number].has_lost_inodes || !volume->continues_after_damage)
            return err;
        failure = err;
    }
    return failure;
}

int inode_number_is_used(struct volume *volume, uint32_t ino, bool *is_used)
{
    uint32_t number = group_of_inode(&volume->geometry, ino);
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_INODES, &bitmap);
    if (err)
        return err;
    pthread_mutex_lock(&volume->groups[number].mutex);
    *is_used = bitmap_test(bitmap->data, (ino - 1) % volume->geometry.inodes_per_group);
    pthread_mutex_unlock(&volume->groups[number].mutex);
    page_put(volume->cache, bitmap);
    return 0;
}

int inode_number_claim(struct handle *handle, struct volume *volume, uint32_t ino,
                       bool is_directory, struct inode_grant *grant)
{
    uint32_t number = group_of_inode(&volume->geometry, ino);
    int err = try_group(handle, volume, number, ino, is_directory, grant);
    if (err == -ENOSPC || (!err && grant->ino != ino))
        return group_bitmap_damaged(volume, number, BITMAP_OF_INODES,
                                    "a fast commit takes an inode that it shows in use");
    return err;
}

int inode_number_disown(struct handle *handle, struct volume *volume, uint32_t ino,
                        bool is_directory)
{
    uint32_t number = group_of_inode(&volume->geometry, ino);
    uint32_t slot = (ino - 1) % volume->geometry.inodes_per_group;
    struct group *group = &volume->groups[number];
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_INODES, &bitmap);
    /* Under a damaged bitmap the number leaks: failing now would abort the journal. */
    if (err)
        return group->has_lost_inodes ? 0 : err;

    pthread_mutex_lock(&group->mutex);
    if (bitmap_test(bitmap->data, slot)) {
        bitmap_fill(bitmap->data, slot, 1, false);
        group->record.free_inodes++;
        group->record.directories -= is_directory && group->record.directories > 0;
        if (!group->held_inodes)
            group->held_inodes = must_zalloc(volume->geometry.block_bytes);
        bitmap_fill(group->held_inodes, slot, 1, true);
        volume->lost_inodes += group->has_lost_inodes;
        group_bitmap_end_change(handle, volume, number, BITMAP_OF_INODES, bitmap);
    } else {
        pthread_mutex_unlock(&group->mutex);
        err = group_bitmap_damaged(volume, number, BITMAP_OF_INODES,
                                   "it shows an inode in use as free");
    }
    page_put(volume->cache, bitmap);
    return err;
}

/* With the group's mutex held. False where a damaged bitmap kept the number from being disowned. */
static bool end_hold(struct group *group, uint32_t slot)
{
    bool was_held = group->held_inodes && bitmap_test(group->held_inodes, slot);
    if (was_held)
        bitmap_fill(group->held_inodes, slot, 1, false);
    return was_held;
}

int inode_number_reown(struct handle *handle, struct volume *volume, uint32_t ino)
{
    uint32_t number = group_of_inode(&volume->geometry, ino);
    uint32_t slot = (ino - 1) % volume->geometry.inodes_per_group;
    struct group *group = &volume->groups[number];
    struct page *bitmap;
    int err = group_bitmap_get(volume, number, BITMAP_OF_INODES, &bitmap);
    if (err)
        return err;
    pthread_mutex_lock(&group->mutex);
    if (end_hold(group, slot)) {
        bitmap_fill(bitmap->data, slot, 1, true);
        group->record.free_inodes--;
        volume->lost_inodes -= group->has_lost_inodes;
    }
    group_bitmap_end_change(handle, volume, number, BITMAP_OF_INODES, bitmap);
    page_put(volume->cache, bitmap);
    return 0;
}

void inode_number_end_hold(struct volume *volume, uint32_t ino)
{
    struct group *group = &volume->groups[group_of_inode(&volume->geometry, ino)];
    pthread_mutex_lock(&group->mutex);
    volume->free_inodes += end_hold(group, (ino - 1) % volume->geometry.inodes_per_group);
    pthread_mutex_unlock(&group->mutex);
}

void inode_number_free_disowned(struct volume *volume, uint32_t ino)
{
    if (volume->quarantine)
        quarantine_add_inode(volume->quarantine, ino);
    else
        inode_number_end_hold(volume, ino);
}

int inode_number_free(struct handle *handle, struct volume *volume, uint32_t ino, bool is_directory)
{
    int err = inode_number_disown(handle, volume, ino, is_directory);
    inode_number_free_disowned(volume, ino);
    return err;
}
