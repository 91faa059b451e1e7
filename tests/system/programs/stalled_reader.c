/*
 * stalled_reader lone|threaded FILE OFFSET: reads a block until the fast lane's library is about to
 * send the read to the source. There it prints a line and waits for one. It then prints the first
 * and the last word that the read gave, or "end", or the error's name.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    WORDS = 512,
    /* By then the ring has taken hold of a device, which needs a submission too. */
    SUBMISSIONS_BEFORE_STALL = 5,
};

static unsigned submissions;

static void stall_in_turn(void)
{
    if (submissions++ != SUBMISSIONS_BEFORE_STALL)
        return;
    puts("stalled");
    fflush(stdout);
    getchar();
}

/* The library finds this first. It reads through a descriptor, or submits without waiting. */
long stalling_syscall(long number, long a, long b, long c, long d, long e,
                      long f) __asm__("syscall");

long stalling_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    long (*next)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    if (number == SYS_pread64 || (number == SYS_io_uring_enter && (unsigned)c == 0))
        stall_in_turn();
    return next(number, a, b, c, d, e, f);
}

static void *do_nothing(void *argument)
{
    return argument;
}

int main(int argc, char **argv)
{
    int fd = argc == 4 ? open(argv[2], O_RDONLY | O_DIRECT) : -1;
    pthread_t thread;
    if (fd < 0 ||
        (strcmp(argv[1], "threaded") == 0 && pthread_create(&thread, NULL, do_nothing, NULL) != 0))
        return 2;
    alarm(100);
    static _Alignas(4096) uint64_t words[WORDS];
    ssize_t length = 0;
    while (submissions <= SUBMISSIONS_BEFORE_STALL) {
        memset(words, 0, sizeof(words));
        length = pread(fd, words, sizeof(words), strtol(argv[3], NULL, 0));
    }
    if (length > 0)
        printf("%" PRIx64 " %" PRIx64 "\n", words[0], words[WORDS - 1]);
    else
        puts(length == 0 ? "end" : strerrorname_np(errno));
    /* Nothing may be left behind: another file's bytes, or a descriptor. */
    return (length <= 0 && words[0] != 0) || fcntl(fd + 1, F_GETFD) >= 0;
}
