/* Finding a superblock that we can use, and pointing to a backup when the first is no good. */
#include "base/log.h"
#include "fs/internal.h"
#include "source/source.h"

/* A multiple of every sector size that we accept. */
#define PROBE_BYTES (4 * KIB)
/* Group 1 starts within this much, whatever its size, if blocks are up to 4 KiB. */
#define SCAN_BYTES (129 * MIB)
#define SCAN_STEP_BYTES MIB

static int check_size(const struct device *device, const struct geometry *geometry,
                      struct reason *refusal)
{
    if (geometry->block_bytes < device->lba_bytes)
        return give_reason(refusal, -EINVAL,
                           "has %" PRIu32 "-byte blocks, smaller than the device's %" PRIu32
                           "-byte LBA; make it with mke2fs -b %" PRIu32,
                           geometry->block_bytes, device->lba_bytes, device->lba_bytes);
    if (geometry->block_count > device->size_bytes >> geometry->block_shift)
        return give_reason(refusal, -EINVAL,
                           "is shorter than its superblock says (%" PRIu64 " of %" PRIu64
                           " bytes); copy it again in full",
                           device->size_bytes, geometry->block_count << geometry->block_shift);
    return 0;
}

/* Completes a verdict that has only the superblock, which lay at byte `at`. */
static int judge(const struct device *device, uint64_t at, struct fs_verdict *verdict,
                 struct reason *refusal)
{
    const struct ext2_super_block *super = &verdict->super;
    struct geometry *geometry = &verdict->geometry;
    bool is_backup = at != SUPERBLOCK_AT;
    if (!superblock_has_magic(super))
        return is_backup
                   ? give_reason(refusal, -EINVAL,
                                 "has no superblock at sb=%" PRIu64 "; check that it counts in KiB",
                                 at / KIB)
                   : give_reason(refusal, -EINVAL,
                                 "is not an ext4 volume; check the path, or make one with "
                                 "mke2fs -t ext4");
    /*
     * A power cut can tear the kernel's write of the superblock. Replay mends that, and we look
     * again.
     */
    bool is_dirty = super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER;
    bool may_be_torn = is_dirty && !is_backup;
    const char *problem = may_be_torn || superblock_checksum_ok(super) ? NULL : BAD_CHECKSUM;
    int err = problem ? 0 : check_features(device, verdict, is_backup, refusal);
    if (err)
        return err;
    if (!problem)
        problem = superblock_parse(super, geometry);
    if (!problem && is_backup)
        problem = superblock_set_backup(geometry, at);
    if (problem)
        return give_reason(refusal, problem_errno(problem),
                           "has a damaged superblock (%s); run e2fsck", problem);
    verdict->needs_replay = is_dirty && (super->s_feature_compat & EXT3_FEATURE_COMPAT_HAS_JOURNAL);
    return check_size(device, geometry, refusal);
}

/* What lies past the device's end reads as zeros. */
static int read_padded(struct device *device, uint64_t offset, uint8_t *memory, size_t bytes)
{
    uint64_t end = device->size_bytes / KIB * KIB;
    memset(memory, 0, bytes);
    return offset < end ? device_read(device, offset, memory, min_u64(bytes, end - offset)) : 0;
}

static int read_superblock(struct device *device, uint64_t at, struct ext2_super_block *super)
{
    uint8_t *around = must_alloc_aligned(PROBE_BYTES, PROBE_BYTES);
    int err = read_padded(device, at - at % PROBE_BYTES, around, PROBE_BYTES);
    memcpy(super, around + at % PROBE_BYTES, sizeof(*super));
    free(around);
    return err;
}

struct search {
    struct device *device;
    uint64_t found_at; /* 0 so far */
    uint32_t found_mkfs_time;
    bool has_failed_read;
};

/* A former volume may have left its backups too, so the newest wins. */
static void consider(struct search *search, uint64_t at, const struct ext2_super_block *super)
{
    if (!superblock_has_magic(super) || at == SUPERBLOCK_AT ||
        at == search->device->superblock_at ||
        (search->found_at && super->s_mkfs_time <= search->found_mkfs_time))
        return;
    struct fs_verdict verdict = {.super = *super};
    if (judge(search->device, at, &verdict, &(struct reason){0}) == 0) {
        search->found_at = at;
        search->found_mkfs_time = super->s_mkfs_time;
    }
}

static void try_layout(struct search *search, unsigned block_shift, uint64_t blocks_per_group)
{
    static const unsigned groups_with_backups[] = {1, 3, 5, 7, 9, 25, 27, 49};
    uint64_t first_data_block = SUPERBLOCK_AT >> block_shift;
    for (size_t i = 0; i < ARRAY_LEN(groups_with_backups); i++) {
        uint64_t at = (first_data_block + groups_with_backups[i] * blocks_per_group) << block_shift;
        struct ext2_super_block super;
        if (read_superblock(search->device, at, &super) == 0)
            consider(search, at, &super);
        else
            search->has_failed_read = true;
    }
}

static void try_usual_layouts(struct search *search)
{
    const uint64_t most_blocks = 65528;
    const uint64_t blocks_per_cluster = 16;
    for (unsigned shift = EXT2_MIN_BLOCK_LOG_SIZE;
         shift <= EXT2_MAX_BLOCK_LOG_SIZE && !search->has_failed_read; shift++) {
        uint64_t per_group = min_u64(UINT64_C(8) << shift, most_blocks);
        try_layout(search, shift, per_group);
        try_layout(search, shift, per_group * blocks_per_cluster);
    }
}

static void scan_start(struct search *search)
{
    uint8_t *chunk = must_alloc_aligned(PROBE_BYTES, SCAN_STEP_BYTES);
    uint64_t end = min_u64(SCAN_BYTES, search->device->size_bytes);
    for (uint64_t offset = 0; offset < end && !search->found_at; offset += SCAN_STEP_BYTES) {
        if (read_padded(search->device, offset, chunk, SCAN_STEP_BYTES) != 0)
            break;
        for (size_t at = 0; at < SCAN_STEP_BYTES; at += SUPERBLOCK_BYTES)
            consider(search, offset + at, (const void *)(chunk + at));
    }
    free(chunk);
}

/* A backup superblock's place in bytes, or 0. It is never the one that the mount has tried. */
static uint64_t find_backup(struct device *device)
{
    struct search search = {.device = device};
    try_usual_layouts(&search);
    if (!search.found_at && !search.has_failed_read)
        scan_start(&search);
    return search.found_at;
}

static int refuse(const struct device *device, int error, const char *why, uint64_t backup_at)
{
    if (!backup_at)
        return log_failure(error, "%s %s", device->path, why);
    return log_failure(error,
                       "%s %s; or read it through a backup superblock, with -o ro,sb=%" PRIu64,
                       device->path, why, backup_at / KIB);
}

int refuse_volume(struct device *device, int error, const char *why)
{
    return refuse(device, error, why, find_backup(device));
}

int fs_probe(struct device *device, struct fs_verdict *verdict)
{
    uint64_t at = device->superblock_at ? device->superblock_at : SUPERBLOCK_AT;
    *verdict = (struct fs_verdict){0};
    int err = read_superblock(device, at, &verdict->super);
    if (err)
        return refuse_volume(device, err, "has a superblock that cannot be read; check the drive");
    struct reason refusal;
    err = judge(device, at, verdict, &refusal);
    if (!err)
        return 0;
    uint64_t backup_at = find_backup(device);
    /* The usual advice, to run mke2fs, would destroy what is left. */
    bool is_lost = backup_at && at == SUPERBLOCK_AT && !superblock_has_magic(&verdict->super);
    return refuse(device, err, is_lost ? "has lost its first superblock; run e2fsck" : refusal.text,
                  backup_at);
}

int fs_probe_with_journal(struct device *device, const struct source_options *options,
                          struct fs_verdict *verdict)
{
    int err = fs_probe(device, verdict);
    if (!err)
        err = source_attach_journal(device, options, &verdict->super);
    return err || !device->log_device ? err : fs_probe(device, verdict);
}
