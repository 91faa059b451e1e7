#include "trial.h"

#include "base/log.h"
#include "cut.h"
#include "hooks.h"
#include "jobs.h"
#include "recovery.h"
#include "workload.h"

#include <stdio.h>

struct trial {
    const struct trial_options *options;
    unsigned seed;
    struct volume_under_test volume;
    struct history history;
    struct trace trace;
};

static struct test_device *make_drive(const struct trial *trial)
{
    static const uint32_t transfer_limits[] = {8 * KIB, 32 * KIB, MIB};
    struct test_device *drive = test_device_create(worker_self()->sched, trial->volume.image->bytes,
                                                   IMAGE_BYTES, trial->seed);
    drive->device->max_request_bytes = transfer_limits[trial->seed % ARRAY_LEN(transfer_limits)];
    drive->device->is_image = trial->volume.is_image;
    drive->device->has_volatile_cache = trial->volume.is_image || trial->seed % 11 != 0;
    if (trial->volume.has_log_device)
        test_device_add_log_device(drive);
    return drive;
}

/* Some volumes are made over a former one, whose log is then still in the journal's blocks. */
static int make_volume(struct trial *trial)
{
    static uint8_t formatted[IMAGE_BYTES];
    struct image *image = trial->volume.image;
    /* So that a block which is exposed before it is written shows. */
    memset(image->bytes, 0xee, IMAGE_BYTES);
    int err = 0;
    if (trial->seed % 5 == 0) {
        family_format(trial->options->family, image, trial->seed, 1);
        struct test_device *drive = make_drive(trial);
        struct history history = {0};
        err = workload_run(drive, ~trial->seed, trial->volume.config, &history);
        history_free(&history);
        test_device_destroy(drive);
    }
    family_format(trial->options->family, image, trial->seed, 0);
    trial->trace.before = memcpy(formatted, image->bytes, IMAGE_BYTES);
    return err;
}

/* During the recovery from the first. */
enum second_crash {
    NO_SECOND_CRASH,
    CUT_IN_AIOSFS,
    CUT_IN_KERNEL,
    KILL_IN_AIOSFS,
};

struct state {
    bool is_kill;
    uint64_t at;
    enum second_crash second_crash;
    enum replayer replayer;
};

static struct state choose_state(const struct trial *trial, unsigned number, unsigned *random_state)
{
    static const enum second_crash second_crashes[8] = {CUT_IN_AIOSFS, CUT_IN_AIOSFS, CUT_IN_KERNEL,
                                                        KILL_IN_AIOSFS};
    bool survives_kills = trial->volume.is_image && trial->volume.config.commit_mode == COMMIT_AUTO;
    struct state state = {.replayer = (trial->seed + number) % REPLAYERS};
    state.is_kill = survives_kills && number % 2 == 1;
    state.at = trace_pick_moment(&trial->trace, 0, random_state);
    state.second_crash = second_crashes[rand_r(random_state) % ARRAY_LEN(second_crashes)];
    if (state.second_crash == KILL_IN_AIOSFS && !state.is_kill)
        state.second_crash = NO_SECOND_CRASH;
    if (state.replayer == BY_E2FSCK && !family_suits_e2fsck(trial->options->family))
        state.replayer = BY_AIOSFS;
    if (!family_suits_kernel(trial->options->family)) {
        state.replayer = state.replayer == BY_KERNEL ? BY_AIOSFS : state.replayer;
        state.second_crash =
            state.second_crash == CUT_IN_KERNEL ? NO_SECOND_CRASH : state.second_crash;
    }
    return state;
}

/* Leaves the state in the image. */
static int reach_state(const struct trial *trial, const struct state *state, unsigned *random_state)
{
    uint8_t *medium = trial->volume.image->bytes;
    struct trace until_kill = {0};
    if (state->is_kill)
        until_kill = cut_by_kill(&trial->trace, state->at, random_state, medium);
    else
        cut_power(&trial->trace, state->at, random_state, medium);
    int err = 0;
    if (state->second_crash == CUT_IN_AIOSFS)
        err = cut_in_aiosfs_recovery(&trial->volume, state->is_kill ? &until_kill : NULL,
                                     random_state);
    else if (state->second_crash == CUT_IN_KERNEL)
        err = cut_in_kernel_recovery(&trial->volume, random_state);
    else if (state->second_crash == KILL_IN_AIOSFS)
        err = kill_in_aiosfs_recovery(&trial->volume, &until_kill, random_state);
    trace_free(&until_kill);
    return err;
}

static void save(const struct image *image, const char *path)
{
    FILE *file = fopen(path, "we");
    bool is_saved = file && fwrite(image->bytes, image->size, 1, file) == 1;
    if (!file || fclose(file) != 0 || !is_saved)
        log_line("cannot save the state as %s: %s", path, strerror(errno));
}

static void log_bad_state(const struct trial *trial, unsigned number, const struct state *state)
{
    static const char *const replayers[] = {"aiosfs", "the kernel", "e2fsck"};
    static const char *const second_crashes[] = {"", ", cut in aiosfs's recovery",
                                                 ", cut in the kernel's recovery",
                                                 ", killed in aiosfs's recovery"};
    log_line("bad state %u: %s %s at %" PRIu64 " of %" PRIu64 "%s, recovered by %s; repeat with "
             "--seed %u",
             number, trial->volume.is_image ? "image" : "drive", state->is_kill ? "killed" : "cut",
             state->at, trial->trace.clock, second_crashes[state->second_crash],
             replayers[state->replayer], trial->seed);
}

/* Each has random numbers of its own, since the kernel's recovery differs from run to run. */
static bool state_is_sound(const struct trial *trial, unsigned number, unsigned random_state)
{
    struct state state = choose_state(trial, number, &random_state);
    bool is_sound = reach_state(trial, &state, &random_state) == 0;
    if (trial->options->save_path)
        save(trial->volume.image, trial->options->save_path);
    /* The kernel's recovery is cut as if the host had written the killed image back by then. */
    struct crash crash = {state.at, state.is_kill && state.second_crash != CUT_IN_AIOSFS};
    is_sound = is_sound && recovers_soundly(&trial->volume, state.replayer, &trial->history, crash,
                                            &random_state);
    if (!is_sound)
        log_bad_state(trial, number, &state);
    tally->states++;
    tally->kills += state.is_kill;
    tally->cuts_in_aiosfs_recovery += state.second_crash == CUT_IN_AIOSFS;
    tally->cuts_in_kernel_recovery += state.second_crash == CUT_IN_KERNEL;
    return is_sound;
}

/* Not by the seed's parity, which also chooses the format. */
static bool is_on_image(enum medium medium, unsigned seed)
{
    return medium == MEDIUM_BY_SEED ? (seed + seed / 4) % 2 == 1 : medium == MEDIUM_IMAGE;
}

bool trial_run(const struct trial_options *options, struct image *image, unsigned seed)
{
    struct trial trial = {
        .options = options,
        .seed = seed,
        .volume = {image, options->config, is_on_image(options->medium, seed),
                   options->has_log_device},
        .trace.atomic_bytes = SECTOR_BYTES,
    };
    hooks_seed(seed);
    worker_self()->yield_state = seed;
    bool is_sound = make_volume(&trial) == 0;
    struct test_device *drive = make_drive(&trial);
    is_sound = is_sound && workload_run(drive, seed, options->config, &trial.history) == 0;
    if (!is_sound)
        log_line("the workload failed; repeat with --seed %u", seed);
    trace_add_drive(&trial.trace, drive);

    unsigned random_state = seed;
    for (unsigned number = 0; is_sound && number < STATES_PER_SEED; number++)
        is_sound = state_is_sound(&trial, number, rand_r(&random_state));
    if (is_sound && trial.history.has_bad_read)
        is_sound = log_failure(false, "bad read of an open file; repeat with --seed %u", seed);
    if (is_sound && drive->has_seen_racing_writes)
        is_sound = log_failure(false, "two writes to a sector raced; repeat with --seed %u", seed);
    trace_free(&trial.trace);
    history_free(&trial.history);
    test_device_destroy(drive);
    return is_sound;
}
