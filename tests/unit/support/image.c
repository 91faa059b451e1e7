#include "image.h"

#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_NAMES = 32
};

void image_create(struct image *image, size_t size)
{
    image->fd = memfd_create("image", MFD_CLOEXEC);
    ASSERT(image->fd >= 0 && ftruncate(image->fd, size) == 0);
    snprintf(image->path, sizeof(image->path), "/proc/%d/fd/%d", getpid(), image->fd);
    image->size = size;
    image->bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, image->fd, 0);
    ASSERT(image->bytes != MAP_FAILED);
}

void image_destroy(struct image *image)
{
    munmap(image->bytes, image->size);
    close(image->fd);
}

int image_run_quietly(const struct image *image, const char *command, char output[OUTPUT_BYTES])
{
    char *copy = must_strdup(command);
    char *words[MAX_NAMES + 2] = {0};
    size_t count = 0;
    for (char *rest = copy; rest && count < MAX_NAMES;)
        words[count++] = strsep(&rest, " ");
    words[count] = (char *)image->path;

    int output_fd = memfd_create("output", MFD_CLOEXEC);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output_fd, STDERR_FILENO);
    pid_t child;
    int status = -1;
    int error = posix_spawnp(&child, words[0], &actions, NULL, words, environ);
    if (error)
        fprintf(stderr, "cannot run %s: %s\n", words[0], strerror(error));
    else
        TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    ssize_t bytes = pread(output_fd, output, OUTPUT_BYTES - 1, 0);
    output[bytes > 0 ? bytes : 0] = '\0';
    posix_spawn_file_actions_destroy(&actions);
    close(output_fd);
    free(copy);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 255;
}

int image_run(const struct image *image, const char *command, int quiet_up_to)
{
    char output[OUTPUT_BYTES];
    int status = image_run_quietly(image, command, output);
    if (status > quiet_up_to)
        fputs(output, stderr);
    return status;
}

void image_format(struct image *image, const char *mke2fs_options)
{
    char command[512];
    snprintf(command, sizeof(command), "mke2fs -qF %s%s",
             strstr(mke2fs_options, "-t ") ? "" : "-t ext4 ", mke2fs_options);
    ASSERT(image_run(image, command, 0) == 0);
}

int image_check(const struct image *image)
{
    return image_run(image, "e2fsck -fn", 0);
}
