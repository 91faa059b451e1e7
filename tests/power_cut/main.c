/*
 * The power-cut rig. Each seed runs one workload on the test drive, and its trace is then cut short
 * at many moments, by a power cut or a kill. aiosfs, the kernel and e2fsck recover the states in
 * turn; e2fsck -fn and the kernel's view of the files judge every one. trial.c has the main line.
 */
#include "base/log.h"
#include "breaks.h"
#include "jobs.h"
#include "kernel.h"
#include "support/task.h"
#include "trial.h"

#include <getopt.h>
#include <stdio.h>

static const char USAGE[] =
    "usage: power_cut [--seed N] [--states N] [--jobs N] [--drive|--image] [--overlap|--serial] "
    "[--data-journal] [--log-device] [--reproducible] [--format FAMILY] [--save FILE] [--break "
    "SAFEGUARD]; "
    "volumes.c names the families, and breaks.c the safeguards";

static struct {
    unsigned first_seed;
    unsigned states;
    unsigned jobs;
    struct trial_options trial;
} options = {.first_seed = 1, .states = 1000, .jobs = 1};

static struct image image;

static int try_seeds(void *sched UNUSED)
{
    for (unsigned seed; jobs_take_seed(&seed);)
        if (!trial_run(&options.trial, &image, seed))
            return EXIT_BAD_STATE;
    return EXIT_SUCCESS;
}

static int run_job(void)
{
    image_create(&image, IMAGE_BYTES);
    if (kernel_attach(&image) != 0 || family_prepare(options.trial.family) != 0)
        return EXIT_CANNOT_RUN;
    return run_on_scheduler(&(struct sched_config){.workers = 1, .yield_seed = 1}, try_seeds);
}

static bool take_option(int letter, const char *value)
{
    switch (letter) {
    case 's':
        options.first_seed = strtoul(value, NULL, 10);
        return true;
    case 'n':
        options.states = strtoul(value, NULL, 10);
        return options.states > 0;
    case 'j':
        options.jobs = strtoul(value, NULL, 10);
        return options.jobs > 0;
    case 'D':
    case 'I':
        options.trial.medium = letter == 'D' ? MEDIUM_DRIVE : MEDIUM_IMAGE;
        return true;
    case 'O':
    case 'S':
        options.trial.config.commit_mode = letter == 'O' ? COMMIT_OVERLAP : COMMIT_SERIAL;
        return true;
    case 'J':
        options.trial.config.data_mode = DATA_JOURNAL;
        return true;
    case 'R':
        options.trial.config.is_reproducible = true;
        return true;
    case 'L':
        options.trial.has_log_device = true;
        return true;
    case 'f':
        options.trial.family = family_named(value);
        return options.trial.family != NULL;
    case 'k':
        options.trial.save_path = value;
        return true;
    case 'b':
        return break_safeguard(value);
    default:
        return false;
    }
}

static bool parse_arguments(int argc, char **argv)
{
    static const struct option known[] = {
        {"seed", required_argument, NULL, 's'},   {"states", required_argument, NULL, 'n'},
        {"jobs", required_argument, NULL, 'j'},   {"drive", no_argument, NULL, 'D'},
        {"image", no_argument, NULL, 'I'},        {"overlap", no_argument, NULL, 'O'},
        {"serial", no_argument, NULL, 'S'},       {"data-journal", no_argument, NULL, 'J'},
        {"format", required_argument, NULL, 'f'}, {"save", required_argument, NULL, 'k'},
        {"break", required_argument, NULL, 'b'},  {"log-device", no_argument, NULL, 'L'},
        {"reproducible", no_argument, NULL, 'R'}, {0},
    };
    for (int letter; (letter = getopt_long(argc, argv, "", known, NULL)) != -1;)
        if (!take_option(letter, optarg))
            return false;
    /* Another job would save a sound state over the bad one. */
    return optind == argc && !(options.trial.save_path && options.jobs > 1);
}

static void print_tally(void)
{
    printf("%u states sound: %u kills, %u cut in aiosfs's recovery, %u in the kernel's; "
           "%u commits, %u in one write, %u relocated, %u checkpoints; "
           "aiosfs replayed %u transactions and finished %u orphans\n",
           tally->states, tally->kills, tally->cuts_in_aiosfs_recovery,
           tally->cuts_in_kernel_recovery, tally->commits, tally->one_write_commits,
           tally->relocated_commits, tally->checkpoints, tally->replayed_transactions,
           tally->orphans_cleaned);
}

int main(int argc, char **argv)
{
    options.trial.config = fs_default_config();
    options.trial.family = family_named("ext4");
    if (!parse_arguments(argc, argv))
        return log_failure(EXIT_CANNOT_RUN, "%s", USAGE);
    int status = jobs_run(options.jobs, options.first_seed,
                          div_round_up(options.states, STATES_PER_SEED), run_job);
    if (status == EXIT_SUCCESS)
        print_tally();
    return status;
}
