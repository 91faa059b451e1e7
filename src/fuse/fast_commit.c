/* The kernel's fast commits, which only the kernel and e2fsck can replay. */
#include "base/log.h"
#include "fuse/source.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHUNK_BYTES MIB
#define SPARE_BYTES (256 * MIB)

enum {
    E2FSCK_MENDED = 1, /* the highest exit code of a success */
    /* Above those of the standard streams. */
    VOLUME_FD = 3,
};

static int spawn_e2fsck(int fd, uint64_t start_bytes, pid_t *child)
{
    static const char *const programs[] = {"e2fsck", "/sbin/e2fsck", "/usr/sbin/e2fsck"};
    char volume[64];
    snprintf(volume, sizeof(volume), "/proc/self/fd/%d?offset=%" PRIu64, VOLUME_FD, start_bytes);
    char *arguments[] = {"e2fsck", "-y", "-E", "journal_only", volume, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, VOLUME_FD);
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
    int error = ENOENT;
    /* With no environment, and so no preloaded library that would shift its I/O. */
    for (size_t i = 0; error == ENOENT && i < ARRAY_LEN(programs); i++)
        error = posix_spawnp(child, programs[i], &actions, NULL, arguments, (char *[]){NULL});
    posix_spawn_file_actions_destroy(&actions);
    return -error;
}

static int run_e2fsck(const char *source, int fd, uint64_t start_bytes, const char *remedy)
{
    pid_t child;
    int status = -1;
    int err = spawn_e2fsck(fd, start_bytes, &child);
    if (!err)
        TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    if (WIFEXITED(status) && WEXITSTATUS(status) <= E2FSCK_MENDED)
        return 0;
    return log_failure(-EIO, "%s has fast commits in its journal, and e2fsck %s; %s", source,
                       err ? "is not installed" : "failed to replay them", remedy);
}

static bool has_room(int fd)
{
    struct statvfs space;
    return fstatvfs(fd, &space) == 0 && (uint64_t)space.f_bavail * space.f_frsize > SPARE_BYTES;
}

static int copy_sparsely(const struct device *device, int copy_fd)
{
    int fd = device->claim_fds[0];
    uint8_t *chunk = must_alloc(CHUNK_BYTES);
    int err = ftruncate(copy_fd, device->size_bytes) == 0 ? 0 : -errno;
    for (uint64_t at = 0; !err && at < device->size_bytes; at += CHUNK_BYTES) {
        struct iovec piece = {chunk, min_u64(CHUNK_BYTES, device->size_bytes - at)};
        off_t position = device->start_bytes + at;
        off_t data = lseek(fd, position, SEEK_DATA);
        if (data < 0 ? errno == ENXIO : (uint64_t)(data - position) >= piece.iov_len)
            continue;
        if (preadv(fd, &piece, 1, position) != (ssize_t)piece.iov_len)
            err = -EIO;
        else if (!all_zero(chunk, piece.iov_len) &&
                 (!has_room(copy_fd) || pwritev(copy_fd, &piece, 1, at) != (ssize_t)piece.iov_len))
            err = -ENOSPC;
    }
    free(chunk);
    return err;
}

/* Returns its descriptor. It has no name, and so goes when we do. */
static int make_private_copy(const struct device *device)
{
    const char *folder = getenv("TMPDIR");
    folder = folder && *folder ? folder : "/var/tmp";
    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    int err = fd < 0 ? -errno : copy_sparsely(device, fd);
    if (!err)
        return fd;
    if (fd >= 0)
        close(fd);
    return log_failure(
        err,
        "%s has fast commits in its journal, and cannot be copied to %s for replay: %s; "
        "set TMPDIR, or mount it read-write once",
        device->path, folder, strerror(-err));
}

static int unwrap_copy(struct sched *sched, const char *path)
{
    struct device *copy;
    int err = device_open(sched, path, &(struct device_options){0}, &copy);
    if (err)
        return err;
    err = fs_unwrap_journal(copy);
    device_close(copy);
    return err;
}

static int recover_copy(const struct options *options, struct device **device)
{
    int fd = make_private_copy(*device);
    if (fd < 0)
        return fd;
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    int err = unwrap_copy((*device)->sched, path);
    if (!err)
        err = run_e2fsck(options->source, fd, 0, "mount it read-write once with Linux");
    if (!err) {
        struct sched *sched = (*device)->sched;
        device_close(*device);
        *device = NULL;
        err = device_open(sched, path, &(struct device_options){.read_only = true}, device);
    }
    close(fd);
    return err;
}

/* e2fsck needs a block device to itself, so our claim ends for a while. */
static int recover_in_place(const struct options *options, struct device **device)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", (*device)->claim_fds[0]);
    int fd = open(path, O_PATH | O_CLOEXEC);
    if (fd < 0)
        return log_failure(-errno,
                           "cannot pass %s to e2fsck: %s; run e2fsck -E journal_only on the volume",
                           options->source, strerror(errno));
    struct sched *sched = (*device)->sched;
    uint64_t start_bytes = (*device)->start_bytes;
    bool keeps_claim = (*device)->is_image;
    if (!keeps_claim) {
        device_close(*device);
        *device = NULL;
    }
    int err =
        run_e2fsck(options->source, fd, start_bytes, "run e2fsck -E journal_only on the volume");
    close(fd);
    return err || keeps_claim ? err : device_open(sched, options->source, &options->device, device);
}

int recover_fast_commits(const struct options *options, struct device **device)
{
    bool found;
    int err = fs_has_fast_commits(*device, &found);
    if (err || !found)
        return err;
    if ((*device)->read_only)
        return recover_copy(options, device);
    err = fs_unwrap_journal(*device);
    return err ? err : recover_in_place(options, device);
}
