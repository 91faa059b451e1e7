/*
 * neighbouring_stores FILE SECONDS: writes a counter to FILE through a write-only descriptor, while
 * a thread stores its own to a mapping of the same page. It fails if either ever loses a value.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum {
    STORED_WORD,
    WRITTEN_WORD,
};

static volatile uint64_t *words;

static void must_hold(unsigned word, uint64_t value)
{
    if (words[word] != value) {
        fprintf(stderr, "a %s was lost\n", word == STORED_WORD ? "store" : "write");
        _exit(1);
    }
}

static void *store_for_ever(void *argument)
{
    for (uint64_t value = 1; value != 0; value++) {
        words[STORED_WORD] = value;
        must_hold(STORED_WORD, value);
    }
    return argument;
}

int main(int argc, char **argv)
{
    int fd = argc == 3 ? open(argv[1], O_WRONLY | O_CREAT, 0644) : -1;
    if (fd < 0 || ftruncate(fd, getpagesize()) != 0)
        return 2;
    words = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    if (words == MAP_FAILED || pthread_create(&(pthread_t){0}, NULL, store_for_ever, NULL) != 0)
        return 2;
    time_t end = time(NULL) + strtol(argv[2], NULL, 10);
    for (uint64_t value = 1; time(NULL) < end; value++) {
        if (pwrite(fd, &value, sizeof(value), WRITTEN_WORD * sizeof(value)) != sizeof(value))
            return 2;
        must_hold(WRITTEN_WORD, value);
        /* Bytes that were written can be stored to afterwards. */
        words[WRITTEN_WORD] = 0;
        if (value % 64 == 0 &&
            (msync((void *)words, getpagesize(), MS_SYNC) != 0 || pwrite(fd, "", 1, 100) != 1))
            return 2;
        must_hold(WRITTEN_WORD, 0);
    }
    return 0;
}
