/* Shares the seeds among processes, adds up what they did, and prints the progress. */
#pragma once

#include "base/util.h"

enum {
    STATES_PER_SEED = 50,
    EXIT_BAD_STATE = 1,
    EXIT_CANNOT_RUN = 2,
};

/* Of all jobs together. */
extern struct tally {
    atomic_uint states;
    atomic_uint kills;
    atomic_uint cuts_in_aiosfs_recovery;
    atomic_uint cuts_in_kernel_recovery;
    atomic_uint commits;
    atomic_uint one_write_commits;
    atomic_uint relocated_commits;
    atomic_uint checkpoints;
    atomic_uint replayed_transactions;
    atomic_uint orphans_cleaned;
} * tally;

/* Runs `job` in that many processes, and returns the worst of their exit statuses. */
int jobs_run(unsigned job_count, unsigned first_seed, unsigned seed_count, int (*job)(void));
/* For a job. False when no seed is left, or another job has failed. */
bool jobs_take_seed(unsigned *seed);
