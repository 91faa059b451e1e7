/*
 * Searching the inode tables for immutable and append-only files. Only an open can refuse a shared
 * mapping of one, so a mount that may become writable needs its opens unless there are none.
 */
#include "fs/internal.h"

/* What one call reads, where a read counts as at least the second. */
#define STEP_BYTES MIB
#define LEAST_READ_BYTES (32 * KIB)

static bool is_guarded(const struct fs *fs, uint32_t ino, const struct ext2_inode *slot)
{
    /* Quota files are immutable, but have no name. */
    return S_ISREG(slot->i_mode) && slot->i_links_count > 0 && (slot->i_flags & GUARDING_FLAGS) &&
           ino >= fs->volume.geometry.first_user_ino && ino != fs->volume.super->s_prj_quota_inum;
}

/* Past the cache, whose contents are of more use than these. Returns the bytes that it read. */
static size_t search_next_slots(struct fs *fs, uint8_t table[STEP_BYTES])
{
    const struct geometry *geometry = &fs->volume.geometry;
    struct guarded_search *search = &fs->guarded_search;
    struct group_record group = group_snapshot(&fs->volume, search->group);
    uint32_t end =
        group.free_inodes == geometry->inodes_per_group
            ? 0
            : min_u64(group_inodes_ever_used(geometry, &group), geometry->inodes_per_group);
    uint64_t from = (uint64_t)search->slot * geometry->inode_bytes;
    size_t bytes = round_up(min_u64((uint64_t)end * geometry->inode_bytes - from, STEP_BYTES),
                            geometry->block_bytes);
    bool is_clear =
        bytes == 0 || device_read(fs->device, (group.inode_table << geometry->block_shift) + from,
                                  table, bytes) == 0;
    for (size_t at = 0; is_clear && at < bytes && search->slot < end; at += geometry->inode_bytes)
        is_clear = !is_guarded(fs, search->group * geometry->inodes_per_group + ++search->slot,
                               (const void *)(table + at));
    if (!is_clear) {
        search->outcome = FS_OPENS_NEEDED;
    } else if (search->slot == end) {
        search->slot = 0;
        if (++search->group == geometry->group_count)
            search->outcome = FS_OPENS_NEEDLESS;
    }
    return bytes;
}

enum fs_opens guarded_files_search(struct fs *fs)
{
    struct guarded_search *search = &fs->guarded_search;
    if (search->outcome != FS_OPENS_UNDECIDED || atomic_exchange(&search->is_running, true))
        return search->outcome;
    uint8_t *table = must_alloc_aligned(fs->volume.geometry.block_bytes, STEP_BYTES);
    for (size_t spent = 0; spent < STEP_BYTES && search->outcome == FS_OPENS_UNDECIDED;) {
        size_t bytes = search_next_slots(fs, table);
        spent += bytes ? max_u64(bytes, LEAST_READ_BYTES) : 0;
    }
    free(table);
    search->is_running = false;
    return search->outcome;
}
