#include "alloc/volume.h"

#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

enum {
    MAX_POOL_BLOCKS = 4096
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

int volume_read(struct volume *volume, uint64_t pblk, const struct buffer_type *type,
                struct page **buffer)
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
    };
    const char *problem;
    int err = buffer_get(volume->cache, pblk, type, buffer, &problem);
    if (!problem)
        return err;
    return volume_damaged(volume, problem, "block %" PRIu64 " of %s %" PRIu32, pblk,
                          places[type->kind >> 32], (uint32_t)type->kind);
}

static void *descriptor_of(const struct volume *volume, uint32_t number, struct page **buffer)
{
    uint64_t offset = (uint64_t)number * volume->geometry.descriptor_bytes;
    *buffer = volume->descriptor_buffers[offset / volume->geometry.block_bytes];
    return (*buffer)->data + offset % volume->geometry.block_bytes;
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
    /* The superblock's free counts are only hints. */
    for (uint32_t number = 0; number < geometry->group_count; number++) {
        struct group *group = &volume->groups[number];
        struct page *buffer;
        const char *problem = group_record_decode(
            geometry, number, descriptor_of(volume, number, &buffer), &group->record);
        if (problem)
            return volume_damaged(volume, problem, "the descriptor of group %" PRIu32, number);
        group->longest_free = group->record.free_blocks;
        volume->space.free_blocks += (uint64_t)group->record.free_blocks << geometry->cluster_shift;
        volume->free_inodes += group->record.free_inodes;
    }
    return 0;
}

int volume_open(struct volume *volume, struct cache *cache, const struct geometry *geometry)
{
    *volume = (struct volume){
        .geometry = *geometry,
        .device = cache->device,
        .cache = cache,
        .descriptor_buffers = must_zalloc(geometry->descriptor_blocks * sizeof(struct page *)),
        .groups = must_zalloc(geometry->group_count * sizeof(struct group)),
        .space.pool_blocks = min_u64(geometry->block_count / 50, MAX_POOL_BLOCKS),
    };
    struct buffer_type type = {.kind = buffer_kind(KIND_SUPERBLOCK, 0)};
    int err = volume_read(volume, superblock_pblk(geometry), &type, &volume->super_buffer);
    if (err)
        return err;
    volume->super = superblock_in(geometry, volume->super_buffer->data);
    err = load_descriptors(volume);
    return err ? err : zones_add_groups(volume);
}

void volume_close(struct volume *volume)
{
    if (!volume->cache)
        return;
    page_put(volume->cache, volume->super_buffer);
    pages_put(volume->cache, volume->descriptor_buffers, volume->geometry.descriptor_blocks);
    pages_drop(volume->cache, &volume->cache->metadata, 0, UINT64_MAX);
    for (uint32_t number = 0; number < volume->geometry.group_count; number++)
        free(volume->groups[number].held);
    free(volume->descriptor_buffers);
    free(volume->groups);
    free(volume->space.held);
    free(volume->zones);
    *volume = (struct volume){0};
}
