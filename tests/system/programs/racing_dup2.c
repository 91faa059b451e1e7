/*
 * racing_dup2 pread|read libc|raw FILE FILE: reads at random from a descriptor while another thread
 * swaps the file behind it: all the time for pread, and once a round for read. Each 8-byte word of
 * a file holds its offset and the file's tag.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    ROUNDS = 250,
    READS = 12,
    BLOCKS = 2000,
    BLOCK_BYTES = 4096,
    /* A descriptor's number rests after reads that missed the lane, so each round has its own. */
    FIRST_NUMBER = 100,
};

static int files[2];
static uint32_t tags[2];
static int fd;
static bool is_raw;
static bool uses_position;
static atomic_bool should_swap;

static void put_behind(int file)
{
    if (is_raw)
        syscall(SYS_dup3, file, fd, 0);
    else
        dup2(file, fd);
}

static void *swap(void *argument)
{
    unsigned seed = fd;
    for (unsigned turn = 1; should_swap && (turn == 1 || !uses_position); turn++) {
        for (int pause = rand_r(&seed) % (uses_position ? 2000 : 30); pause > 0; pause--)
            getppid();
        put_behind(files[turn % 2]);
    }
    return argument;
}

static off_t random_offset(void)
{
    return (1 + random() % BLOCKS) * BLOCK_BYTES;
}

static uint64_t word_at(int from, off_t offset)
{
    uint64_t word = 0;
    return pread(from, &word, sizeof(word), offset) == sizeof(word) ? word : 0;
}

/* The bytes come from the file that moved, and from where that stood. */
static bool reads_on_soundly(void)
{
    off_t starts[] = {lseek(files[0], random_offset(), SEEK_SET),
                      lseek(files[1], random_offset() + 64, SEEK_SET)};
    uint64_t word;
    if (read(fd, &word, sizeof(word)) != sizeof(word))
        return false;
    int which = word >> 32 == tags[1];
    return (uint32_t)word == starts[which] &&
           lseek(files[which], 0, SEEK_CUR) == starts[which] + 8 &&
           lseek(files[!which], 0, SEEK_CUR) == starts[!which];
}

static bool survives_round(void)
{
    pthread_t thread;
    bool is_sound = true;
    put_behind(files[0]);
    should_swap = true;
    pthread_create(&thread, NULL, swap, NULL);
    for (int i = 0; i < READS; i++)
        is_sound &= uses_position ? reads_on_soundly() : word_at(fd, random_offset()) != 0;
    should_swap = false;
    pthread_join(thread, NULL);
    put_behind(files[0]);
    for (int i = 0; i < READS; i++)
        is_sound &= word_at(fd, random_offset()) >> 32 == tags[0];
    return is_sound;
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    uses_position = strcmp(argv[1], "read") == 0;
    is_raw = strcmp(argv[2], "raw") == 0;
    for (int i = 0; i < 2; i++) {
        files[i] = open(argv[3 + i], O_RDONLY | O_DIRECT);
        tags[i] = word_at(files[i], 0) >> 32;
    }
    for (fd = FIRST_NUMBER; fd < FIRST_NUMBER + ROUNDS; fd++) {
        if (!survives_round()) {
            fprintf(stderr, "a wrong read in round %d\n", fd - FIRST_NUMBER);
            return 1;
        }
    }
    return 0;
}
