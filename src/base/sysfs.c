#include "base/sysfs.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <unistd.h>

static bool read_open_line(int fd, char *line, size_t capacity)
{
    ssize_t length = preadv(fd, &(struct iovec){line, capacity - 1}, 1, 0);
    if (length <= 0)
        return false;
    line[line[length - 1] == '\n' ? length - 1 : length] = '\0';
    return true;
}

static bool read_line(const char *path, char *line, size_t capacity)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool is_read = read_open_line(fd, line, capacity);
    close(fd);
    return is_read;
}

static void block_path(int block_fd, const char *folder, const char *name, char *path)
{
    struct stat status = {0};
    fstat(block_fd, &status);
    snprintf(path, PATH_MAX, "/sys/dev/block/%u:%u/%s%s", major(status.st_rdev),
             minor(status.st_rdev), folder, name);
}

static int read_number(int block_fd, const char *folder, const char *name, uint64_t *value)
{
    char path[PATH_MAX];
    char line[32];
    block_path(block_fd, folder, name, path);
    if (!read_line(path, line, sizeof(line)))
        return -ENOENT;
    *value = strtoull(line, NULL, 10);
    return 0;
}

void sysfs_set_readahead(dev_t mount, bool is_fuseblk, unsigned kib)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "/sys/class/bdi/%u:%u%s/read_ahead_kb", major(mount), minor(mount),
             is_fuseblk ? "-fuseblk" : "");
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd >= 0) {
        dprintf(fd, "%u", kib);
        close(fd);
    }
}

bool sysfs_is_partition(int block_fd)
{
    uint64_t number;
    return read_number(block_fd, "", "partition", &number) == 0;
}

int sysfs_partition_start(int block_fd, uint64_t *sector)
{
    return read_number(block_fd, "", "start", sector);
}

static const char *queue_folder(int block_fd)
{
    return sysfs_is_partition(block_fd) ? "../queue/" : "queue/";
}

int sysfs_queue_open(int block_fd, const char *name)
{
    char path[PATH_MAX];
    block_path(block_fd, queue_folder(block_fd), name, path);
    return open(path, O_RDONLY | O_CLOEXEC);
}

uint64_t sysfs_setting_number(int setting_fd, uint64_t fallback)
{
    char line[32];
    return read_open_line(setting_fd, line, sizeof(line)) ? strtoull(line, NULL, 10) : fallback;
}

bool sysfs_setting_says(int setting_fd, const char *text, bool fallback)
{
    char line[32];
    return read_open_line(setting_fd, line, sizeof(line)) ? strcmp(line, text) == 0 : fallback;
}

uint64_t sysfs_queue_number(int block_fd, const char *name, uint64_t fallback)
{
    uint64_t value;
    return read_number(block_fd, queue_folder(block_fd), name, &value) == 0 ? value : fallback;
}

bool sysfs_queue_says(int block_fd, const char *name, const char *text, bool fallback)
{
    int fd = sysfs_queue_open(block_fd, name);
    bool says = sysfs_setting_says(fd, text, fallback);
    close(fd);
    return says;
}

static const char *whole_disk(int block_fd)
{
    return sysfs_is_partition(block_fd) ? "../" : "";
}

/* The two nodes of a namespace differ only in their prefix: nvme0n1 and ng0n1. */
static bool swap_prefix(const char *sysfs_path, const char *from, const char *to, char *path)
{
    char resolved[PATH_MAX];
    if (!realpath(sysfs_path, resolved))
        return false;
    const char *name = strrchr(resolved, '/') + 1;
    if (strncmp(name, from, strlen(from)) != 0)
        return false;
    const char *numbers = name + strlen(from);
    if (!strchr(numbers, 'n') || numbers[strspn(numbers, "0123456789n")] != '\0')
        return false;
    snprintf(path, PATH_MAX, "/dev/%s%.32s", to, numbers);
    return true;
}

/* A container may give a node any name, so check that it is the device which sysfs means. */
static bool node_matches_sysfs(const char *path, const char *class)
{
    char attribute[PATH_MAX];
    char expected[32];
    char actual[32];
    struct stat status;
    snprintf(attribute, sizeof(attribute), "/sys/class/%s/%.64s/dev", class,
             path + strlen("/dev/"));
    if (stat(path, &status) != 0)
        return true; /* opening it will give the better message */
    snprintf(actual, sizeof(actual), "%u:%u", major(status.st_rdev), minor(status.st_rdev));
    return read_line(attribute, expected, sizeof(expected)) && strcmp(expected, actual) == 0;
}

bool sysfs_ng_sibling(int block_fd, char *path)
{
    char disk[PATH_MAX];
    block_path(block_fd, whole_disk(block_fd), "", disk);
    return swap_prefix(disk, "nvme", "ng", path) && node_matches_sysfs(path, "nvme-generic");
}

bool sysfs_block_sibling(dev_t ng_device, char *path)
{
    char node[64];
    snprintf(node, sizeof(node), "/sys/dev/char/%u:%u", major(ng_device), minor(ng_device));
    return swap_prefix(node, "ng", "nvme", path) && node_matches_sysfs(path, "block");
}

bool sysfs_loop_backing_file(int block_fd, char *path)
{
    char attribute[PATH_MAX];
    block_path(block_fd, whole_disk(block_fd), "loop/backing_file", attribute);
    return read_line(attribute, path, PATH_MAX);
}

int sysfs_each_loop_on(const struct stat *image, int (*visit)(void *context, const char *path),
                       void *context)
{
    glob_t found;
    if (glob("/sys/block/loop*/loop/backing_file", 0, NULL, &found) != 0)
        return 0;
    int err = 0;
    for (size_t i = 0; i < found.gl_pathc && !err; i++) {
        char path[PATH_MAX];
        struct stat backing;
        if (!read_line(found.gl_pathv[i], path, sizeof(path)) || stat(path, &backing) != 0 ||
            backing.st_dev != image->st_dev || backing.st_ino != image->st_ino)
            continue;
        const char *name = found.gl_pathv[i] + strlen("/sys/block/");
        snprintf(path, sizeof(path), "/dev/%.*s", (int)strcspn(name, "/"), name);
        err = visit(context, path);
    }
    globfree(&found);
    return err;
}
