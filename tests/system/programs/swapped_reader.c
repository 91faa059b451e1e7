/*
 * swapped_reader pread|read|threaded-read FILE FILE: swaps the file behind a descriptor in the
 * middle of a read, as another thread might, around each system call of the fast lane's library in
 * turn. Each 8-byte word of a file holds its offset and the file's tag.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    STEPS = 24,
    READS = 4,
    BLOCKS = 2000,
    BLOCK_BYTES = 4096,
};

static int files[2];
static uint32_t tags[2];
/* A number rests after reads that missed the lane, so each trial has its own. */
static int fd = 100;
static bool uses_position;
static bool is_threaded;
static int steps, step_out, step_back;

static void put_behind(int file)
{
    syscall(SYS_dup3, file, fd, 0);
}

static void step(void)
{
    steps++;
    if (steps == step_out || steps == step_back)
        put_behind(files[steps == step_out]);
}

static long between_steps(long number, long first, long second, long third)
{
    step();
    long result = syscall(number, first, second, third);
    step();
    return result;
}

long librarys_lseek(int on, long offset, int whence) __asm__("lseek");

/* The library finds these before the C library's. */
long stepping_ioctl(int on, long request, long argument) __asm__("ioctl");
long stepping_lseek(int on, long offset, int whence) __asm__("lseek64");
long stepping_madvise(long start, long bytes, int advice) __asm__("madvise");

long stepping_ioctl(int on, long request, long argument)
{
    return between_steps(SYS_ioctl, on, request, argument);
}

long stepping_lseek(int on, long offset, int whence)
{
    return between_steps(SYS_lseek, on, offset, whence);
}

long stepping_madvise(long start, long bytes, int advice)
{
    return between_steps(SYS_madvise, start, bytes, advice);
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

static off_t seek(int which, off_t offset, int whence)
{
    return syscall(SYS_lseek, files[which], offset, whence);
}

/* The bytes come from the file that moved, and from where that stood. */
static bool reads_on_soundly(void)
{
    off_t start = random_offset();
    /* Equal positions hide a swap from the library. Only a second thread could really make one. */
    off_t starts[] = {seek(0, start, SEEK_SET),
                      seek(1, is_threaded ? start : random_offset() + 64, SEEK_SET)};
    uint64_t word;
    /* Only a read that follows a seek of its own can take the lane. */
    librarys_lseek(fd, syscall(SYS_lseek, fd, 0L, SEEK_CUR), SEEK_SET);
    if (read(fd, &word, sizeof(word)) != sizeof(word))
        return false;
    int which = word >> 32 == tags[1];
    return (uint32_t)word == starts[which] && seek(which, 0, SEEK_CUR) == starts[which] + 8 &&
           seek(!which, 0, SEEK_CUR) == starts[!which];
}

static bool survives(int out, int back)
{
    bool is_sound = true;
    fd++;
    put_behind(files[0]);
    steps = 0;
    step_out = out;
    step_back = back;
    for (int i = 0; i < READS; i++)
        is_sound &= uses_position ? reads_on_soundly() : word_at(fd, random_offset()) != 0;
    step_out = step_back = 0;
    uint32_t tag = tags[steps >= out && steps < back];
    for (int i = 0; i < READS; i++)
        is_sound &= word_at(fd, random_offset()) >> 32 == tag;
    if (!is_sound)
        fprintf(stderr, "a wrong read, with swaps at steps %d and %d\n", out, back);
    return is_sound;
}

static void *do_nothing(void *argument)
{
    return argument;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    uses_position = strcmp(argv[1], "pread") != 0;
    is_threaded = strcmp(argv[1], "threaded-read") == 0;
    if (is_threaded)
        pthread_create(&(pthread_t){0}, NULL, do_nothing, NULL);
    for (int i = 0; i < 2; i++) {
        files[i] = open(argv[2 + i], O_RDONLY | O_DIRECT);
        tags[i] = word_at(files[i], 0) >> 32;
    }
    bool is_sound = true;
    for (int out = 1; out < STEPS; out++) {
        is_sound &= survives(out, INT32_MAX);
        for (int back = out + 1; (!uses_position || is_threaded) && back < STEPS; back++)
            is_sound &= survives(out, back);
    }
    return !is_sound;
}
