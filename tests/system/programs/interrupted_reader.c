/*
 * interrupted_reader FILE: reads at random in threads that are cancelled, under signals whose
 * handler reads too and then jumps out. Each 8-byte word of FILE holds its own offset in its low
 * half.
 */
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    WORDS = 512,
    ROUNDS = 40,
    SIGNALS = 5,
    /* So many that some land in code that runs for a few nanoseconds. */
    TIMED_JUMPS = 30000,
    /* Well above the longest rest that the library takes from a descriptor. */
    CALM_READS = 1000,
};

static int fd;
static uint32_t blocks;
static atomic_uint turn;
static _Thread_local sigjmp_buf restart;
static atomic_bool can_jump;

static void read_and_check(void)
{
    uint64_t words[WORDS];
    uint32_t offset = turn++ * UINT64_C(7919) * 8 % blocks * sizeof(words);
    /* NOLINTNEXTLINE(bugprone-signal-handler): POSIX allows it. */
    if (pread(fd, words, sizeof(words), offset) != sizeof(words))
        _exit(2);
    for (unsigned i = 0; i < WORDS; i++)
        if ((uint32_t)words[i] != offset + 8 * i)
            _exit(3);
}

static void on_signal(int number)
{
    read_and_check();
    if (number == SIGUSR2 && atomic_exchange(&can_jump, 0))
        siglongjmp(restart, 1);
}

static void jump(int number)
{
    siglongjmp(restart, number);
}

static void *read_for_ever(void *argument)
{
    sigsetjmp(restart, 1);
    can_jump = 1;
    for (;;)
        read_and_check();
    return argument;
}

static void let_it_read(void)
{
    for (unsigned seen = turn; !can_jump || turn - seen < 5;)
        usleep(50);
}

/* A signal from a timer can land anywhere; one from a thread mostly finds us in a system call. */
static void jump_out_of_reads(void)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGPROF};
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    signal(SIGPROF, jump);
    static unsigned jumps;
    sigsetjmp(restart, 1);
    if (jumps++ < TIMED_JUMPS) {
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1000 + jumps * 7}, NULL);
        for (;;)
            read_and_check();
    }
}

int main(int argc, char **argv)
{
    fd = argc == 2 ? open(argv[1], O_RDONLY | O_DIRECT) : -1;
    if (fd < 0)
        return 1;
    blocks = lseek(fd, 0, SEEK_END) / (WORDS * 8);
    alarm(60);
    signal(SIGUSR1, on_signal);
    signal(SIGUSR2, on_signal);
    for (int round = 0; round < ROUNDS; round++) {
        pthread_t thread;
        can_jump = 0;
        pthread_create(&thread, NULL, read_for_ever, NULL);
        for (int i = 0; i < SIGNALS; i++) {
            let_it_read();
            pthread_kill(thread, i % 2 ? SIGUSR2 : SIGUSR1);
        }
        let_it_read();
        pthread_cancel(thread);
        pthread_join(thread, NULL);
    }
    jump_out_of_reads();
    /* Whoever started us counts the lane's reads from here on. */
    puts("calm");
    fflush(stdout);
    getchar();
    for (int i = 0; i < CALM_READS; i++)
        read_and_check();
    return 0;
}
