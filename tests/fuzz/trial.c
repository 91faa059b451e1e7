#include "trial.h"

#include "base/counters.h"
#include "drive.h"
#include "exercise.h"
#include "format/quota.h"
#include "hooks.h"

#include <semaphore.h>

enum {
    LOG_LENGTH_AT = 16,
    LOG_FIRST_AT = 20,
    LOG_START_AT = 28,
};

/* One fiber runs them all: each sched_call() from a plain thread would keep a new stack. */
struct runner {
    struct sched *sched;
    sem_t has_trial;
    sem_t has_outcome;
    const struct trial *trial;
    struct outcome outcome;
};

static void set_log_field(const struct base *base, uint32_t offset, uint32_t value)
{
    patch_apply(base, &(struct patch){.region = base_find_region(base, "log-super"),
                                      .offset = offset,
                                      .width = 4,
                                      .value = value});
}

static void prepare_log(const struct base *base, unsigned options)
{
    struct ext2_super_block *super = (void *)drive_edit(SUPERBLOCK_AT, SUPERBLOCK_BYTES);
    bool is_external = options & EXTERNAL_LOG;
    if (is_external) {
        struct ext2_super_block *logged =
            (void *)drive_edit(base_find_region(base, "copy:super")->at, SUPERBLOCK_BYTES);
        super->s_journal_inum = logged->s_journal_inum = 0;
        set_log_field(base, LOG_LENGTH_AT, LOG_DEVICE_BLOCKS);
        set_log_field(base, LOG_FIRST_AT, 2);
    }
    if (options & DIRTY_LOG) {
        super->s_feature_incompat |= EXT3_FEATURE_INCOMPAT_RECOVER;
        set_log_field(base, LOG_START_AT, base->log_start + is_external);
    }
}

static struct outcome mount_and_use(const struct trial *trial)
{
    struct outcome outcome = {0};
    unsigned options = trial->options;
    struct device *device = drive_open(worker_self()->sched, options & READ_ONLY);
    if (options & EXTERNAL_LOG)
        drive_add_log_device(device);
    struct fs_config config = fs_default_config();
    config.cache.bytes = CACHE_BYTES;
    config.commit_interval_s = 0;
    config.preload = !(options & NO_PRELOAD);
    config.errors = options & CONTINUES_AFTER_ERRORS ? ERRORS_CONTINUE : ERRORS_REMOUNT_RO;
    config.enforced_quotas = base_find_region(trial->base, "super-quota") && (options & NO_PRELOAD)
                                 ? (1U << QUOTA_KINDS) - 1
                                 : 0;
    struct fs *fs;
    if (fs_mount(device, &config, &fs) == 0) {
        outcome.has_mounted = true;
        exercise(fs, trial, &outcome);
        outcome.failures += fs_unmount(fs) != 0;
    }
    if (device->log_device)
        device_close(device->log_device);
    device_close(device);
    return outcome;
}

static void runner_main(void *argument)
{
    struct runner *runner = argument;
    for (;;) {
        TEMP_FAILURE_RETRY(sem_wait(&runner->has_trial));
        runner->outcome = mount_and_use(runner->trial);
        sem_post(&runner->has_outcome);
    }
}

static struct outcome run_on_fiber(const struct trial *trial)
{
    static struct runner runner;
    if (!runner.sched) {
        sem_init(&runner.has_trial, 0, 0);
        sem_init(&runner.has_outcome, 0, 0);
        struct sched_config config = {.workers = 1, .poll = POLL_OFF};
        ASSERT(sched_start(&config, &runner.sched) == 0);
        fiber_spawn(runner.sched->workers, "the trials", runner_main, &runner);
    }
    runner.trial = trial;
    sem_post(&runner.has_trial);
    TEMP_FAILURE_RETRY(sem_wait(&runner.has_outcome));
    return runner.outcome;
}

struct outcome trial_run(const struct trial *trial)
{
    hooks_next_trial();
    drive_load(trial->base);
    prepare_log(trial->base, trial->options);
    for (size_t i = 0; i < trial->patch_count; i++)
        patch_apply(trial->base, &trial->patches[i]);

    struct outcome outcome = run_on_fiber(trial);
    /* The drive never fails, so this is a request past its end, or a write under `ro`. */
    ASSERT(counter_total(COUNTER_device_errors) == 0);
    return outcome;
}
