/* The features that a volume gains when a file first needs them, as it does under Linux. */
#include "alloc/volume.h"

static void turn_on(struct handle *handle, struct volume *volume, atomic_bool *is_on,
                    uint32_t *word, uint32_t feature)
{
    if (*is_on)
        return;
    lock_exclusive(&volume->super_lock, RANK_ORPHANS);
    if (!*is_on) {
        superblock_allow_features(volume->super);
        *word |= feature;
        superblock_seal(&volume->geometry, volume->super);
        journal_dirty_unplanned(handle, volume->super_buffer);
        *is_on = true;
    }
    unlock(&volume->super_lock, RANK_ORPHANS);
}

void volume_need_xattrs(struct handle *handle, struct volume *volume)
{
    turn_on(handle, volume, &volume->has_xattrs, &volume->super->s_feature_compat,
            EXT2_FEATURE_COMPAT_EXT_ATTR);
}

void volume_need_file_size(struct handle *handle, struct volume *volume, uint64_t bytes)
{
    if (bytes > INT32_MAX)
        turn_on(handle, volume, &volume->has_large_file, &volume->super->s_feature_ro_compat,
                EXT2_FEATURE_RO_COMPAT_LARGE_FILE);
}
