#include "verify.h"

#include "base/log.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

struct inspection {
    const struct history *history;
    struct crash crash;
    bool *is_found; /* for each file of the history */
};

static bool inspect_file(struct inspection *inspection, int fd, const char *path)
{
    static uint8_t contents[MAX_FILE_BYTES + 1];
    uint8_t xattr[MAX_XATTR_BYTES] = {0};
    struct stat status;
    long generation = 0;
    bool has_xattr = fgetxattr(fd, XATTR_NAME, xattr, sizeof(xattr)) >= 0;
    ssize_t size = has_xattr || errno == ENODATA ? read(fd, contents, sizeof(contents)) : -1;
    if (size < 0 || fstat(fd, &status) != 0 || ioctl(fd, FS_IOC_GETVERSION, &generation) != 0)
        return log_failure(false, "cannot read %s: %s", path, strerror(errno));
    struct found_file found = {path, contents, size, status.st_mode & ALLPERMS,
                               has_xattr ? xattr : NULL};

    for (size_t i = 0; i < inspection->history->count; i++) {
        const struct file_history *file = inspection->history->files[i];
        if (file->ino != status.st_ino || file->generation != (uint32_t)generation)
            continue;
        if (inspection->is_found[i])
            return log_failure(false, "%s has a second name", path);
        inspection->is_found[i] = true;
        struct expectation expected = expect_after(inspection->history, file, inspection->crash);
        return file_is_allowed(&expected, &found);
    }
    return log_failure(false, "%s was never made", path);
}

static bool inspect_folder(struct inspection *inspection, const char *root, unsigned number)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/d%u", root, number);
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT || log_failure(false, "cannot list %s: %s", path, strerror(errno));
    bool is_allowed = true;
    for (const struct dirent *entry; is_allowed && (entry = readdir(folder));) {
        /* Not every format keeps the type in the entry. */
        struct stat status;
        if (entry->d_type != DT_REG &&
            (fstatat(dirfd(folder), entry->d_name, &status, 0) != 0 || !S_ISREG(status.st_mode)))
            continue;
        snprintf(path, sizeof(path), "d%u/%s", number, entry->d_name);
        int fd = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        is_allowed = fd >= 0 ? inspect_file(inspection, fd, path)
                             : log_failure(false, "cannot open %s: %s", path, strerror(errno));
        close(fd);
    }
    closedir(folder);
    return is_allowed;
}

static bool may_be_missing(const struct expectation *expected, const char *root)
{
    if (must_exist(expected))
        return log_failure(false, "%s is gone", expected->file->events[expected->begun - 1].path);
    const char *replaced = path_being_replaced(expected);
    if (!replaced)
        return true;
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", root, replaced);
    return access(path, F_OK) == 0 || log_failure(false, "a rename left no %s", replaced);
}

bool tree_is_allowed(const struct history *history, struct crash crash, const char *root)
{
    struct inspection inspection = {history, crash, must_zalloc(history->count)};
    bool is_allowed = true;
    for (unsigned number = 0; is_allowed && number < DIRECTORIES; number++)
        is_allowed = inspect_folder(&inspection, root, number);
    for (size_t i = 0; is_allowed && i < history->count; i++) {
        struct expectation expected = expect_after(history, history->files[i], crash);
        is_allowed = inspection.is_found[i] || may_be_missing(&expected, root);
    }
    free(inspection.is_found);
    return is_allowed;
}
