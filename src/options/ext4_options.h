/*
 * ext4's own mount options. They come from the superblock, the command line and remounts, and the
 * later source wins. Only what is in ext4_options.c can be set by a volume, which is untrusted.
 */
#pragma once

#include "base/log.h"
#include "fs/fs.h"
#include "fs/probe.h"

/* What options set. Contrary options share a setting, so the later one replaces the earlier. */
enum ext4_setting {
    SETTING_NONE, /* the option only tunes Linux, or asks for no more than aiosfs always does */
    SETTING_GRPID,
    SETTING_RESUID,
    SETTING_RESGID,
    SETTING_NOUID32,
    SETTING_MAX_DIR_KB,
    SETTING_MINIXDF,
    SETTING_NOACL,
    SETTING_DATA,
    SETTING_DATA_ERR_ABORT,
    SETTING_ERRORS,
    SETTING_COMMIT,
    SETTING_DISCARD,
    SETTING_NORECOVERY,
    SETTING_QUOTA,         /* a bit for each kind; these options add up, until noquota */
    FIRST_REFUSED_SETTING, /* from here on, they can only be off */
    SETTING_USER_QUOTA_FILE = FIRST_REFUSED_SETTING,
    SETTING_GROUP_QUOTA_FILE,
    SETTING_DAX,
    SETTING_NOUSER_XATTR,
    SETTING_OTHER_REFUSAL,
    SETTING_COUNT,
};

struct ext4_options {
    const struct ext4_option *given[SETTING_COUNT]; /* NULL where no option has spoken */
    uint32_t values[SETTING_COUNT];
};

enum option_source {
    FROM_USER = 1 << 0,
    FROM_SUPERBLOCK = 1 << 1,
};

/* Takes one `name` or `name=value`. -ENOENT if it is not ext4's; -EINVAL, and what it takes. */
int ext4_options_take(struct ext4_options *options, const char *text, enum option_source source,
                      struct reason *expected);
/* Once all options are taken: -EOPNOTSUPP, with its name and why, if one cannot be honoured. */
int ext4_options_check(const struct ext4_options *options, struct reason *refusal);
bool ext4_options_set_anything(const struct ext4_options *options);
/* Changes only what was given. */
void ext4_options_apply(const struct ext4_options *options, struct fs_config *config);

/* stored_options.c: what the superblock asks for. It logs what it passes over, and never fails. */
void stored_options_apply(const char *path, const struct fs_verdict *verdict,
                          struct fs_config *config);
