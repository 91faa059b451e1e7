/* Finding and claiming the device of an external journal. */
#include "format/jbd2.h"
#include "format/superblock.h"
#include "source/locate.h"

#include <blkid.h>
#include <e2p/e2p.h>

/* To free(), or NULL. A volume is untrusted, so the device number that it stores is not used. */
static char *find_by_uuid(const struct ext2_super_block *volume)
{
    char uuid[37];
    e2p_uuid_to_str((void *)volume->s_journal_uuid, uuid);
    return blkid_evaluate_tag("UUID", uuid, NULL);
}

static char *find_named(const struct source_options *options)
{
    if (options->journal_path)
        return locate_source(options->journal_path);
    char *path = blkid_devno_to_devname(options->journal_number);
    if (!path)
        log_line("no device has the number in journal_dev=; try journal_path=");
    return path;
}

static const char *why_unfit(const struct device *log, const struct ext2_super_block *volume)
{
    struct ext2_super_block super;
    peek_at(log, log->start_bytes + SUPERBLOCK_AT, &super, sizeof(super));
    if (!superblock_has_magic(&super) ||
        !(super.s_feature_incompat & EXT3_FEATURE_INCOMPAT_JOURNAL_DEV))
        return "it is no journal device";
    if (memcmp(super.s_uuid, volume->s_journal_uuid, sizeof(super.s_uuid)) != 0)
        return "it has another UUID than the volume names";
    uint32_t block_bytes = EXT2_BLOCK_SIZE(volume);
    if (super.s_log_block_size != volume->s_log_block_size || block_bytes < log->lba_bytes)
        return "its blocks or sectors have the wrong size";
    uint8_t block[SUPERBLOCK_BYTES];
    uint64_t at = (uint64_t)jbd2_external_super_position(block_bytes) * block_bytes;
    peek_at(log, log->start_bytes + at, block, sizeof(block));
    return jbd2_super_users(block) == 1 ? NULL : "it does not belong to exactly one volume";
}

static int attach(struct device *device, const char *path, const struct source_options *options,
                  const struct ext2_super_block *volume)
{
    struct source_options plain = {
        .backend = device->backend->uses_ring ? BACKEND_URING : BACKEND_SYNC,
        .read_only = device->read_only,
        .direct_io = options->direct_io,
        .only_looks = options->only_looks,
        .has_offset = true,
    };
    struct device *log;
    int err = source_open(device->sched, path, &plain, &log);
    if (err)
        return err;
    const char *why = why_unfit(log, volume);
    if (why) {
        source_close(log);
        return log_failure(-EINVAL, "%s cannot be the journal of %s: %s", path, device->path, why);
    }
    log->volume_device = device;
    device->log_device = log;
    return 0;
}

int source_attach_journal(struct device *device, const struct source_options *options,
                          const struct ext2_super_block *volume)
{
    bool is_named = options->journal_path || options->journal_number;
    if (!superblock_has_external_journal(volume))
        return is_named
                   ? log_failure(
                         -EINVAL,
                         "%s has no external journal; leave out journal_path= and journal_dev=",
                         device->path)
                   : 0;
    char *path = is_named ? find_named(options) : find_by_uuid(volume);
    int err = path ? attach(device, path, options, volume) : -ENODEV;
    free(path);
    return is_named ? err : 0;
}
