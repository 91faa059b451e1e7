/*
 * sync_load PAYLOAD STEM: appends the payload over and over to STEM-small and STEM-large, with an
 * fsync after each record, and keeps replacing STEM-scratch and reading it back. Prints "began"
 * once all three are under way. On SIGTERM it prints both sizes. Any failure ends it with 1.
 */
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    /* For a commit in one write, and for an overlapped one. */
    SMALL_RECORD_BYTES = 4096,
    LARGE_RECORD_BYTES = 96 * 1024,
    PAYLOAD_BYTES = 11 * LARGE_RECORD_BYTES,
    MAX_FILE_BYTES = 32 * 1024 * 1024,
    JOBS = 3,
};

struct job {
    const char *suffix;
    size_t record_bytes;
    void (*step)(struct job *job);
    pthread_t thread;
    int fd;
    off_t size_bytes;
};

static char payload[PAYLOAD_BYTES];
static pthread_barrier_t all_began;
static atomic_bool should_stop;

static void write_durably(const struct job *job, off_t offset)
{
    if (pwrite(job->fd, payload + offset % PAYLOAD_BYTES, job->record_bytes, offset) !=
            (ssize_t)job->record_bytes ||
        fsync(job->fd) != 0)
        err(1, "writing %s", job->suffix);
}

static void append(struct job *job)
{
    if (job->size_bytes >= MAX_FILE_BYTES) {
        usleep(10000);
        return;
    }
    write_durably(job, job->size_bytes);
    job->size_bytes += job->record_bytes;
}

static void replace(struct job *job)
{
    static char found[LARGE_RECORD_BYTES];
    if (ftruncate(job->fd, 0) != 0)
        err(1, "truncating %s", job->suffix);
    write_durably(job, 0);
    posix_fadvise(job->fd, 0, 0, POSIX_FADV_DONTNEED);
    if (pread(job->fd, found, sizeof(found), 0) != sizeof(found))
        err(1, "reading %s", job->suffix);
    if (memcmp(found, payload, sizeof(found)) != 0)
        errx(1, "%s has changed", job->suffix);
}

static void *run_job(void *argument)
{
    struct job *job = argument;
    job->step(job);
    pthread_barrier_wait(&all_began);
    while (!should_stop)
        job->step(job);
    return NULL;
}

int main(int argc, char **argv)
{
    struct job jobs[JOBS] = {
        {.suffix = "small", .record_bytes = SMALL_RECORD_BYTES, .step = append},
        {.suffix = "large", .record_bytes = LARGE_RECORD_BYTES, .step = append},
        {.suffix = "scratch", .record_bytes = LARGE_RECORD_BYTES, .step = replace},
    };
    FILE *source = argc == 3 ? fopen(argv[1], "re") : NULL;
    if (!source || fread(payload, sizeof(payload), 1, source) != 1)
        errx(1, "usage: sync_load PAYLOAD STEM, with a payload of %d bytes", PAYLOAD_BYTES);
    fclose(source);

    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &ending, NULL);
    pthread_barrier_init(&all_began, NULL, JOBS + 1);
    for (struct job *job = jobs; job < jobs + JOBS; job++) {
        char path[PATH_MAX];
        snprintf(path, sizeof(path), "%s-%s", argv[2], job->suffix);
        job->fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0644);
        if (job->fd < 0 || pthread_create(&job->thread, NULL, run_job, job) != 0)
            err(1, "%s", path);
    }
    pthread_barrier_wait(&all_began);
    puts("began");
    fflush(stdout);

    sigwait(&ending, &(int){0});
    should_stop = true;
    for (struct job *job = jobs; job < jobs + JOBS; job++)
        pthread_join(job->thread, NULL);
    printf("%lld %lld\n", (long long)jobs[0].size_bytes, (long long)jobs[1].size_bytes);
    return 0;
}
