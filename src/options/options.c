#include "options/options.h"

#include "base/cgroup.h"
#include "base/log.h"
#include "options/control.h"
#include "source/claim.h"
#include "source/locate.h"

#include <ctype.h>
#include <getopt.h>
#include <sched.h>
#include <stdio.h>

/* Nothing changes the volume behind the kernel's back, so its caches need never expire. */
#define DEFAULT_TIMEOUT_S 86400.0
#define LAST_EXT4_SECOND ((UINT64_C(3) << 32) + INT32_MAX)

enum {
    MAX_DEFAULT_WORKERS = 16,
    FIRST_LIBFUSE_WITH_NOSYMFOLLOW = 317,
};

static const char USAGE[] =
    "usage: aiosfs SOURCE MOUNTPOINT [-f] [-o OPTIONS]\n"
    "\n"
    "Mounts the ext2, ext3 or ext4 volume in SOURCE: an image, a block device, /dev/ngXnY,\n"
    "LABEL=NAME or UUID=ID.\n"
    "\n"
    "  -f                   stay in the foreground\n"
    "  -s                   use one worker\n"
    "  -d                   trace requests, in the foreground\n"
    "  -h, --help           show this\n"
    "  -V, --version        show the version\n"
    "\n"
    "Options, with the default first:\n"
    "  rw, ro               ro never writes to SOURCE\n"
    "  kernel               allow_other,default_permissions,suid,dev\n"
    "  fakeroot             check no permissions\n"
    "  uid=N, gid=N         show everything with this owner\n"
    "  new_owner=UID:GID    store new files with this owner; implies fakeroot\n"
    "  umask=MASK           show everything with this mode\n"
    "  partition=N          of a whole disk; or offset=BYTES\n"
    "  sb=N                 read the volume through the backup superblock at N KiB\n"
    "  norecovery           do not replay the journal; a dirty volume is then read-only\n"
    "  discard              give freed space back to SOURCE\n"
    "  directio             bypass the host's cache for an image\n"
    "  journal_path=PATH    an external journal that its UUID does not lead to\n"
    "  lockfile=PATH        exists until the last write is done\n"
    "  auto_unmount         clear away the mount if the daemon dies\n"
    "  cache_size=128M      at least 8M; by default at most a quarter of the cgroup's limit\n"
    "  commit=5             the most seconds between commits\n"
    "  workers=N            one for each CPU, up to 16\n"
    "  writeback_cache      let the kernel gather small writes\n"
    "  relatime, noatime, strictatime, nodiratime, nosymfollow, noacl, minixdf, nouid32\n"
    "  grpid                new files get their directory's group\n"
    "  resuid=N, resgid=N   who may take the reserved blocks\n"
    "  max_dir_size_kb=N    directories stop growing at this size\n"
    "  data_err=ignore|abort\n"
    "  data=ordered|journal\n"
    "  errors=remount-ro|continue|panic\n"
    "  opens=auto|always    with auto, a read-only mount has the kernel open files by itself\n"
    "  confine=on|off       off leaves the daemon all of your rights, for debugging\n"
    "  transport=auto|dev|uring\n"
    "  backend=auto|nvme|uring|sync\n"
    "  commit_mode=auto|overlap|serial\n"
    "  poll=hybrid|off|iopoll|sqpoll\n"
    "  lane=on|off|busy     the fast lane, for programs under aiosfs-run\n"
    "  preload=on|off, pool=on|off, fixedbufs=on|off, lazy_insert=on|off\n"
    "  and the rest of ext4's, mount's and FUSE's, such as allow_other and fsname=NAME\n";

static unsigned default_workers(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0)
        return MAX_DEFAULT_WORKERS;
    return min_u64(CPU_COUNT(&cpus), MAX_DEFAULT_WORKERS);
}

/* Inodes and requests in progress take up to as much again, and the kernel charges us its share. */
static uint64_t fit_cache_to_cgroup(uint64_t bytes)
{
    return max_u64(min_u64(bytes, cgroup_memory_limit() / 4), MIN_CACHE_BYTES);
}

/* Absolute if it exists, since the daemon leaves its directory. */
static char *resolve_mountpoint(const char *path)
{
    char *resolved = descriptor_named_by(path) < 0 ? realpath(path, NULL) : NULL;
    return resolved ? resolved : must_strdup(path);
}

bool libfuse_knows_nosymfollow(void)
{
    return fuse_version() >= FIRST_LIBFUSE_WITH_NOSYMFOLLOW;
}

bool options_admit_others(const struct options *options)
{
    static const struct fuse_opt wanted[] = {{"allow_other", 0, true}, FUSE_OPT_END};
    struct fuse_args arguments = FUSE_ARGS_INIT(options->fuse.argc, options->fuse.argv);
    int is_given = false;
    if (fuse_opt_parse(&arguments, &is_given, wanted, NULL) == 0)
        fuse_opt_free_args(&arguments);
    return is_given;
}

static void add_our_fuse_options(struct options *options)
{
    char name[PATH_MAX + 16];
    char *list = must_strdup("-osubtype=aiosfs");
    snprintf(name, sizeof(name), "fsname=%s", options->source);
    fuse_opt_add_opt_escaped(&list, name);
    if (options->fs.atime == ATIME_NEVER)
        fuse_opt_add_opt(&list, "noatime");
    if (options->forbids_symlinks && libfuse_knows_nosymfollow())
        fuse_opt_add_opt(&list, "nosymfollow");
    if (!options->owners.fakes_root)
        fuse_opt_add_opt(&list, "default_permissions");
    if (options->acts_as_kernel)
        fuse_opt_add_opt(&list, "allow_other,suid,dev");
    /* In front, so that the user's own fsname=, nosuid and nodev win. */
    fuse_opt_insert_arg(&options->fuse, 1, list);
    free(list);
    /* Last, since under fakeroot anyone can make a set-uid program. */
    if (options->owners.fakes_root)
        fuse_opt_add_arg(&options->fuse, "-onosuid,nodev");
}

/* So that aiosctl knows the mount under a type of the user's; see control.h. */
static void mark_as_ours(struct options *options)
{
    if (!options->subtype || strcmp(options->subtype, "aiosfs") == 0)
        return;
    char option[NAME_MAX + 16] = "max_read=" AIOSFS_MAX_READ_MARK;
    if (options->max_read)
        snprintf(option, sizeof(option), "subtype=%.*s" AIOSFS_TYPE_SUFFIX, NAME_MAX,
                 options->subtype);
    char *list = NULL;
    fuse_opt_add_opt_escaped(&list, option);
    options_parse_list(list, options);
    free(list);
}

/* Apptainer gives the offset only to a library that it preloads, and that cannot see our I/O. */
static bool take_preload_offset(const char *source, struct options *options)
{
    const char *file = getenv("OFFSETPRELOAD_FILE");
    const char *offset = getenv("OFFSETPRELOAD_OFFSET");
    if (!file || !offset || strcmp(file, source) != 0 || options->device.has_offset ||
        options->device.partition)
        return true;
    char option[64];
    snprintf(option, sizeof(option), "offset=%s", offset);
    return options_parse_list(option, options);
}

static bool take_source_date_epoch(struct options *options)
{
    const char *value = getenv("SOURCE_DATE_EPOCH");
    if (!value || !*value)
        return true;
    char *end;
    uint64_t seconds = strtoull(value, &end, 10);
    if (!isdigit(*value) || *end || seconds > LAST_EXT4_SECOND)
        return log_failure(
            false, "bad SOURCE_DATE_EPOCH %s; it takes seconds since 1970, up to the year 2446",
            value);
    options->fs.is_reproducible = true;
    options->fs.epoch_s = (int64_t)seconds;
    /* The kernel would choose the times, and when each write arrives. */
    options->fs.client_owns_times = false;
    return true;
}

/* After the last option, which may take back an earlier one. */
static bool can_honour(const struct ext4_options *ext4)
{
    struct reason refusal;
    return ext4_options_check(ext4, &refusal) == 0 ||
           log_failure(false, "the option %s", refusal.text);
}

static bool parse_flags(int argc, char **argv, struct options *options, int *exit_code)
{
    static const struct option long_options[] = {{"help", no_argument, NULL, 'h'},
                                                 {"helpfull", no_argument, NULL, 'h'},
                                                 {"version", no_argument, NULL, 'V'},
                                                 {0}};
    opterr = 0;
    for (int letter; (letter = getopt_long(argc, argv, ":fdsho:V", long_options, NULL)) != -1;) {
        if (letter == 'h' || letter == 'V') {
            fputs(letter == 'h' ? USAGE : "aiosfs " AIOSFS_VERSION "\n", stdout);
            *exit_code = letter == 'h' && options->acts_as_fuse2fs ? EXIT_USAGE : EXIT_SUCCESS;
            return false;
        }
        if (letter == '?' || letter == ':')
            return log_failure(false, "%s %s; see aiosfs --help",
                               letter == ':' ? "no value for" : "unknown option",
                               optopt ? (char[]){'-', (char)optopt, '\0'} : argv[optind - 1]);
        options->foreground |= letter == 'f';
        if (letter == 's')
            options->sched.workers = 1;
        if ((letter == 'o' || letter == 'd') &&
            !options_parse_list(letter == 'o' ? optarg : "debug", options))
            return false;
    }
    if (argc - optind != 2)
        return log_failure(false,
                           "usage: aiosfs SOURCE MOUNTPOINT [-f] [-o OPTIONS]; see aiosfs --help");
    if (options->device.has_offset && options->device.partition)
        return log_failure(false, "offset= and partition= exclude each other; give one");
    return can_honour(&options->ext4) && take_preload_offset(argv[optind], options) &&
           take_source_date_epoch(options);
}

void options_init(struct options *options)
{
    *options = (struct options){
        .acts_as_fuse2fs = strcmp(program_invocation_short_name, "fuse2fs") == 0,
        .owners = {.uid = AS_STORED, .gid = AS_STORED, .umask = AS_STORED},
        .confines = true,
        .sched = {.workers = default_workers(), .restricts_rings = true},
        .device.may_fall_back_to_read_only = true,
        .fs = fs_default_config(),
        .attr_timeout_s = DEFAULT_TIMEOUT_S,
        .entry_timeout_s = DEFAULT_TIMEOUT_S,
        .negative_timeout_s = DEFAULT_TIMEOUT_S,
    };
    options->fs.cache.bytes = fit_cache_to_cgroup(options->fs.cache.bytes);
    options->fs.shares_reserved_blocks = getenv("FUSE2FS_ALLOC_ALL_BLOCKS");
    fuse_opt_add_arg(&options->fuse, "aiosfs");
}

bool options_parse(int argc, char **argv, struct options *options, int *exit_code)
{
    options_init(options);
    *exit_code = EXIT_USAGE;
    if (!parse_flags(argc, argv, options, exit_code))
        return false;

    const char *log_path = getenv("FUSE2FS_LOGFILE");
    if (log_path && log_to_file(log_path) != 0) {
        *exit_code = EXIT_NO_LOG_FILE;
        return false;
    }
    options->source = locate_source(argv[optind]);
    if (!options->source) {
        *exit_code = EXIT_MOUNT_FAILED;
        return false;
    }
    options->mountpoint = resolve_mountpoint(argv[optind + 1]);
    owners_learn_mounter(&options->owners);
    add_our_fuse_options(options);
    mark_as_ours(options);
    options->connection = fuse_parse_conn_info_opts(&options->fuse);
    return options->connection != NULL;
}

bool options_parse_remount(char *list, struct ext4_options *ext4)
{
    struct options *options = must_alloc(sizeof(*options));
    options_init(options);
    options->is_for_remount = true;
    bool is_good = options_parse_list(list, options) && can_honour(&options->ext4);
    *ext4 = options->ext4;
    options_free(options);
    free(options);
    return is_good;
}

void options_free(struct options *options)
{
    fuse_opt_free_args(&options->fuse);
    free(options->connection);
    free(options->lock_path);
    free(options->device.journal_path);
    free(options->subtype);
    free(options->source);
    free(options->mountpoint);
}
