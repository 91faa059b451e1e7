/*
 * lane_load FILE READS [threaded]: makes so many reads of all sizes and checks them, or with 0
 * reads until SIGTERM. Each 8-byte word of FILE holds its own offset in its low half.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    LONGEST_SHIFT = 21,
    ALIGNMENT = 4096,
};

static volatile sig_atomic_t must_end;

static void on_signal(int number)
{
    must_end = number;
}

static void *do_nothing(void *argument)
{
    return argument;
}

int main(int argc, char **argv)
{
    int fd = argc >= 3 ? open(argv[1], O_RDONLY | O_DIRECT) : -1;
    pthread_t thread;
    if (fd < 0 || (argc > 3 && pthread_create(&thread, NULL, do_nothing, NULL) != 0))
        return 2;
    signal(SIGTERM, on_signal);
    static _Alignas(ALIGNMENT) uint64_t words[(1 << LONGEST_SHIFT) / sizeof(uint64_t)];
    off_t room = lseek(fd, 0, SEEK_END) - (off_t)sizeof(words);
    for (long turn = 1, last = strtol(argv[2], NULL, 0); !must_end; must_end |= turn++ == last) {
        ssize_t bytes = 1 << (turn % 16 ? 3 + turn % 15 : LONGEST_SHIFT);
        /* An aligned read goes straight to our memory, and any other through the library's. */
        off_t offset = random() % room & -(turn / 16 % 2 ? ALIGNMENT : 8);
        if (pread(fd, words, bytes, offset) != bytes) {
            perror("pread");
            return 1;
        }
        for (off_t at = 0; at < bytes; at += 8)
            if ((uint32_t)words[at / 8] != offset + at)
                return 3;
    }
    return 0;
}
