#include "fuse/options.h"

#include "base/log.h"

#include <ctype.h>
#include <getopt.h>
#include <sched.h>
#include <stdio.h>

#define MIN_CACHE_BYTES (8 * MIB)
#define MAX_CACHE_BYTES (1024 * GIB)
/* Nothing changes the volume behind the kernel's back, so its caches need never expire. */
#define DEFAULT_TIMEOUT_S 86400.0

enum {
    MAX_DEFAULT_WORKERS = 16,
    MAX_COMMIT_INTERVAL_S = 86400,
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

static const char USAGE[] =
    "usage: aiosfs SOURCE MOUNTPOINT [-f] [-o OPTIONS]\n"
    "\n"
    "Mounts the ext4 volume in SOURCE: an image, a block device or /dev/ngXnY.\n"
    "\n"
    "  -f                   stay in the foreground\n"
    "  -h, --help           show this\n"
    "  -V, --version        show the version\n"
    "\n"
    "Options, with the default first:\n"
    "  rw, ro               ro never writes to SOURCE\n"
    "  kernel               allow_other,default_permissions,suid,dev\n"
    "  cache_size=128M      at least 8M\n"
    "  commit=5             the most seconds between commits\n"
    "  workers=N            one for each CPU, up to 16\n"
    "  writeback_cache      let the kernel gather small writes\n"
    "  relatime, noatime, strictatime, nodiratime\n"
    "  data=ordered|journal\n"
    "  errors=remount-ro|continue|panic\n"
    "  transport=auto|dev|uring\n"
    "  backend=auto|nvme|uring|sync\n"
    "  commit_mode=auto|overlap|serial\n"
    "  poll=hybrid|off|iopoll|sqpoll\n"
    "  preload=on|off, pool=on|off, fixedbufs=on|off, lazy_insert=on|off\n"
    "  and FUSE's own, such as allow_other, auto_unmount and fsname=NAME\n";

/* One `name` or `name=value` from -o, tried against each option in turn. */
struct word {
    const char *text;
    bool is_known;
    bool is_bad;
};

static bool is_flag(struct word *word, const char *name)
{
    bool matches = strcmp(word->text, name) == 0;
    word->is_known |= matches;
    return matches;
}

static const char *value_of(struct word *word, const char *name)
{
    size_t length = strlen(name);
    if (strncmp(word->text, name, length) != 0 || !strchr("=", word->text[length]))
        return NULL;
    word->is_known = true;
    return word->text + length + (word->text[length] == '=');
}

static void reject(struct word *word, const char *expected)
{
    log_line("bad option %s; it takes %s", word->text, expected);
    word->is_bad = true;
}

static int choice(struct word *word, const char *name, const char *const *choices, int current)
{
    const char *value = value_of(word, name);
    if (!value)
        return current;
    char expected[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (strcmp(value, choices[i]) == 0)
            return i;
        size_t used = strlen(expected);
        snprintf(expected + used, sizeof(expected) - used, "%s%s", i ? " or " : "", choices[i]);
    }
    reject(word, expected);
    return current;
}

struct range {
    uint64_t least;
    uint64_t most;
    const char *description;
    bool takes_suffix;
};

static uint64_t number(struct word *word, const char *name, struct range range, uint64_t current)
{
    static const char suffixes[] = "KMG";
    const char *value = value_of(word, name);
    if (!value)
        return current;
    char *end;
    uint64_t parsed = strtoull(value, &end, 10);
    const char *suffix = range.takes_suffix && *end ? strchr(suffixes, toupper(*end)) : NULL;
    unsigned shift = suffix ? 10 * (suffix - suffixes + 1) : 0;
    if (isdigit(*value) && end[suffix != NULL] == '\0' && parsed <= range.most >> shift &&
        parsed << shift >= range.least)
        return parsed << shift;
    reject(word, range.description);
    return current;
}

static void seconds(struct word *word, const char *name, double *field)
{
    const char *value = value_of(word, name);
    if (!value)
        return;
    char *end;
    *field = strtod(value, &end);
    if (!isdigit(*value) || *end != '\0')
        reject(word, "a number of seconds");
}

static void parse_tuning(struct word *word, struct options *options)
{
    struct fs_config *fs = &options->fs;
    struct cache_config *cache = &fs->cache;
    options->transport = choice(word, "transport", TRANSPORT_WORDS, options->transport);
    options->device.backend = choice(word, "backend", BACKEND_WORDS, options->device.backend);
    options->sched.poll = choice(word, "poll", POLL_WORDS, options->sched.poll);
    fs->commit_mode = choice(word, "commit_mode", COMMIT_MODE_WORDS, fs->commit_mode);
    fs->data_mode = choice(word, "data", DATA_MODE_WORDS, fs->data_mode);
    fs->errors = choice(word, "errors", ERROR_WORDS, fs->errors);
    fs->preload = choice(word, "preload", SWITCH_WORDS, fs->preload);
    cache->use_pool = choice(word, "pool", SWITCH_WORDS, cache->use_pool);
    cache->use_fixed_buffers = choice(word, "fixedbufs", SWITCH_WORDS, cache->use_fixed_buffers);
    cache->lazy_insert = choice(word, "lazy_insert", SWITCH_WORDS, cache->lazy_insert);

    struct range size = {MIN_CACHE_BYTES, MAX_CACHE_BYTES, "a size from 8M to 1024G", true};
    struct range workers = {1, MAX_WORKERS, "a number from 1 to 256", false};
    struct range interval = {0, MAX_COMMIT_INTERVAL_S, "whole seconds, up to 86400", false};
    cache->bytes = number(word, "cache_size", size, cache->bytes);
    options->sched.workers = number(word, "workers", workers, options->sched.workers);
    fs->commit_interval_s = number(word, "commit", interval, fs->commit_interval_s);
    if (fs->commit_interval_s == 0)
        fs->commit_interval_s = fs_default_config().commit_interval_s;
    seconds(word, "attr_timeout", &options->attr_timeout_s);
    seconds(word, "entry_timeout", &options->entry_timeout_s);
    seconds(word, "negative_timeout", &options->negative_timeout_s);
}

static void parse_flags(struct word *word, struct options *options)
{
    struct fs_config *fs = &options->fs;
    if (is_flag(word, "relatime") || is_flag(word, "atime") || is_flag(word, "nostrictatime"))
        fs->atime = ATIME_RELATIVE;
    if (is_flag(word, "noatime"))
        fs->atime = ATIME_NEVER;
    if (is_flag(word, "strictatime") || is_flag(word, "norelatime"))
        fs->atime = ATIME_STRICT;
    if (is_flag(word, "nodiratime") || is_flag(word, "diratime"))
        fs->skips_directory_atime = word->text[0] == 'n';
    if (is_flag(word, "writeback_cache") || is_flag(word, "no_writeback_cache"))
        fs->client_owns_times = word->text[0] != 'n';
    if (is_flag(word, "kernel"))
        fuse_opt_add_arg(&options->fuse, "-oallow_other,suid,dev");
    /* Common in fstab lines, and always so here. */
    is_flag(word, "defaults");
    is_flag(word, "acl");
    is_flag(word, "user_xattr");
}

/* These matter to us as well as to the kernel's mount. */
static void observe_fuse_option(struct word *word, struct options *options)
{
    if (is_flag(word, "ro") || is_flag(word, "rw"))
        options->device.read_only = word->text[1] == 'o';
    if (is_flag(word, "dirsync") || is_flag(word, "sync"))
        options->fs.syncs_directories = true;
    if (is_flag(word, "debug"))
        options->foreground = true;
    struct range bytes = {4096, UINT32_MAX, "a number of bytes, at least 4096", false};
    options->max_read = number(word, "max_read", bytes, options->max_read);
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
    struct word word = {.text = text};
    parse_tuning(&word, options);
    parse_flags(&word, options);
    if (!word.is_known) {
        observe_fuse_option(&word, options);
        pass_to_fuse(options, text);
    }
    return word.is_bad ? -1 : 0;
}

/* libfuse splits the list, since it knows how commas are escaped. */
static bool parse_option_list(char *list, struct options *options)
{
    struct fuse_args args = FUSE_ARGS_INIT(3, ((char *[]){"aiosfs", "-o", list, NULL}));
    int result = *list ? fuse_opt_parse(&args, options, NULL, take_option) : 0;
    fuse_opt_free_args(&args);
    return result == 0;
}

static unsigned default_workers(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0)
        return MAX_DEFAULT_WORKERS;
    return min_u64(CPU_COUNT(&cpus), MAX_DEFAULT_WORKERS);
}

/* Absolute if it exists, since the daemon leaves its directory. */
static char *resolve(const char *path)
{
    char *resolved = realpath(path, NULL);
    return resolved ? resolved : must_strdup(path);
}

/* In front, so that the user's own fsname= wins. */
static void name_the_mount(struct options *options)
{
    char name[PATH_MAX + 16];
    char *list = must_strdup("-osubtype=aiosfs,default_permissions");
    snprintf(name, sizeof(name), "fsname=%s", options->source);
    fuse_opt_add_opt_escaped(&list, name);
    if (options->fs.atime == ATIME_NEVER)
        fuse_opt_add_opt(&list, "noatime");
    fuse_opt_insert_arg(&options->fuse, 1, list);
    free(list);
}

bool options_parse(int argc, char **argv, struct options *options, int *exit_code)
{
    static const struct option long_options[] = {
        {"help", no_argument, NULL, 'h'}, {"version", no_argument, NULL, 'V'}, {0}};
    *options = (struct options){
        .sched.workers = default_workers(),
        .fs = fs_default_config(),
        .attr_timeout_s = DEFAULT_TIMEOUT_S,
        .entry_timeout_s = DEFAULT_TIMEOUT_S,
        .negative_timeout_s = DEFAULT_TIMEOUT_S,
    };
    fuse_opt_add_arg(&options->fuse, "aiosfs");
    *exit_code = EXIT_USAGE;
    opterr = 0;
    for (int letter; (letter = getopt_long(argc, argv, ":fdho:V", long_options, NULL)) != -1;) {
        if (letter == 'h' || letter == 'V') {
            fputs(letter == 'h' ? USAGE : "aiosfs " AIOSFS_VERSION "\n", stdout);
            *exit_code = EXIT_SUCCESS;
            return false;
        }
        if (letter == '?' || letter == ':') {
            log_line("%s %s; see aiosfs --help", letter == ':' ? "no value for" : "unknown option",
                     optopt ? (char[]){'-', (char)optopt, '\0'} : argv[optind - 1]);
            return false;
        }
        options->foreground |= letter == 'f';
        if (letter != 'f' && !parse_option_list(letter == 'o' ? optarg : "debug", options))
            return false;
    }
    if (argc - optind != 2) {
        log_line("usage: aiosfs SOURCE MOUNTPOINT [-f] [-o OPTIONS]; see aiosfs --help");
        return false;
    }
    options->source = resolve(argv[optind]);
    options->mountpoint = resolve(argv[optind + 1]);
    name_the_mount(options);
    options->connection = fuse_parse_conn_info_opts(&options->fuse);
    return options->connection != NULL;
}

void options_free(struct options *options)
{
    fuse_opt_free_args(&options->fuse);
    free(options->connection);
    free(options->source);
    free(options->mountpoint);
}
