/*
 * racing_reader direct|buffered ROUNDS: threads read a file in the current folder while it is
 * changed in every way, and while another file takes the blocks that it frees. Each read must show
 * a state that the file had between that read's start and its end. Exits with 1 if one does not.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RACED "raced"
#define OTHER "other"
#define MUST(condition) must(condition, #condition)

enum {
    BLOCK_BYTES = 4096,
    FILE_BYTES = 256 * BLOCK_BYTES,
    READ_BYTES = 3 * BLOCK_BYTES,
    READERS = 2,
    MAX_STATES = 1 << 16,
    /* A reader may rest for 255 reads before it comes back to the lane. */
    READS_BETWEEN_CHANGES = 300,
    /* A state is one of these, or else the tag in the upper half of each word. */
    ZEROS = 0,
    EMPTY = 1,
    FOREIGN = 0x7e57,
};

static _Atomic uint32_t states[MAX_STATES];
static atomic_uint last_begun, last_done;
static atomic_uint reads[READERS];
static int read_flags;

static void must(bool is_done, const char *what)
{
    if (!is_done) {
        perror(what);
        _exit(2);
    }
}

/* A read that overlaps a change may mix both states, and show zeros where the file grew or shrank.
 */
static bool is_possible(uint64_t word, uint32_t offset, unsigned first, unsigned last)
{
    for (unsigned i = first; i <= last; i++) {
        bool has_zeros = states[i] == ZEROS || (states[i] == EMPTY && first != last);
        if (word == 0 ? has_zeros : word == ((uint64_t)states[i] << 32 | offset))
            return true;
    }
    return false;
}

static void read_and_check(int fd, uint32_t offset, uint64_t *words)
{
    unsigned first = last_done;
    ssize_t length = pread(fd, words, READ_BYTES, offset);
    unsigned last = last_begun;
    MUST(length >= 0);
    bool is_right = length == READ_BYTES;
    for (unsigned i = first; i <= last; i++)
        is_right |= states[i] == EMPTY;
    uint64_t word = 0;
    for (uint32_t at = 0; is_right && at < length; at += sizeof(word))
        is_right = is_possible(word = words[at / sizeof(word)], offset + at, first, last);
    if (!is_right) {
        fprintf(stderr, "a wrong read of %zd bytes at %#x in states %u to %u: %#lx\n", length,
                offset, first, last, word);
        _exit(1);
    }
}

static void *read_for_ever(void *argument)
{
    atomic_uint *count = argument;
    unsigned seed = count - reads;
    _Alignas(BLOCK_BYTES) uint64_t words[READ_BYTES / sizeof(uint64_t)];
    int fd = open(RACED, read_flags);
    for (;; ++*count) {
        if (!(read_flags & O_DIRECT) && *count % 16 == 0)
            posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
        uint32_t block = rand_r(&seed) % ((FILE_BYTES - READ_BYTES) / BLOCK_BYTES);
        read_and_check(fd, block * BLOCK_BYTES, words);
    }
    return NULL;
}

static const void *contents(uint32_t tag)
{
    static _Alignas(BLOCK_BYTES) uint64_t words[FILE_BYTES / sizeof(uint64_t)];
    for (uint32_t i = 0; i < FILE_BYTES / sizeof(*words); i++)
        words[i] = (uint64_t)tag << 32 | i * sizeof(*words);
    return words;
}

static uint32_t begin(uint32_t state)
{
    MUST(last_begun + 1 < MAX_STATES);
    states[last_begun + 1] = state;
    last_begun++;
    return state;
}

static uint32_t begin_new_contents(void)
{
    return begin(0x10000 + last_begun);
}

static void end(void)
{
    last_done = last_begun;
}

static void let_them_read(void)
{
    for (unsigned i = 0; i < READERS; i++)
        for (unsigned seen = reads[i]; reads[i] - seen < READS_BETWEEN_CHANGES;)
            usleep(500);
}

static void put(const char *name, int flags, uint32_t tag)
{
    int fd = open(name, O_WRONLY | O_CREAT | flags, 0644);
    MUST(write(fd, contents(tag), FILE_BYTES) == FILE_BYTES);
    MUST(close(fd) == 0);
}

static void overwrite(int flags)
{
    put(RACED, flags, begin_new_contents());
    end();
    let_them_read();
}

/* The readers go on for a while when only the kernel has the new bytes, and no descriptor writes.
 */
static void overwrite_through_a_mapping(void)
{
    int fd = open(RACED, O_RDWR);
    void *memory = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(memory != MAP_FAILED && close(fd) == 0);
    memcpy(memory, contents(begin_new_contents()), FILE_BYTES);
    end();
    let_them_read();
    munmap(memory, FILE_BYTES);
    let_them_read();
}

static void overwrite_by_copying(void)
{
    put(OTHER, 0, begin_new_contents());
    int from = open(OTHER, O_RDONLY);
    int to = open(RACED, O_WRONLY);
    for (ssize_t left = FILE_BYTES, copied; left > 0; left -= copied)
        MUST((copied = copy_file_range(from, NULL, to, NULL, left, 0)) > 0);
    MUST(close(from) == 0 && close(to) == 0 && unlink(OTHER) == 0);
    end();
    let_them_read();
}

/* Freed blocks are used again only after a commit. */
static void reuse_blocks_and_refill(void)
{
    end();
    int fd = open(RACED, O_RDONLY);
    MUST(fsync(fd) == 0 && close(fd) == 0);
    put(OTHER, O_SYNC, FOREIGN);
    let_them_read();
    overwrite(0);
    MUST(unlink(OTHER) == 0);
}

static void clear(int mode)
{
    begin(ZEROS);
    int fd = open(RACED, O_WRONLY);
    MUST(fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, 0, FILE_BYTES) == 0 && close(fd) == 0);
    reuse_blocks_and_refill();
}

static void change_in_every_way(void)
{
    overwrite_through_a_mapping();
    overwrite(0);
    overwrite(O_DIRECT);
    overwrite(O_DSYNC);
    overwrite_by_copying();
    clear(FALLOC_FL_PUNCH_HOLE);
    clear(FALLOC_FL_ZERO_RANGE);
    begin(EMPTY);
    MUST(truncate(RACED, 0) == 0);
    reuse_blocks_and_refill();
    begin(EMPTY);
    MUST(close(open(RACED, O_RDONLY | O_TRUNC)) == 0);
    begin(ZEROS);
    MUST(truncate(RACED, FILE_BYTES) == 0);
    reuse_blocks_and_refill();
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    read_flags = O_RDONLY | (strcmp(argv[1], "direct") == 0 ? O_DIRECT : 0);
    put(RACED, O_SYNC, begin_new_contents());
    end();
    for (unsigned i = 0; i < READERS; i++)
        pthread_create(&(pthread_t){0}, NULL, read_for_ever, &reads[i]);
    puts("racing");
    fflush(stdout);
    for (long rounds = strtol(argv[2], NULL, 0); rounds > 0; rounds--) {
        let_them_read();
        change_in_every_way();
    }
    MUST(unlink(RACED) == 0);
    put(OTHER, O_SYNC, FOREIGN);
    let_them_read();
    return 0;
}
