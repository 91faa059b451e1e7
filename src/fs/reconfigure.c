/* The part of the configuration that can change during a mount. */
#include "base/log.h"
#include "fs/internal.h"

void fs_config_take_changeable(struct fs_config *config, const struct fs_config *wanted)
{
    config->commit_interval_s = wanted->commit_interval_s;
    config->errors = wanted->errors;
    config->aborts_on_data_error = wanted->aborts_on_data_error;
    config->atime = wanted->atime;
    config->skips_directory_atime = wanted->skips_directory_atime;
    config->syncs_directories = wanted->syncs_directories;
    config->counts_overhead = wanted->counts_overhead;
    config->discards = wanted->discards;
    config->inherits_group = wanted->inherits_group;
    config->reserved_uid = wanted->reserved_uid;
    config->reserved_gid = wanted->reserved_gid;
    config->max_dir_kib = wanted->max_dir_kib;
}

void configure_layers(struct fs *fs)
{
    fs->files.inodes.max_dir_kib = fs->config.max_dir_kib;
    fs->volume.continues_after_damage = fs->config.errors == ERRORS_CONTINUE;
    fs->volume.aborts_on_data_error = fs->config.aborts_on_data_error;
}

int fs_can_reconfigure(const struct fs *fs, const struct fs_config *wanted, struct reason *refusal)
{
    const struct fs_config *config = &fs->config;
    const char *fixed = NULL;
    if (wanted->data_mode != config->data_mode)
        fixed = "data=";
    if (wanted->ignores_acls != config->ignores_acls)
        fixed = "acl";
    if (wanted->has_16bit_ids != config->has_16bit_ids)
        fixed = "nouid32";
    if (wanted->enforced_quotas != config->enforced_quotas)
        fixed = "a quota option";
    if (fixed)
        return give_reason(refusal, -EINVAL, "%s cannot change while it is mounted", fixed);
    /* Whether the volume still takes changes follows from the policy. */
    if (wanted->errors != config->errors && fs->volume.is_damaged)
        return give_reason(refusal, -EUCLEAN, "errors= cannot change after an error; run e2fsck");
    return 0;
}

void fs_reconfigure(struct fs *fs, const struct fs_config *wanted)
{
    bool has_new_interval = wanted->commit_interval_s != fs->config.commit_interval_s;
    fs_config_take_changeable(&fs->config, wanted);
    configure_layers(fs);
    if (has_new_interval && !fs_is_read_only(fs))
        housekeeper_alert(fs);
}
