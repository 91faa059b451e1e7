/* What each option of -o means: aiosfs's own here, and ext4's and mount(8)'s in their files. */
#include "options/option.h"
#include "options/options.h"

#include <ctype.h>
#include <sys/stat.h>

#define MAX_CACHE_BYTES (1024 * GIB)

enum {
    MAX_PARTITION = 65535,
    MAX_OOM_SCORE = 1000,
};

const char *const POLL_NAMES[] = {[POLL_HYBRID] = "hybrid",
                                  [POLL_OFF] = "off",
                                  [POLL_IOPOLL] = "iopoll",
                                  [POLL_SQPOLL] = "sqpoll",
                                  NULL};
const char *const COMMIT_MODE_NAMES[] = {
    [COMMIT_AUTO] = "auto", [COMMIT_OVERLAP] = "overlap", [COMMIT_SERIAL] = "serial", NULL};
const char *const DATA_MODE_NAMES[] = {
    [DATA_ORDERED] = "ordered", [DATA_JOURNAL] = "journal", NULL};
const char *const TRANSPORT_NAMES[] = {
    [TRANSPORT_AUTO] = "auto", [TRANSPORT_DEV] = "dev", [TRANSPORT_URING] = "uring", NULL};
const char *const LANE_NAMES[] = {[LANE_ON] = "on", [LANE_OFF] = "off", [LANE_BUSY] = "busy", NULL};
static const char *const BACKEND_NAMES[] = {[BACKEND_AUTO] = "auto",
                                            [BACKEND_NVME] = "nvme",
                                            [BACKEND_URING] = "uring",
                                            [BACKEND_SYNC] = "sync",
                                            NULL};
static const char *const OPENS_NAMES[] = {[OPENS_AUTO] = "auto", [OPENS_ALWAYS] = "always", NULL};
static const char *const SWITCH_NAMES[] = {"off", "on", NULL};

/* Common among the callers of fuse2fs: always so here, or of no concern to us. */
static const char *const IDLE_NAMES[] = {
    "no_default_opts", "timing",          "kernel_cache", "auto_cache", "noauto_cache",
    "use_ino",         "readdir_ino",     "hard_remove",  "intr",       "noforget",
    "remember",        "ac_attr_timeout", "nonempty",     "big_writes", "blkdev",
};

static void parse_tuning(struct option_text *option, struct options *options)
{
    struct fs_config *fs = &options->fs;
    struct cache_config *cache = &fs->cache;
    options->transport = option_choice(option, "transport", TRANSPORT_NAMES, options->transport);
    options->lane = option_choice(option, "lane", LANE_NAMES, options->lane);
    options->opens = option_choice(option, "opens", OPENS_NAMES, options->opens);
    options->device.backend =
        option_choice(option, "backend", BACKEND_NAMES, options->device.backend);
    options->sched.poll = option_choice(option, "poll", POLL_NAMES, options->sched.poll);
    fs->commit_mode = option_choice(option, "commit_mode", COMMIT_MODE_NAMES, fs->commit_mode);
    fs->preload = option_choice(option, "preload", SWITCH_NAMES, fs->preload);
    cache->use_pool = option_choice(option, "pool", SWITCH_NAMES, cache->use_pool);
    cache->use_fixed_buffers =
        option_choice(option, "fixedbufs", SWITCH_NAMES, cache->use_fixed_buffers);
    cache->lazy_insert = option_choice(option, "lazy_insert", SWITCH_NAMES, cache->lazy_insert);

    struct range size = {options->acts_as_fuse2fs ? 1 : MIN_CACHE_BYTES, MAX_CACHE_BYTES,
                         "a size from 8M to 1024G", true, 10};
    struct range workers = {1, MAX_WORKERS, "a number from 1 to 256", false, 10};
    cache->bytes =
        max_u64(option_number(option, "cache_size", size, cache->bytes), MIN_CACHE_BYTES);
    options->sched.workers = option_number(option, "workers", workers, options->sched.workers);
    option_seconds(option, "attr_timeout", &options->attr_timeout_s);
    option_seconds(option, "entry_timeout", &options->entry_timeout_s);
    option_seconds(option, "negative_timeout", &options->negative_timeout_s);
}

static void parse_flags(struct option_text *option, struct options *options)
{
    struct fs_config *fs = &options->fs;
    if (option_is(option, "writeback_cache") || option_is(option, "no_writeback_cache"))
        fs->client_owns_times = option->text[0] != 'n';
    options->acts_as_kernel |= option_is(option, "kernel");
    for (size_t i = 0; i < ARRAY_LEN(IDLE_NAMES); i++)
        option_value(option, IDLE_NAMES[i]);
    option->is_known |= !*option->text;
}

static void parse_ext4(struct option_text *option, struct ext4_options *ext4)
{
    struct reason expected;
    int err = ext4_options_take(ext4, option->text, FROM_USER, &expected);
    option->is_known |= err != -ENOENT;
    if (err == -EINVAL)
        option_reject(option, expected.text);
}

static void parse_source(struct option_text *option, struct source_options *device)
{
    struct range offset = {0, INT64_MAX, "a number of bytes", true, 10};
    struct range partition = {1, MAX_PARTITION, "a partition's number, from 1", false, 10};
    /* fuse2fs takes hexadecimal too. */
    if (strncasecmp(option->text, "offset=0x", strlen("offset=0x")) == 0)
        offset.base = 16;
    device->has_offset |= option_value(option, "offset") != NULL;
    device->offset_bytes = option_number(option, "offset", offset, device->offset_bytes);
    device->partition = option_number(option, "partition", partition, device->partition);
    struct range kib = {1, UINT32_MAX, "a superblock's place in KiB, from 1", false, 10};
    device->superblock_kib = option_number(option, "sb", kib, device->superblock_kib);
    device->direct_io |= option_is(option, "directio") || option_is(option, "direct");
    struct range number = {1, UINT32_MAX, "a device's number", false, 0};
    device->journal_number = option_number(option, "journal_dev", number, device->journal_number);
    option_path(option, "journal_path", &device->journal_path);
}

static void parse_new_owner(struct option_text *option, struct owners *owners)
{
    const char *value = option_value(option, "new_owner");
    if (!value)
        return;
    char *colon;
    char *end = NULL;
    uint64_t uid = strtoull(value, &colon, 10);
    uint64_t gid = *colon == ':' && isdigit(colon[1]) ? strtoull(colon + 1, &end, 10) : UINT64_MAX;
    if (!isdigit(*value) || uid >= UINT32_MAX || gid >= UINT32_MAX || *end)
        option_reject(option, "two numbers, as UID:GID");
    owners->new_uid = uid;
    owners->new_gid = gid;
    /* Or its maker could not use a new folder, and anyone could make a set-uid program. */
    owners->has_new_owner = owners->fakes_root = true;
}

static void parse_owners(struct option_text *option, struct owners *owners)
{
    struct range id = {0, UINT32_MAX - 1, "a number", false, 10};
    struct range mask = {0, ACCESSPERMS, "an octal mask", false, 8};
    owners->fakes_root |= option_is(option, "fakeroot");
    owners->uid = option_number(option, "uid", id, owners->uid);
    owners->gid = option_number(option, "gid", id, owners->gid);
    owners->umask = option_number(option, "umask", mask, owners->umask);
}

static void parse_process(struct option_text *option, struct options *options)
{
    options->auto_unmount |= option_is(option, "auto_unmount");
    options->confines = option_choice(option, "confine", SWITCH_NAMES, options->confines);
    options->sched.restricts_rings = options->confines;
    option_path(option, "lockfile", &options->lock_path);
    const char *score = option_value(option, "oom_score_adj");
    if (score) {
        char *end;
        options->has_oom_score = true;
        options->oom_score = strtol(score, &end, 10);
        if (!*score || *end || options->oom_score < -MAX_OOM_SCORE ||
            options->oom_score > MAX_OOM_SCORE)
            option_reject(option, "a number from -1000 to 1000");
    }
}

/* These matter to us as well as to the kernel's mount. */
static void observe_fuse_option(struct option_text *option, struct options *options)
{
    if (option_is(option, "ro") || option_is(option, "rw")) {
        options->device.read_only = option->text[1] == 'o';
        options->device.may_fall_back_to_read_only = false;
    }
    options->has_dirsync |= option_is(option, "dirsync");
    if (option_is(option, "sync") || option_is(option, "async") || option_is(option, "dirsync"))
        options->fs.syncs_directories = options->has_dirsync || option_is(option, "sync");
    options->has_fsname |= option_value(option, "fsname") != NULL;
    const char *subtype = option_value(option, "subtype");
    if (subtype) {
        free(options->subtype);
        options->subtype = must_strdup(subtype);
    }
    if (option_is(option, "debug"))
        options->foreground = true;
    struct range bytes = {4096, UINT32_MAX, "a number of bytes, at least 4096", false, 10};
    options->max_read = option_number(option, "max_read", bytes, options->max_read);
}

static void forward_to_libfuse(struct options *options, const char *option)
{
    char *escaped = NULL;
    fuse_opt_add_opt_escaped(&escaped, option);
    fuse_opt_add_arg(&options->fuse, "-o");
    fuse_opt_add_arg(&options->fuse, escaped);
    free(escaped);
}

static int take_option(void *context, const char *text, int key UNUSED,
                       struct fuse_args *rest UNUSED)
{
    struct options *options = context;
    text = strcmp(text, "fuse2fs_debug") == 0 ? "debug" : text;
    struct option_text option = {.text = text};
    parse_tuning(&option, options);
    parse_flags(&option, options);
    parse_ext4(&option, &options->ext4);
    generic_option_parse(&option, options);
    parse_source(&option, &options->device);
    parse_owners(&option, &options->owners);
    parse_new_owner(&option, &options->owners);
    parse_process(&option, options);
    if (!option.is_known) {
        observe_fuse_option(&option, options);
        forward_to_libfuse(options, text);
    }
    return option.is_bad ? -1 : 0;
}

/* mount(8) keeps a value in double quotes whole, as SELinux labels need. To free(). */
static char *escape_quoted_commas(const char *list)
{
    char *escaped = must_alloc(2 * strlen(list) + 1);
    char *next = escaped;
    const char *closing_quote = NULL;
    for (const char *each = list; *each; each++) {
        if (each == closing_quote)
            closing_quote = NULL;
        else if (*each == '"' && !closing_quote && each > list && each[-1] == '=')
            closing_quote = strchr(each + 1, '"');
        else if (*each == ',' && closing_quote && each[-1] != '\\')
            *next++ = '\\';
        *next++ = *each;
    }
    *next = '\0';
    return escaped;
}

/* libfuse splits the list, since it knows how commas are escaped. */
bool options_parse_list(char *list, struct options *options)
{
    char *escaped = escape_quoted_commas(list);
    struct fuse_args args = FUSE_ARGS_INIT(3, ((char *[]){"aiosfs", "-o", escaped, NULL}));
    int result = *list ? fuse_opt_parse(&args, options, NULL, take_option) : 0;
    fuse_opt_free_args(&args);
    free(escaped);
    return result == 0;
}
