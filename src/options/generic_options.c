/* The options that mount(8) has for every filesystem. libfuse knows some of them itself. */
#include "base/log.h"
#include "options/option.h"
#include "options/options.h"

#include <unistd.h>

#define SELINUX_SWITCH "/sys/fs/selinux/enforce"

struct generic_option {
    const char *name;
    const char *implies; /* as an argument for libfuse */
    const char *refusal;
};

static const char BY_MOUNT[] = "only mount(8) does that; use mount -t fuse.aiosfs";
static const char NO_SMACK[] = "libfuse cannot pass Smack labels on";

/* Without a value. Those with only a name ask for nothing that a program could tell. */
static const struct generic_option FLAGS[] = {
    {"user", .implies = "-onoexec,nosuid,nodev"},
    {"users", .implies = "-onoexec,nosuid,nodev"},
    {"owner", .implies = "-onosuid,nodev"},
    {"group", .implies = "-onosuid,nodev"},
    {.name = "nouser"},
    {.name = "nousers"},
    {.name = "noowner"},
    {.name = "nogroup"},
    {.name = "defaults"},
    {.name = "auto"},
    {.name = "noauto"},
    {.name = "nofail"},
    {.name = "_netdev"},
    {.name = "comment"},
    {.name = "loop"},
    {.name = "lazytime"},
    {.name = "nolazytime"},
    {.name = "norelatime"}, /* Linux falls back to relatime */
    {.name = "iversion"},
    {.name = "noiversion"},
    {.name = "mand"}, /* Linux has had no mandatory locks since 5.15 */
    {.name = "nomand"},
    {.name = "silent"},
    {.name = "loud"},
    {.name = "seclabel"},
    {"remount", .refusal = BY_MOUNT},
    {"bind", .refusal = BY_MOUNT},
    {"rbind", .refusal = BY_MOUNT},
    {"move", .refusal = BY_MOUNT},
    {"shared", .refusal = BY_MOUNT},
    {"rshared", .refusal = BY_MOUNT},
    {"slave", .refusal = BY_MOUNT},
    {"rslave", .refusal = BY_MOUNT},
    {"private", .refusal = BY_MOUNT},
    {"rprivate", .refusal = BY_MOUNT},
    {"unbindable", .refusal = BY_MOUNT},
    {"runbindable", .refusal = BY_MOUNT},
};

/* Followed by anything. */
static const struct generic_option PREFIXES[] = {
    {.name = "x-"},
    {.name = "X-"},
    {.name = "comment="},
    {.name = "user="},
    {.name = "helper="},
    {.name = "uhelper="},
    {.name = "loop="},
    {"verity.", .refusal = BY_MOUNT},
    {"encryption=", .refusal = "Linux has dropped cryptoloop; use cryptsetup"},
    {"smackfs", .refusal = NO_SMACK},
};

static const char *const SELINUX_NAMES[] = {"context", "fscontext", "defcontext", "rootcontext"};

static const struct generic_option *find_option(const char *text)
{
    for (size_t i = 0; i < ARRAY_LEN(FLAGS); i++)
        if (strcmp(text, FLAGS[i].name) == 0)
            return &FLAGS[i];
    for (size_t i = 0; i < ARRAY_LEN(PREFIXES); i++)
        if (strncmp(text, PREFIXES[i].name, strlen(PREFIXES[i].name)) == 0)
            return &PREFIXES[i];
    return NULL;
}

static void parse_atime(struct option_text *option, struct fs_config *fs)
{
    if (option_is(option, "noatime"))
        fs->atime = ATIME_NEVER;
    if (option_is(option, "strictatime"))
        fs->atime = ATIME_STRICT;
    if (option_is(option, "relatime") || (option_is(option, "atime") && fs->atime == ATIME_NEVER) ||
        (option_is(option, "nostrictatime") && fs->atime == ATIME_STRICT))
        fs->atime = ATIME_RELATIVE;
    if (option_is(option, "nodiratime") || option_is(option, "diratime"))
        fs->skips_directory_atime = option->text[0] == 'n';
}

/* Without SELinux the kernel would refuse its labels, and mount(8) drops them too. */
static void parse_label(struct option_text *option)
{
    if (access(SELINUX_SWITCH, F_OK) != 0)
        for (size_t i = 0; i < ARRAY_LEN(SELINUX_NAMES); i++)
            option_value(option, SELINUX_NAMES[i]);
}

void generic_option_parse(struct option_text *option, struct options *options)
{
    parse_atime(option, &options->fs);
    parse_label(option);
    if (option_is(option, "nosymfollow") || option_is(option, "symfollow"))
        options->forbids_symlinks = option->text[0] == 'n';
    /* Nothing past the volume's own end is touched anyway. */
    struct range bytes = {0, INT64_MAX, "a number of bytes", true, 10};
    option_number(option, "sizelimit", bytes, 0);

    const struct generic_option *known = find_option(option->text);
    if (!known)
        return;
    option->is_known = true;
    if (known->implies)
        fuse_opt_add_arg(&options->fuse, known->implies);
    /* aiosctl sees a remount's options after mount(8) has done its part. */
    if (known->refusal && !options->is_for_remount) {
        log_line("the option %s cannot be honoured: %s", option->text, known->refusal);
        option->is_bad = true;
    }
}
