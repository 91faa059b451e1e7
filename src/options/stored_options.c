/*
 * The options in the superblock: tune2fs's -o, -e, -u and -g, and over those its -E mount_opts.
 * As in Linux, ACLs and user xattrs are on whether or not their bits are.
 */
#include "options/ext4_options.h"

#include "format/quota.h"

#include <ctype.h>
#include <stdio.h>

/* Linux 6.18 gave the reserved ids high halves, which older libext2fs headers have no name for. */
enum {
    RESUID_HIGH_OFFSET = 0x284,
    RESGID_HIGH_OFFSET = 0x286,
};

static uint32_t reserved_id(const struct ext2_super_block *super, uint16_t low, size_t high_offset)
{
    uint16_t high;
    memcpy(&high, (const uint8_t *)super + high_offset, sizeof(high));
    return (uint32_t)high << 16 | low;
}

static void apply_fields(const struct ext2_super_block *super, struct fs_config *config)
{
    uint32_t bits = super->s_default_mount_opts;
    config->inherits_group = bits & EXT2_DEFM_BSDGROUPS;
    config->has_16bit_ids = bits & EXT2_DEFM_UID16;
    config->discards = bits & EXT4_DEFM_DISCARD;
    if ((bits & EXT3_DEFM_JMODE) == EXT3_DEFM_JMODE_DATA)
        config->data_mode = DATA_JOURNAL;
    if (super->s_errors == EXT2_ERRORS_PANIC)
        config->errors = ERRORS_PANIC;
    config->reserved_uid = reserved_id(super, super->s_def_resuid, RESUID_HIGH_OFFSET);
    config->reserved_gid = reserved_id(super, super->s_def_resgid, RESGID_HIGH_OFFSET);
}

/* Returns the first option that Linux would not take, made safe to print, or NULL. */
static const char *take_list(char *list, struct ext4_options *options)
{
    struct reason expected;
    for (char *option; (option = strsep(&list, ","));) {
        bool has_name = *option && *option != '=';
        if (!has_name || ext4_options_take(options, option, FROM_SUPERBLOCK, &expected) == 0)
            continue;
        for (char *each = option; *each; each++)
            *each = isprint((unsigned char)*each) ? *each : '?';
        return option;
    }
    return NULL;
}

static void apply_string(const char *path, const struct ext2_super_block *super,
                         struct fs_config *config)
{
    char list[sizeof(super->s_mount_opts) + 1] = "";
    memcpy(list, super->s_mount_opts, sizeof(super->s_mount_opts));
    struct ext4_options options = {0};
    const char *bad_option = take_list(list, &options);
    /* Linux too drops them all. */
    if (bad_option) {
        log_line("%s: ignoring the mount_opts in its superblock, since \"%s\" is no option of "
                 "ext4's; see tune2fs -E mount_opts",
                 path, bad_option);
        return;
    }
    struct reason refusal;
    if (ext4_options_check(&options, &refusal) != 0)
        log_line("%s: of the mount_opts in its superblock, %s", path, refusal.text);
    /* Linux then writes no journal. We do, and no option could ask for its replay after a crash. */
    if (options.given[SETTING_NORECOVERY])
        log_line("%s: ignoring the norecovery in its superblock, which could hide synced data",
                 path);
    options.given[SETTING_NORECOVERY] = NULL;
    ext4_options_apply(&options, config);
}

void stored_options_apply(const char *path, const struct fs_verdict *verdict,
                          struct fs_config *config)
{
    apply_fields(&verdict->super, config);
    apply_string(path, &verdict->super, config);
    /* Linux would wait for quotaon and its files. */
    for (int kind = 0; kind < QUOTA_KINDS; kind++)
        if (!quota_file_ino(&verdict->super, kind))
            config->enforced_quotas &= ~(1U << kind);
    /* mke2fs stores continue unasked, so a volume can only make this stricter. */
    if (config->errors == ERRORS_CONTINUE)
        config->errors = ERRORS_REMOUNT_RO;
    if (!verdict->geometry.has_journal)
        config->data_mode = DATA_ORDERED;
}
