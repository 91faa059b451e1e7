#include "jobs.h"

#include "base/counters.h"
#include "base/log.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PROGRESS_INTERVAL_S = 10
};

struct tally *tally;

static struct shared {
    struct tally tally;
    unsigned first_seed;
    unsigned seed_count;
    atomic_uint seeds_taken;
    atomic_bool has_failed;
    double began_s;
    atomic_uint intervals_reported;
} * shared;

/* The rig has replaced monotonic_ns(). */
static double real_time_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / NS_PER_S;
}

static void print_progress_if_due(void)
{
    double elapsed_s = real_time_s() - shared->began_s;
    unsigned intervals = (unsigned)elapsed_s / PROGRESS_INTERVAL_S;
    unsigned done = tally->states;
    if (done == 0 || atomic_exchange(&shared->intervals_reported, intervals) >= intervals)
        return;
    unsigned wanted = shared->seed_count * STATES_PER_SEED;
    double rate = done / elapsed_s;
    printf("%u of %u states, %.0f a second, %.0f s to go\n", done, wanted, rate,
           (wanted - done) / rate);
    fflush(stdout);
}

bool jobs_take_seed(unsigned *seed)
{
    print_progress_if_due();
    unsigned taken = shared->seeds_taken++;
    *seed = shared->first_seed + taken;
    return taken < shared->seed_count && !shared->has_failed;
}

static _Noreturn void be_job(int (*job)(void))
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int status = job();
    tally->commits += counter_total(COUNTER_commits);
    tally->one_write_commits += counter_total(COUNTER_commits_one_write);
    tally->relocated_commits += counter_total(COUNTER_commits_relocated);
    tally->checkpoints += counter_total(COUNTER_checkpoints);
    tally->replayed_transactions += counter_total(COUNTER_replayed_transactions);
    tally->orphans_cleaned += counter_total(COUNTER_orphans_cleaned);
    exit(status);
}

static int wait_for_jobs(void)
{
    int worst = EXIT_SUCCESS;
    for (int status; wait(&status) > 0;) {
        int result = WIFEXITED(status) ? WEXITSTATUS(status)
                                       : log_failure(128 + WTERMSIG(status), "a job died: %s",
                                                     strsignal(WTERMSIG(status)));
        worst = max_u64(worst, result);
        shared->has_failed = worst != EXIT_SUCCESS;
    }
    return worst;
}

int jobs_run(unsigned job_count, unsigned first_seed, unsigned seed_count, int (*job)(void))
{
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT(shared != MAP_FAILED);
    shared->first_seed = first_seed;
    shared->seed_count = seed_count;
    shared->began_s = real_time_s();
    tally = &shared->tally;
    for (unsigned i = 0; i < job_count; i++) {
        pid_t child = fork();
        if (child < 0)
            return log_failure(EXIT_CANNOT_RUN, "cannot start a job: %s", strerror(errno));
        if (child == 0)
            be_job(job);
    }
    return wait_for_jobs();
}
