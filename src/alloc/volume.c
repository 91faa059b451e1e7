#include "alloc/volume.h"

#include "alloc/quarantine.h"
#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

enum {
    MAX_POOL_CLUSTERS = 4096
};

int volume_damaged(struct volume *volume, const char *problem, const char *format, ...)
{
    char place[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(place, sizeof(place), format, arguments);
    va_end(arguments);
    if (log_allowed())
        log_line("%s: %s is damaged (%s); run e2fsck while it is not mounted", volume->device->path,
                 place, problem);
    if (!atomic_exchange(&volume->is_damaged, true) && volume->on_damage)
        volume->on_damage(volume->context);
    return problem_errno(problem);
}

int volume_block_damaged(struct volume *volume, uint64_t pblk, uint64_t kind, const char *problem)
{
    static const char *const places[] = {
        [KIND_SUPERBLOCK] = "the superblock of group",
        [KIND_DESCRIPTORS] = "the descriptors in group",
        [KIND_BLOCK_BITMAP] = "the block bitmap of group",
        [KIND_INODE_BITMAP] = "the inode bitmap of group",
        [KIND_INODE_TABLE] = "the inode table of group",
        [KIND_EXTENT_NODE] = "the extent tree of inode",
        [KIND_INDIRECT] = "the indirect blocks of inode",
        [KIND_DOUBLE_INDIRECT] = "the indirect blocks of inode",
        [KIND_TRIPLE_INDIRECT] = "the indirect blocks of inode",
        [KIND_DIR_LEAF] = "directory",
        [KIND_HTREE_ROOT] = "the index of directory",
        [KIND_HTREE_NODE] = "the index of directory",
        [KIND_SYMLINK] = "symlink",
        [KIND_XATTRS] = "the xattrs in group",
        [KIND_XATTR_VALUE] = "the xattr value in inode",
        [KIND_ORPHAN_FILE] = "the orphan file, inode",
        [KIND_QUOTA] = "the quota file, inode",
    };
    return volume_damaged(volume, problem, "block %" PRIu64 " of %s %" PRIu32, pblk,
                          places[kind >> 32], (uint32_t)kind);
}

int volume_read(struct volume *volume, uint64_t pblk, const struct buffer_type *type,
                struct page **buffer)
{
    const char *problem;
    int err = buffer_get(volume->cache, pblk, type, buffer, &problem);
    return problem ? volume_block_damaged(volume, pblk, type->kind, problem) : err;
}

static void *descriptor_of(const struct volume *volume, uint32_t number, struct page **buffer)
{
    uint64_t offset = (uint64_t)number * volume->geometry.descriptor_bytes;
    *buffer = volume->descriptor_buffers[offset / volume->geometry.block_bytes];
    return (*buffer)->data + offset % volume->geometry.block_bytes;
}

const char *group_load(const struct volume *volume, uint32_t number, struct group_record *record)
{
    struct page *buffer;
    return group_record_decode(&volume->geometry, number, descriptor_of(volume, number, &buffer),
                               record);
}

struct page *group_store(struct volume *volume, uint32_t number)
{
    struct page *buffer;
    group_record_encode(&volume->geometry, number, &volume->groups[number].record,
                        descriptor_of(volume, number, &buffer));
    return buffer;
}

struct group_record group_snapshot(struct volume *volume, uint32_t number)
{
    struct group *group = &volume->groups[number];
    pthread_mutex_lock(&group->mutex);
    struct group_record record = group->record;
    pthread_mutex_unlock(&group->mutex);
    return record;
}

/* A count that cannot be right promises no space. The superblock's counts are only hints. */
static void count_free_space(struct volume *volume, uint32_t number)
{
    const struct geometry *geometry = &volume->geometry;
    struct group *group = &volume->groups[number];
    const struct group_record *record = &group->record;
    group->has_lost_blocks = !group_block_count_is_possible(geometry, number, record);
    /* Allocating the first inode of a BLOCK_UNINIT group needs the group's block bitmap. */
    group->has_lost_inodes = !group_inode_counts_are_possible(geometry, record) ||
                             (group->has_lost_blocks && (record->flags & EXT2_BG_BLOCK_UNINIT));
    volume->miscounted_groups += group->has_lost_blocks || group->has_lost_inodes;
    if (!group->has_lost_blocks) {
        group->longest_free = record->free_clusters;
        volume->space.free_clusters += record->free_clusters;
    }
    if (!group->has_lost_inodes)
        volume->free_inodes += record->free_inodes;
}

static int load_group(struct volume *volume, uint32_t number)
{
    const struct geometry *geometry = &volume->geometry;
    struct group_record *record = &volume->groups[number].record;
    const char *problem = group_load(volume, number, record);
    bool is_readable = group_lies_in_volume(geometry, record);
    if (!is_readable)
        problem = "a bitmap or inode table lies outside the volume";
    if (problem && (!is_readable || !*volume->flaw.text))
        give_reason(&volume->flaw, 0, "has a damaged descriptor for group %" PRIu32 " (%s)", number,
                    problem);
    count_free_space(volume, number);
    return is_readable ? 0 : -EUCLEAN;
}

static int load_descriptors(struct volume *volume)
{
    const struct geometry *geometry = &volume->geometry;
    struct buffer_type type = {.kind = buffer_kind(KIND_DESCRIPTORS, 0)};
    for (uint32_t i = 0; i < geometry->descriptor_blocks; i++) {
        int err = volume_read(volume, descriptor_block_pblk(geometry, i), &type,
                              &volume->descriptor_buffers[i]);
        if (err)
            return err;
    }
    int err = 0;
    for (uint32_t number = 0; !err && number < geometry->group_count; number++)
        err = load_group(volume, number);
    return err;
}

int volume_open(struct volume *volume, struct cache *cache, const struct geometry *geometry)
{
    *volume = (struct volume){
        .geometry = *geometry,
        .device = cache->device,
        .cache = cache,
        .descriptor_buffers = must_zalloc(geometry->descriptor_blocks * sizeof(struct page *)),
        .groups = must_zalloc(geometry->group_count * sizeof(struct group)),
        .space.reserves =
            sched_alloc_per_worker(cache->device->sched, sizeof(struct worker_reserve)),
        .space.pool_clusters =
            min_u64(clusters_for(geometry, geometry->block_count) / 50, MAX_POOL_CLUSTERS),
    };
    struct buffer_type type = {.kind = buffer_kind(KIND_SUPERBLOCK, 0)};
    int err = volume_read(volume, superblock_pblk(geometry), &type, &volume->super_buffer);
    if (err)
        return err;
    volume->super = superblock_in(geometry, volume->super_buffer->data);
    volume->has_xattrs = volume->super->s_feature_compat & EXT2_FEATURE_COMPAT_EXT_ATTR;
    volume->has_large_file = volume->super->s_feature_ro_compat & EXT2_FEATURE_RO_COMPAT_LARGE_FILE;
    err = load_descriptors(volume);
    if (!err)
        system_zones_add_groups(volume);
    return err;
}

void volume_close(struct volume *volume)
{
    quarantine_destroy(volume->quarantine);
    if (!volume->cache)
        return;
    page_put(volume->cache, volume->super_buffer);
    pages_put(volume->cache, volume->descriptor_buffers, volume->geometry.descriptor_blocks);
    pages_drop(volume->cache, &volume->cache->metadata, 0, UINT64_MAX);
    for (uint32_t number = 0; number < volume->geometry.group_count; number++) {
        free(volume->groups[number].held);
        free(volume->groups[number].held_inodes);
    }
    free(volume->descriptor_buffers);
    free(volume->groups);
    free(volume->space.held);
    free(volume->space.reserves);
    free(volume->system_zones);
    *volume = (struct volume){0};
}
