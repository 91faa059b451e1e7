#include "recovery.h"

#include <stdio.h>

#include "cut.h"
#include "format/superblock.h"
#include "kernel.h"

static struct trace trace_from_now(const struct image *image, uint32_t atomic_bytes)
{
    static uint8_t crashed[IMAGE_BYTES];
    return (struct trace){.before = memcpy(crashed, image->bytes, IMAGE_BYTES),
                          .atomic_bytes = atomic_bytes};
}

static struct test_device *make_drive(const struct volume_under_test *volume,
                                      unsigned *random_state)
{
    struct test_device *drive = test_device_create(worker_self()->sched, volume->image->bytes,
                                                   IMAGE_BYTES, rand_r(random_state));
    drive->device->is_image = volume->is_image;
    if (volume->has_log_device)
        test_device_add_log_device(drive);
    return drive;
}

static int mount_and_unmount(const struct volume_under_test *volume, struct test_device *drive)
{
    struct fs_config config = volume->config;
    config.commit_interval_s = 0;
    struct fs *fs;
    int err = fs_mount(drive->device, &config, &fs);
    return err ? err : fs_unmount(fs);
}

static int recover_with_aiosfs(const struct volume_under_test *volume, unsigned *random_state)
{
    struct test_device *drive = make_drive(volume, random_state);
    int err = mount_and_unmount(volume, drive);
    test_device_destroy(drive);
    return err;
}

/* Adds a recovery to the trace, and ends it somewhere in that. */
static int interrupt_aiosfs(const struct volume_under_test *volume, struct trace *trace,
                            bool is_kill, unsigned *random_state)
{
    struct test_device *drive = make_drive(volume, random_state);
    int err = mount_and_unmount(volume, drive);
    uint64_t began_at = trace->clock;
    trace_add_drive(trace, drive);
    uint64_t at = trace_pick_moment(trace, began_at, random_state);
    if (is_kill) {
        struct trace until_kill = cut_by_kill(trace, at, random_state, volume->image->bytes);
        trace_free(&until_kill);
    } else {
        cut_power(trace, at, random_state, volume->image->bytes);
    }
    test_device_destroy(drive);
    return err;
}

int kill_in_aiosfs_recovery(const struct volume_under_test *volume, struct trace *until_kill,
                            unsigned *random_state)
{
    return interrupt_aiosfs(volume, until_kill, true, random_state);
}

int cut_in_aiosfs_recovery(const struct volume_under_test *volume, struct trace *until_kill,
                           unsigned *random_state)
{
    if (until_kill)
        return interrupt_aiosfs(volume, until_kill, false, random_state);
    struct trace trace = trace_from_now(volume->image, SECTOR_BYTES);
    int err = interrupt_aiosfs(volume, &trace, false, random_state);
    trace_free(&trace);
    return err;
}

int cut_in_kernel_recovery(const struct volume_under_test *volume, unsigned *random_state)
{
    /* Linux does not survive the tearing of its own superblock, whoever wrote the log. */
    const struct ext2_super_block *super = (void *)(volume->image->bytes + SUPERBLOCK_AT);
    struct trace trace = trace_from_now(volume->image, EXT2_BLOCK_SIZE(super));
    int err = kernel_trace_recovery(&trace);
    if (!err) {
        uint64_t cut_at = trace_pick_moment(&trace, 0, random_state);
        cut_power(&trace, cut_at, random_state, volume->image->bytes);
    }
    trace_free(&trace);
    return err;
}

/* The host's kernel may lack the feature. Our names are in lower case, and so hash the same
 * without. */
static void hide_casefold(struct image *image)
{
    struct ext2_super_block *super = (void *)(image->bytes + SUPERBLOCK_AT);
    struct geometry geometry;
    if (superblock_parse(super, &geometry) || !geometry.has_casefold)
        return;
    super->s_feature_incompat &= ~EXT4_FEATURE_INCOMPAT_CASEFOLD;
    const uint8_t *descriptors =
        image->bytes + ((superblock_pblk(&geometry) + 1) << geometry.block_shift);
    for (size_t group = 0; group < geometry.group_count; group++) {
        const struct ext2_group_desc *descriptor =
            (const void *)(descriptors + group * geometry.descriptor_bytes);
        uint8_t *table =
            image->bytes + ((size_t)descriptor->bg_inode_table << geometry.block_shift);
        for (size_t slot = 0; slot < geometry.inodes_per_group; slot++)
            ((struct ext2_inode *)(table + slot * geometry.inode_bytes))->i_flags &=
                ~EXT4_CASEFOLD_FL;
    }
}

/*
 * Replays and cleans up orphans. It repairs nothing unless the volume is marked as in error.
 *
 * e2fsck 1.47.0 loses its place when a truncation empties the first of several leaves, in Linux's
 * files too. Such a state is put back for the kernel, which would object to a block freed twice.
 */
static bool recover_with_e2fsck(struct image *image, enum replayer *replayer)
{
    static uint8_t crashed[IMAGE_BYTES];
    memcpy(crashed, image->bytes, IMAGE_BYTES);
    char output[OUTPUT_BYTES];
    int status = image_run_quietly(image, "e2fsck -p", output);
    if (strstr(output, "Truncating orphaned") && strstr(output, "Already cleared indirect block")) {
        log_line("e2fsck cannot finish a truncation, so the kernel recovers this state");
        memcpy(image->bytes, crashed, IMAGE_BYTES);
        *replayer = BY_KERNEL;
    } else if (status > 1) {
        fputs(output, stderr);
        return false;
    }
    return true;
}

bool recovers_soundly(const struct volume_under_test *volume, enum replayer replayer,
                      const struct history *history, struct crash crash, unsigned *random_state)
{
    if (replayer == BY_AIOSFS && recover_with_aiosfs(volume, random_state) != 0)
        return false;
    if (replayer == BY_E2FSCK && !recover_with_e2fsck(volume->image, &replayer))
        return false;
    /* Judged first where possible, since even a read-only kernel mount would finish a recovery. */
    if (replayer != BY_KERNEL && image_check(volume->image) != 0)
        return false;
    hide_casefold(volume->image);
    if (kernel_mount(replayer != BY_KERNEL) != 0)
        return false;
    bool is_allowed = tree_is_allowed(history, crash, KERNEL_MOUNTPOINT);
    return kernel_unmount() == 0 && is_allowed &&
           (replayer != BY_KERNEL || image_check(volume->image) == 0);
}
