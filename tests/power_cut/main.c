/*
 * The power-cut rig. Each seed runs one workload on the test drive, and its trace is then cut at
 * many moments. aiosfs, the kernel and e2fsck recover the states in turn; e2fsck -fn and the
 * kernel's view of the files judge every one.
 */
#include "base/counters.h"
#include "base/log.h"
#include "cut.h"
#include "history.h"
#include "hooks.h"
#include "kernel.h"
#include "support/mounted.h"

#include <getopt.h>
#include <stdio.h>
#include <sys/mount.h>

#define IMAGE_BYTES (10 * MIB)
/* On a tmpfs of our own, which the kernel's mounts of the image then cover. */
#define OLD_FILES_FOLDER KERNEL_MOUNTPOINT

enum {
    STATES_PER_SEED = 50,
    EXIT_BAD_STATE = 1,
    EXIT_CANNOT_RUN = 2,
};

enum replayer {
    BY_AIOSFS,
    BY_KERNEL,
    BY_E2FSCK,
    REPLAYERS
};

static const char *const REPLAYER_NAMES[] = {"aiosfs", "the kernel", "e2fsck"};

enum {
    FORMATS_PER_FAMILY = 4
};

/* Each with the smallest journal that there is, so that it wraps. */
static const struct family {
    const char *name;
    const char *formats[FORMATS_PER_FAMILY];
    bool has_old_files; /* since aiosfs itself makes nothing inline */
} FAMILIES[] = {
    {"ext4",
     {
         "-b 1024 -J size=1",
         "-b 4096 -J size=4",
         "-b 1024 -J size=1 -g 2048 -O orphan_file,metadata_csum_seed",
         "-b 2048 -J size=2 -O ^metadata_csum,^64bit",
     },
     false},
    {"ext3",
     {
         "-t ext3 -b 1024 -J size=1",
         "-t ext3 -b 4096 -J size=4",
         "-t ext3 -b 1024 -J size=1 -g 2048 -O ^dir_index,^filetype",
         "-t ext3 -b 2048 -J size=2 -O uninit_bg,meta_bg,^resize_inode",
     },
     false},
    {"inline_data",
     {
         "-b 1024 -J size=1 -O inline_data",
         "-b 4096 -J size=4 -O inline_data,fast_commit",
         "-t ext3 -b 1024 -J size=1 -O inline_data",
         "-b 2048 -J size=2 -I 512 -O inline_data,^metadata_csum",
     },
     true},
};

static struct {
    unsigned first_seed;
    unsigned states;
    struct fs_config config;
    const struct family *family;
    struct image image;
    uint8_t *formatted; /* the image before the workload */
    uint8_t *crashed;   /* and before a recovery */
    unsigned second_cuts;
} rig = {.first_seed = 1, .states = 1000, .family = FAMILIES};

static void format_image(unsigned seed, unsigned volume_number)
{
    char options[256];
    snprintf(options, sizeof(options),
             "%s%s -m 0 -N 512 -U %08x-%04x-4000-8000-000000000000 "
             "-E nodiscard,lazy_journal_init=1,hash_seed=%08x-0000-4000-8000-000000000001",
             rig.family->formats[seed % FORMATS_PER_FAMILY],
             rig.family->has_old_files ? " -d " OLD_FILES_FOLDER : "", seed, volume_number, seed);
    image_format(&rig.image, options);
}

static struct test_device *make_drive(unsigned seed)
{
    static const uint32_t transfer_limits[] = {8 * KIB, 32 * KIB, MIB};
    struct test_device *drive =
        test_device_create(worker_self()->sched, rig.image.bytes, IMAGE_BYTES, seed);
    drive->device->max_request_bytes = transfer_limits[seed % ARRAY_LEN(transfer_limits)];
    drive->device->has_volatile_cache = seed % 11 != 0;
    return drive;
}

/* Some volumes are made over a former one, whose log is then still in the journal's blocks. */
static int prepare_image(unsigned seed)
{
    /* So that a block which is exposed before it is written shows. */
    memset(rig.image.bytes, 0xee, IMAGE_BYTES);
    int err = 0;
    if (seed % 5 == 0) {
        format_image(seed, 1);
        struct test_device *drive = make_drive(seed);
        struct history history = {0};
        err = workload_run(drive, ~seed, rig.config, &history);
        history_free(&history);
        test_device_destroy(drive);
    }
    format_image(seed, 0);
    memcpy(rig.formatted, rig.image.bytes, IMAGE_BYTES);
    return err;
}

/* With `cuts_again`, leaves the image as a second cut, somewhere in the recovery, would. */
static int recover_with_aiosfs(bool cuts_again, unsigned *random_state)
{
    if (cuts_again)
        memcpy(rig.crashed, rig.image.bytes, IMAGE_BYTES);
    struct test_device *drive = test_device_create(worker_self()->sched, rig.image.bytes,
                                                   IMAGE_BYTES, rand_r(random_state));
    struct fs_config config = rig.config;
    config.commit_interval_s = 0;
    struct fs *fs;
    int err = fs_mount(drive->device, &config, &fs);
    if (!err)
        err = fs_unmount(fs);
    if (!err && cuts_again) {
        uint64_t first_write_at = test_device_find(drive, 0, is_write)->sent_at;
        memcpy(rig.image.bytes, rig.crashed, IMAGE_BYTES);
        cut_power(drive, first_write_at + rand_r(random_state) % (drive->clock - first_write_at),
                  random_state, rig.image.bytes);
        rig.second_cuts++;
    }
    test_device_destroy(drive);
    return err;
}

static bool state_is_sound(const struct history *history, uint64_t cut_at, enum replayer replayer,
                           unsigned *random_state)
{
    if (rand_r(random_state) % 4 == 0 && recover_with_aiosfs(true, random_state) != 0)
        return false;
    if (replayer == BY_AIOSFS && recover_with_aiosfs(false, random_state) != 0)
        return false;
    /* Replays and cleans up orphans. It repairs nothing unless the volume is marked as in error. */
    if (replayer == BY_E2FSCK && image_run(&rig.image, "e2fsck -p", 1) > 1)
        return false;
    /* Judged first where possible, since even a read-only kernel mount would finish a recovery. */
    if (replayer != BY_KERNEL && image_check(&rig.image) != 0)
        return false;
    if (kernel_mount(replayer != BY_KERNEL) != 0)
        return false;
    bool is_allowed = history_allows(history, cut_at, KERNEL_MOUNTPOINT);
    return kernel_unmount() == 0 && is_allowed &&
           (replayer != BY_KERNEL || image_check(&rig.image) == 0);
}

static int try_seed(unsigned seed)
{
    hooks_seed(seed);
    worker_self()->yield_state = seed;
    bool is_sound = prepare_image(seed) == 0;
    struct test_device *drive = make_drive(seed);
    struct history history = {0};
    is_sound = is_sound && workload_run(drive, seed, rig.config, &history) == 0;
    if (!is_sound)
        log_line("the workload failed; repeat with --seed %u", seed);

    unsigned random_state = seed;
    for (unsigned state = 0; is_sound && state < STATES_PER_SEED; state++) {
        uint64_t cut_at = rand_r(&random_state) % (drive->clock + 1);
        enum replayer replayer = (seed + state) % REPLAYERS;
        memcpy(rig.image.bytes, rig.formatted, IMAGE_BYTES);
        cut_power(drive, cut_at, &random_state, rig.image.bytes);
        is_sound = state_is_sound(&history, cut_at, replayer, &random_state);
        if (!is_sound)
            log_line("bad state %u, cut at %" PRIu64 " of %" PRIu64 " and recovered by %s; repeat "
                     "with --seed %u",
                     state, cut_at, drive->clock, REPLAYER_NAMES[replayer], seed);
    }
    if (is_sound && drive->has_seen_racing_writes)
        is_sound = log_failure(false, "two writes to a sector raced; repeat with --seed %u", seed);
    history_free(&history);
    test_device_destroy(drive);
    return is_sound ? EXIT_SUCCESS : EXIT_BAD_STATE;
}

static int try_seeds(void *sched UNUSED)
{
    unsigned seeds = div_round_up(rig.states, STATES_PER_SEED);
    for (unsigned i = 0; i < seeds; i++)
        if (try_seed(rig.first_seed + i) != EXIT_SUCCESS)
            return EXIT_BAD_STATE;
    printf("%u states sound, %u of them cut again in recovery; %" PRIu64 " commits, %" PRIu64
           " of them in one write, %" PRIu64 " checkpoints, %" PRIu64
           " transactions replayed by aiosfs\n",
           seeds * STATES_PER_SEED, rig.second_cuts, counter_total(COUNTER_commits),
           counter_total(COUNTER_commits_one_write), counter_total(COUNTER_checkpoints),
           counter_total(COUNTER_replayed_transactions));
    return EXIT_SUCCESS;
}

static bool choose_family(const char *name)
{
    for (rig.family = FAMILIES; rig.family < FAMILIES + ARRAY_LEN(FAMILIES); rig.family++)
        if (strcmp(rig.family->name, name) == 0)
            return true;
    return false;
}

static bool parse_arguments(int argc, char **argv)
{
    static const struct option options[] = {
        {"seed", required_argument, NULL, 's'},   {"states", required_argument, NULL, 'n'},
        {"overlap", no_argument, NULL, 'O'},      {"serial", no_argument, NULL, 'S'},
        {"data-journal", no_argument, NULL, 'J'}, {"format", required_argument, NULL, 'f'},
        {"break", required_argument, NULL, 'b'},  {0},
    };
    for (int letter; (letter = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (letter == 's')
            rig.first_seed = strtoul(optarg, NULL, 10);
        else if (letter == 'n')
            rig.states = strtoul(optarg, NULL, 10);
        else if (letter == 'O' || letter == 'S')
            rig.config.commit_mode = letter == 'O' ? COMMIT_OVERLAP : COMMIT_SERIAL;
        else if (letter == 'J')
            rig.config.data_mode = DATA_JOURNAL;
        else if (!(letter == 'b' && hooks_break(optarg)) &&
                 !(letter == 'f' && choose_family(optarg)))
            return false;
    }
    return optind == argc && rig.states > 0;
}

int main(int argc, char **argv)
{
    rig.config = fs_default_config();
    if (!parse_arguments(argc, argv))
        return log_failure(EXIT_CANNOT_RUN,
                           "usage: power_cut [--seed N] [--states N] [--overlap|--serial] "
                           "[--data-journal] [--format ext4|ext3|inline_data] "
                           "[--break SAFEGUARD]; hooks.c names the safeguards");
    image_create(&rig.image, IMAGE_BYTES);
    if (kernel_attach(&rig.image) != 0)
        return EXIT_CANNOT_RUN;
    if (rig.family->has_old_files && (mount("none", OLD_FILES_FOLDER, "tmpfs", 0, NULL) != 0 ||
                                      !workload_make_old_files(OLD_FILES_FOLDER)))
        return log_failure(EXIT_CANNOT_RUN, "cannot make the old files: %s", strerror(errno));
    rig.formatted = must_alloc(IMAGE_BYTES);
    rig.crashed = must_alloc(IMAGE_BYTES);
    return run_on_scheduler(&(struct sched_config){.workers = 1, .yield_seed = 1}, try_seeds);
}
