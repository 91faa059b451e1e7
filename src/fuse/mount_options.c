/* What each word of -o means. */
#include "fuse/options.h"
#include "fuse/word.h"

#include <sys/stat.h>

#define MIN_CACHE_BYTES (8 * MIB)
#define MAX_CACHE_BYTES (1024 * GIB)

enum {
    MAX_COMMIT_INTERVAL_S = 86400,
    MAX_PARTITION = 65535,
    MAX_OOM_SCORE = 1000,
};

const char *const POLL_WORDS[] = {[POLL_HYBRID] = "hybrid",
                                  [POLL_OFF] = "off",
                                  [POLL_IOPOLL] = "iopoll",
                                  [POLL_SQPOLL] = "sqpoll",
                                  NULL};
const char *const COMMIT_MODE_WORDS[] = {
    [COMMIT_AUTO] = "auto", [COMMIT_OVERLAP] = "overlap", [COMMIT_SERIAL] = "serial", NULL};
const char *const DATA_MODE_WORDS[] = {
    [DATA_ORDERED] = "ordered", [DATA_JOURNAL] = "journal", NULL};
const char *const TRANSPORT_WORDS[] = {
    [TRANSPORT_AUTO] = "auto", [TRANSPORT_DEV] = "dev", [TRANSPORT_URING] = "uring", NULL};
const char *const LANE_WORDS[] = {[LANE_ON] = "on", [LANE_OFF] = "off", [LANE_BUSY] = "busy", NULL};
static const char *const BACKEND_WORDS[] = {[BACKEND_AUTO] = "auto",
                                            [BACKEND_NVME] = "nvme",
                                            [BACKEND_URING] = "uring",
                                            [BACKEND_SYNC] = "sync",
                                            NULL};
static const char *const ERROR_WORDS[] = {[ERRORS_REMOUNT_RO] = "remount-ro",
                                          [ERRORS_CONTINUE] = "continue",
                                          [ERRORS_PANIC] = "panic",
                                          NULL};
static const char *const SWITCH_WORDS[] = {"off", "on", NULL};

/* Common in fstab lines and among the callers of fuse2fs: always so here, or of no concern to us.
 */
static const char *const IDLE_WORDS[] = {
    "defaults",
    "auto",
    "noauto",
    "nofail",
    "_netdev",
    "user",
    "users",
    "nouser",
    "owner",
    "group",
    "comment",
    "user_xattr",
    "barrier",
    "nobarrier",
    "delalloc",
    "nodelalloc",
    "block_validity",
    "noblock_validity",
    "lazytime",
    "nolazytime",
    "journal_checksum",
    "nojournal_checksum",
    "init_itable",
    "noinit_itable",
    "no_default_opts",
    "timing",
    "kernel_cache",
    "auto_cache",
    "noauto_cache",
    "use_ino",
    "readdir_ino",
    "hard_remove",
    "intr",
    "noforget",
    "remember",
    "ac_attr_timeout",
    "nonempty",
    "big_writes",
};

static void parse_tuning(struct word *word, struct options *options)
{
    struct fs_config *fs = &options->fs;
    struct cache_config *cache = &fs->cache;
    options->transport = word_choice(word, "transport", TRANSPORT_WORDS, options->transport);
    options->lane = word_choice(word, "lane", LANE_WORDS, options->lane);
    options->device.backend = word_choice(word, "backend", BACKEND_WORDS, options->device.backend);
    options->sched.poll = word_choice(word, "poll", POLL_WORDS, options->sched.poll);
    fs->commit_mode = word_choice(word, "commit_mode", COMMIT_MODE_WORDS, fs->commit_mode);
    /* It promises less than ordered does, so that serves. */
    fs->data_mode = word_is(word, "data=writeback")
                        ? DATA_ORDERED
                        : word_choice(word, "data", DATA_MODE_WORDS, fs->data_mode);
    fs->errors = word_choice(word, "errors", ERROR_WORDS, fs->errors);
    fs->preload = word_choice(word, "preload", SWITCH_WORDS, fs->preload);
    cache->use_pool = word_choice(word, "pool", SWITCH_WORDS, cache->use_pool);
    cache->use_fixed_buffers =
        word_choice(word, "fixedbufs", SWITCH_WORDS, cache->use_fixed_buffers);
    cache->lazy_insert = word_choice(word, "lazy_insert", SWITCH_WORDS, cache->lazy_insert);

    struct range size = {options->acts_as_fuse2fs ? 1 : MIN_CACHE_BYTES, MAX_CACHE_BYTES,
                         "a size from 8M to 1024G", true, 10};
    struct range workers = {1, MAX_WORKERS, "a number from 1 to 256", false, 10};
    struct range interval = {0, MAX_COMMIT_INTERVAL_S, "whole seconds, up to 86400", false, 10};
    cache->bytes = max_u64(word_number(word, "cache_size", size, cache->bytes), MIN_CACHE_BYTES);
    options->sched.workers = word_number(word, "workers", workers, options->sched.workers);
    fs->commit_interval_s = word_number(word, "commit", interval, fs->commit_interval_s);
    if (fs->commit_interval_s == 0)
        fs->commit_interval_s = fs_default_config().commit_interval_s;
    word_seconds(word, "attr_timeout", &options->attr_timeout_s);
    word_seconds(word, "entry_timeout", &options->entry_timeout_s);
    word_seconds(word, "negative_timeout", &options->negative_timeout_s);
}

static void parse_flags(struct word *word, struct options *options)
{
    struct fs_config *fs = &options->fs;
    if (word_is(word, "relatime") || word_is(word, "atime") || word_is(word, "nostrictatime"))
        fs->atime = ATIME_RELATIVE;
    if (word_is(word, "noatime"))
        fs->atime = ATIME_NEVER;
    if (word_is(word, "strictatime") || word_is(word, "norelatime"))
        fs->atime = ATIME_STRICT;
    if (word_is(word, "nodiratime") || word_is(word, "diratime"))
        fs->skips_directory_atime = word->text[0] == 'n';
    if (word_is(word, "writeback_cache") || word_is(word, "no_writeback_cache"))
        fs->client_owns_times = word->text[0] != 'n';
    if (word_is(word, "kernel"))
        fuse_opt_add_arg(&options->fuse, "-oallow_other,suid,dev");
    if (word_is(word, "noacl") || word_is(word, "acl"))
        fs->ignores_acls = word->text[0] == 'n';
    if (word_is(word, "nodiscard") || word_is(word, "discard"))
        fs->discards = word->text[0] != 'n';
    if (word_is(word, "minixdf") || word_is(word, "bsddf"))
        fs->counts_overhead = word->text[0] == 'm';
    fs->skips_replay |= word_is(word, "norecovery") || word_is(word, "noload");
    for (size_t i = 0; i < ARRAY_LEN(IDLE_WORDS); i++)
        word_value(word, IDLE_WORDS[i]);
    word->is_known |= strncasecmp(word->text, "x-", 2) == 0 || !*word->text;
}

static void parse_source(struct word *word, struct device_options *device)
{
    struct range offset = {0, INT64_MAX, "a number of bytes", true, 10};
    struct range partition = {1, MAX_PARTITION, "a partition's number, from 1", false, 10};
    /* fuse2fs takes hexadecimal too. */
    if (strncasecmp(word->text, "offset=0x", strlen("offset=0x")) == 0)
        offset.base = 16;
    device->has_offset |= word_value(word, "offset") != NULL;
    device->offset_bytes = word_number(word, "offset", offset, device->offset_bytes);
    device->partition = word_number(word, "partition", partition, device->partition);
    device->direct_io |= word_is(word, "directio") || word_is(word, "direct");
}

static void parse_owners(struct word *word, struct owners *owners)
{
    struct range id = {0, UINT32_MAX - 1, "a number", false, 10};
    struct range mask = {0, ACCESSPERMS, "an octal mask", false, 8};
    owners->fakes_root |= word_is(word, "fakeroot");
    owners->uid = word_number(word, "uid", id, owners->uid);
    owners->gid = word_number(word, "gid", id, owners->gid);
    owners->umask = word_number(word, "umask", mask, owners->umask);
}

static void parse_process(struct word *word, struct options *options)
{
    options->auto_unmount |= word_is(word, "auto_unmount");
    const char *path = word_value(word, "lockfile");
    if (path && !*path)
        word_reject(word, "a path");
    if (path) {
        free(options->lock_path);
        options->lock_path = must_strdup(path);
    }
    const char *score = word_value(word, "oom_score_adj");
    if (score) {
        char *end;
        options->has_oom_score = true;
        options->oom_score = strtol(score, &end, 10);
        if (!*score || *end || options->oom_score < -MAX_OOM_SCORE ||
            options->oom_score > MAX_OOM_SCORE)
            word_reject(word, "a number from -1000 to 1000");
    }
}

/* These matter to us as well as to the kernel's mount. */
static void observe_fuse_option(struct word *word, struct options *options)
{
    if (word_is(word, "ro") || word_is(word, "rw")) {
        options->device.read_only = word->text[1] == 'o';
        options->device.may_fall_back_to_read_only = false;
    }
    if (word_is(word, "dirsync") || word_is(word, "sync"))
        options->fs.syncs_directories = true;
    if (word_is(word, "debug"))
        options->foreground = true;
    struct range bytes = {4096, UINT32_MAX, "a number of bytes, at least 4096", false, 10};
    options->max_read = word_number(word, "max_read", bytes, options->max_read);
}

static void pass_to_fuse(struct options *options, const char *option)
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
    struct word word = {.text = text};
    parse_tuning(&word, options);
    parse_flags(&word, options);
    parse_source(&word, &options->device);
    parse_owners(&word, &options->owners);
    parse_process(&word, options);
    if (!word.is_known) {
        observe_fuse_option(&word, options);
        pass_to_fuse(options, text);
    }
    return word.is_bad ? -1 : 0;
}

/* libfuse splits the list, since it knows how commas are escaped. */
bool options_parse_list(char *list, struct options *options)
{
    struct fuse_args args = FUSE_ARGS_INIT(3, ((char *[]){"aiosfs", "-o", list, NULL}));
    int result = *list ? fuse_opt_parse(&args, options, NULL, take_option) : 0;
    fuse_opt_free_args(&args);
    return result == 0;
}
