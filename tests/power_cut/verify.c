/*
 * What may be found after a cut. All that came before a finished fsync is certain. Each later
 * operation that had begun may have happened, in whole or byte by byte, or not at all.
 */
#include "history.h"

#include "base/log.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* A file's events: [0, certain) have happened, and [certain, begun) may have. */
struct span {
    const struct event *events;
    size_t certain;
    size_t begun;
};

static struct span span_of(const struct file_history *file, uint64_t cut_at,
                           enum event_kind promise)
{
    struct span span = {.events = file->events};
    for (; span.begun < file->count && file->events[span.begun].began_at <= cut_at; span.begun++)
        if (file->events[span.begun].kind == promise && file->events[span.begun].ended_at <= cut_at)
            span.certain = span.begun + 1;
    return span;
}

static bool may_have_path(const struct file_history *file, uint64_t cut_at, const char *path)
{
    struct span span = span_of(file, cut_at, EVENT_NAMES_SYNCED);
    bool may = false;
    for (size_t i = 0; i < span.begun; i++) {
        const struct event *event = &span.events[i];
        if (event->kind != EVENT_NAMED && event->kind != EVENT_REMOVED)
            continue;
        bool matches = event->kind == EVENT_NAMED && strcmp(event->path, path) == 0;
        may = matches || (may && i >= span.certain);
    }
    return may;
}

static bool must_exist(const struct file_history *file, uint64_t cut_at)
{
    struct span span = span_of(file, cut_at, EVENT_DATA_SYNCED);
    for (size_t i = 0; i < span.begun; i++)
        if (span.events[i].kind == EVENT_REMOVED)
            return false;
    return span.certain > 0;
}

static uint64_t size_after(const struct event *event, uint64_t size)
{
    if (event->kind == EVENT_TRUNCATED)
        return event->offset;
    return event->kind == EVENT_WRITTEN ? max_u64(size, event->offset + event->bytes) : size;
}

/* The bytes that an event sets, and to what: NULL for zeros. */
static const uint8_t *effect_of(const struct event *event, uint64_t *from, uint64_t *to)
{
    *from = event->offset;
    *to = event->kind == EVENT_TRUNCATED ? MAX_FILE_BYTES : event->offset + event->bytes;
    return event->data;
}

static bool contents_are_allowed(struct span span, const char *path, const uint8_t *found,
                                 uint64_t found_size)
{
    static uint8_t allowed[MAX_FILE_BYTES];
    memset(allowed, 0, sizeof(allowed));
    uint64_t size = 0;
    uint64_t least = 0;
    uint64_t most = 0;
    for (size_t i = 0; i < span.begun; i++) {
        bool is_certain = i < span.certain;
        size = size_after(&span.events[i], size);
        least = is_certain ? size : min_u64(least, size);
        most = is_certain ? size : max_u64(most, size);
        uint64_t from;
        uint64_t to;
        const uint8_t *data = effect_of(&span.events[i], &from, &to);
        if (is_certain && data)
            memcpy(allowed + from, data, to - from);
        else if (is_certain)
            memset(allowed + from, 0, to - from);
        for (uint64_t at = from; !is_certain && at < min_u64(to, found_size); at++)
            if (found[at] == (data ? data[at - from] : 0))
                allowed[at] = found[at];
    }
    if (found_size < least || found_size > most)
        return log_failure(false, "%s has %" PRIu64 " bytes, not %" PRIu64 " to %" PRIu64, path,
                           found_size, least, most);
    if (memcmp(found, allowed, found_size) == 0)
        return true;
    uint64_t at = 0;
    while (found[at] == allowed[at])
        at++;
    return log_failure(false, "%s has %#x at offset %" PRIu64 ", which it was never to hold", path,
                       found[at], at);
}

struct inspection {
    const struct history *history;
    uint64_t cut_at;
    bool *is_found;
};

static bool file_is_allowed(struct inspection *inspection, int fd, const char *path)
{
    static uint8_t found[MAX_FILE_BYTES + 1];
    struct stat status;
    long generation = 0;
    ssize_t size = read(fd, found, sizeof(found));
    if (size < 0 || fstat(fd, &status) != 0 || ioctl(fd, FS_IOC_GETVERSION, &generation) != 0)
        return log_failure(false, "cannot read %s: %s", path, strerror(errno));

    for (size_t i = 0; i < inspection->history->count; i++) {
        const struct file_history *file = inspection->history->files[i];
        if (file->ino != status.st_ino || file->generation != (uint32_t)generation)
            continue;
        if (inspection->is_found[i] || !may_have_path(file, inspection->cut_at, path))
            return log_failure(false, "%s should not have that name", path);
        inspection->is_found[i] = true;
        return contents_are_allowed(span_of(file, inspection->cut_at, EVENT_DATA_SYNCED), path,
                                    found, size);
    }
    return log_failure(false, "%s was never made", path);
}

static bool folder_is_allowed(struct inspection *inspection, const char *root, unsigned number)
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
        is_allowed = fd >= 0 ? file_is_allowed(inspection, fd, path)
                             : log_failure(false, "cannot open %s: %s", path, strerror(errno));
        close(fd);
    }
    closedir(folder);
    return is_allowed;
}

bool history_allows(const struct history *history, uint64_t cut_at, const char *root)
{
    struct inspection inspection = {history, cut_at, must_zalloc(history->count)};
    bool is_allowed = true;
    for (unsigned number = 0; is_allowed && number < DIRECTORIES; number++)
        is_allowed = folder_is_allowed(&inspection, root, number);
    for (size_t i = 0; is_allowed && i < history->count; i++)
        if (!inspection.is_found[i] && must_exist(history->files[i], cut_at))
            is_allowed = log_failure(false, "the file made as %s was fsynced, and is gone",
                                     history->files[i]->events[0].path);
    free(inspection.is_found);
    return is_allowed;
}
