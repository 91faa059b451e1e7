#include "options/ext4_options.h"

#include "format/quota.h"

#include <ctype.h>
#include <stdio.h>

/* What may follow an option's "=". */
struct value_rule {
    const char *description;
    uint32_t most; /* 0 for text */
    bool is_power_of_two;
};

static const struct value_rule TEXT = {.description = "a value"};
static const struct value_rule NUMBER = {.description = "a number", .most = UINT32_MAX};
static const struct value_rule ID = {.description = "a numeric id", .most = UINT32_MAX - 1};
static const struct value_rule ZERO_OR_ONE = {.description = "0 or 1", .most = 1};
static const struct value_rule PRIORITY = {.description = "a number from 0 to 7", .most = 7};
/* The most that any Linux takes. */
static const struct value_rule SECONDS = {.description = "whole seconds, up to 21474836",
                                          .most = INT32_MAX / 100};
static const struct value_rule POWER_OF_TWO = {
    .description = "0 or a power of two, up to 2^30", .most = 1 << 30, .is_power_of_two = true};

struct ext4_option {
    const char *text; /* all of it; or only the name, if `takes` is set */
    enum ext4_setting setting;
    uint32_t value; /* of the setting, unless the option takes a number */
    const struct value_rule *takes;
    const char *refusal;
    enum option_source only_from; /* 0 for both */
};

static const char NO_QUOTAS[] =
    "aiosfs keeps quotas only in the files of the quota feature; see tune2fs -O quota";
static const char NO_DAX[] = "aiosfs cannot map a device's memory into programs";
static const char NOT_BY_THE_VOLUME[] = "a volume may not choose another device";
static const char FOR_DEBUGGING[] = "it is for debugging Linux's own driver";

static const struct ext4_option OPTIONS[] = {
    /* These change results. */
    {"grpid", SETTING_GRPID, .value = true},
    {"bsdgroups", SETTING_GRPID, .value = true},
    {"nogrpid", SETTING_GRPID, .value = false},
    {"sysvgroups", SETTING_GRPID, .value = false},
    {"resuid", SETTING_RESUID, .takes = &ID},
    {"resgid", SETTING_RESGID, .takes = &ID},
    {"nouid32", SETTING_NOUID32, .value = true},
    {"max_dir_size_kb", SETTING_MAX_DIR_KB, .takes = &NUMBER},
    {"minixdf", SETTING_MINIXDF, .value = true},
    {"bsddf", SETTING_MINIXDF, .value = false},
    {"acl", SETTING_NOACL, .value = false},
    /* Linux has dropped it, and fuse2fs has not. */
    {"noacl", SETTING_NOACL, .value = true, .only_from = FROM_USER},
    {"data=ordered", SETTING_DATA, .value = DATA_ORDERED},
    {"data=journal", SETTING_DATA, .value = DATA_JOURNAL},
    /* data=writeback promises less than data=ordered, which therefore serves. */
    {"data=writeback", SETTING_DATA, .value = DATA_ORDERED},
    {"data_err=abort", SETTING_DATA_ERR_ABORT, .value = true},
    {"data_err=ignore", SETTING_DATA_ERR_ABORT, .value = false},
    {"errors=remount-ro", SETTING_ERRORS, .value = ERRORS_REMOUNT_RO},
    {"errors=continue", SETTING_ERRORS, .value = ERRORS_CONTINUE},
    {"errors=panic", SETTING_ERRORS, .value = ERRORS_PANIC},
    {"commit", SETTING_COMMIT, .takes = &SECONDS},
    {"discard", SETTING_DISCARD, .value = true},
    {"nodiscard", SETTING_DISCARD, .value = false},
    {"norecovery", SETTING_NORECOVERY, .value = true},
    {"noload", SETTING_NORECOVERY, .value = true},
    {"quota", SETTING_QUOTA, .value = 1 << QUOTA_OF_USERS},
    {"usrquota", SETTING_QUOTA, .value = 1 << QUOTA_OF_USERS},
    {"grpquota", SETTING_QUOTA, .value = 1 << QUOTA_OF_GROUPS},
    {"prjquota", SETTING_QUOTA, .value = 1 << QUOTA_OF_PROJECTS},
    {"noquota", SETTING_QUOTA, .value = 0},

    /* These cannot be honoured, but their contraries can. */
    {"usrjquota", SETTING_USER_QUOTA_FILE, .takes = &TEXT, .refusal = NO_QUOTAS},
    {"usrjquota=", SETTING_USER_QUOTA_FILE, .value = false},
    {"grpjquota", SETTING_GROUP_QUOTA_FILE, .takes = &TEXT, .refusal = NO_QUOTAS},
    {"grpjquota=", SETTING_GROUP_QUOTA_FILE, .value = false},
    {"dax", SETTING_DAX, .refusal = NO_DAX},
    {"dax=always", SETTING_DAX, .refusal = NO_DAX},
    {"dax=inode", SETTING_DAX, .value = false},
    {"dax=never", SETTING_DAX, .value = false},
    {"nouser_xattr", SETTING_NOUSER_XATTR, .only_from = FROM_USER,
     .refusal = "user xattrs are always on, as in Linux since 6.1"},
    {"user_xattr", SETTING_NOUSER_XATTR, .value = false},
    {"journal_dev", SETTING_OTHER_REFUSAL, .takes = &NUMBER, .refusal = NOT_BY_THE_VOLUME,
     .only_from = FROM_SUPERBLOCK},
    {"journal_path", SETTING_OTHER_REFUSAL, .takes = &TEXT, .refusal = NOT_BY_THE_VOLUME,
     .only_from = FROM_SUPERBLOCK},
    {"abort", SETTING_OTHER_REFUSAL, .refusal = FOR_DEBUGGING},
    {"debug_want_extra_isize", SETTING_OTHER_REFUSAL, .takes = &NUMBER, .refusal = FOR_DEBUGGING},
    {"fc_debug_force", SETTING_OTHER_REFUSAL, .refusal = FOR_DEBUGGING},
    {"fc_debug_max_replay", SETTING_OTHER_REFUSAL, .takes = &NUMBER, .refusal = FOR_DEBUGGING},
    {"test_dummy_encryption", SETTING_OTHER_REFUSAL, .refusal = FOR_DEBUGGING},
    {"test_dummy_encryption", SETTING_OTHER_REFUSAL, .takes = &TEXT, .refusal = FOR_DEBUGGING},

    /* These safeguards cannot be switched off here. */
    {.text = "barrier"},
    {.text = "barrier", .takes = &NUMBER},
    {.text = "nobarrier"},
    {.text = "block_validity"},
    {.text = "noblock_validity"},
    {.text = "journal_checksum"},
    {.text = "nojournal_checksum"},

    /* These tune parts of Linux's driver that aiosfs does in its own way. */
    {.text = "auto_da_alloc"},
    {.text = "auto_da_alloc", .takes = &NUMBER},
    {.text = "noauto_da_alloc"},
    {.text = "delalloc"},
    {.text = "nodelalloc"},
    {.text = "dioread_lock"},
    {.text = "dioread_nolock"},
    {.text = "nodioread_nolock"},
    {.text = "init_itable"},
    {.text = "init_itable", .takes = &NUMBER},
    {.text = "noinit_itable"},
    {.text = "inlinecrypt"},
    {.text = "inode_readahead_blks", .takes = &POWER_OF_TWO},
    {.text = "journal_async_commit"},
    {.text = "journal_ioprio", .takes = &PRIORITY},
    {.text = "jqfmt=vfsold"},
    {.text = "jqfmt=vfsv0"},
    {.text = "jqfmt=vfsv1"},
    {.text = "max_batch_time", .takes = &NUMBER},
    {.text = "min_batch_time", .takes = &NUMBER},
    {.text = "mb_optimize_scan", .takes = &ZERO_OR_ONE},
    {.text = "nombcache"},
    {.text = "no_mbcache"},
    {.text = "no_prefetch_block_bitmaps"},
    {.text = "stripe", .takes = &NUMBER},
    {.text = "warn_on_error"},
    {.text = "nowarn_on_error"},

    /* Linux ignores these too. */
    {.text = "bh"},
    {.text = "nobh"},
    {.text = "check", .takes = &TEXT},
    {.text = "nocheck"},
    {.text = "i_version"},
    {.text = "journal", .takes = &NUMBER},
    {.text = "mblk_io_submit"},
    {.text = "nomblk_io_submit"},
    {.text = "oldalloc"},
    {.text = "orlov"},
    {.text = "prefetch_block_bitmaps"},
    {.text = "reservation"},
    {.text = "noreservation"},

    /* From the user, these mean FUSE's tracing and where the superblock is. */
    {.text = "debug", .only_from = FROM_SUPERBLOCK},
    {.text = "sb", .takes = &NUMBER, .only_from = FROM_SUPERBLOCK},
};

/* As in Linux, a number may be octal or hexadecimal. */
static bool parse_value(const struct value_rule *rule, const char *text, uint32_t *value)
{
    if (rule->most == 0)
        return *text != '\0';
    text += *text == '+';
    char *end;
    uint64_t number = strtoull(text, &end, 0);
    *value = number;
    return isdigit((unsigned char)*text) && *end == '\0' && number <= rule->most &&
           !(rule->is_power_of_two && (number & (number - 1)));
}

static bool has_name_of(const struct ext4_option *option, const char *text)
{
    size_t length = strcspn(text, "=");
    return strcspn(option->text, "=") == length && strncmp(option->text, text, length) == 0;
}

static bool matches(const struct ext4_option *option, const char *text, uint32_t *value)
{
    const char *equals = strchr(text, '=');
    *value = option->value;
    if (!option->takes)
        return strcmp(option->text, text) == 0;
    return equals && parse_value(option->takes, equals + 1, value);
}

static void add_expectation(struct reason *expected, const struct ext4_option *option)
{
    const char *equals = strchr(option->text, '=');
    const char *form = equals ? equals + 1 : "no value";
    if (option->takes)
        form = option->takes->description;
    size_t used = strlen(expected->text);
    snprintf(expected->text + used, sizeof(expected->text) - used, "%s%s", used ? " or " : "",
             *form ? form : "an empty one");
}

int ext4_options_take(struct ext4_options *options, const char *text, enum option_source source,
                      struct reason *expected)
{
    *expected->text = '\0';
    for (size_t i = 0; i < ARRAY_LEN(OPTIONS); i++) {
        const struct ext4_option *option = &OPTIONS[i];
        if (!has_name_of(option, text) || (option->only_from && option->only_from != source))
            continue;
        uint32_t value;
        if (matches(option, text, &value)) {
            if (option->setting == SETTING_QUOTA && value != 0)
                value |= options->values[SETTING_QUOTA];
            options->given[option->setting] = option;
            options->values[option->setting] = value;
            return 0;
        }
        add_expectation(expected, option);
    }
    return *expected->text ? -EINVAL : -ENOENT;
}

int ext4_options_check(const struct ext4_options *options, struct reason *refusal)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        const struct ext4_option *option = options->given[setting];
        if (option && option->refusal)
            return give_reason(refusal, -EOPNOTSUPP, "%s cannot be honoured: %s", option->text,
                               option->refusal);
    }
    return 0;
}

bool ext4_options_set_anything(const struct ext4_options *options)
{
    for (int setting = SETTING_NONE + 1; setting < FIRST_REFUSED_SETTING; setting++)
        if (options->given[setting])
            return true;
    return false;
}

static uint32_t given_or(const struct ext4_options *options, enum ext4_setting setting,
                         uint32_t current)
{
    return options->given[setting] ? options->values[setting] : current;
}

void ext4_options_apply(const struct ext4_options *options, struct fs_config *config)
{
    config->inherits_group = given_or(options, SETTING_GRPID, config->inherits_group);
    config->reserved_uid = given_or(options, SETTING_RESUID, config->reserved_uid);
    config->reserved_gid = given_or(options, SETTING_RESGID, config->reserved_gid);
    config->has_16bit_ids = given_or(options, SETTING_NOUID32, config->has_16bit_ids);
    config->max_dir_kib = given_or(options, SETTING_MAX_DIR_KB, config->max_dir_kib);
    config->counts_overhead = given_or(options, SETTING_MINIXDF, config->counts_overhead);
    config->ignores_acls = given_or(options, SETTING_NOACL, config->ignores_acls);
    config->data_mode = given_or(options, SETTING_DATA, config->data_mode);
    config->aborts_on_data_error =
        given_or(options, SETTING_DATA_ERR_ABORT, config->aborts_on_data_error);
    config->errors = given_or(options, SETTING_ERRORS, config->errors);
    config->discards = given_or(options, SETTING_DISCARD, config->discards);
    config->skips_replay = given_or(options, SETTING_NORECOVERY, config->skips_replay);
    config->enforced_quotas = given_or(options, SETTING_QUOTA, config->enforced_quotas);
    uint32_t interval_s = given_or(options, SETTING_COMMIT, config->commit_interval_s);
    config->commit_interval_s = interval_s ? interval_s : DEFAULT_COMMIT_INTERVAL_S;
}
