#include "oracle.h"

#include "base/log.h"

/* Every event that ended before this moment is certain. */
static uint64_t all_certain_until(const struct history *history, struct crash crash)
{
    uint64_t until = crash.is_kill ? crash.at + 1 : 0;
    for (size_t i = 0; i < history->sync_count; i++)
        if (history->syncs[i].ended_at <= crash.at)
            until = max_u64(until, history->syncs[i].began_at);
    return until;
}

struct expectation expect_after(const struct history *history, const struct file_history *file,
                                struct crash crash)
{
    struct expectation expected = {.file = file, .is_kill = crash.is_kill};
    uint64_t certain_until = all_certain_until(history, crash);
    while (expected.begun < file->count && file->events[expected.begun].began_at <= crash.at) {
        const struct event *event = &file->events[expected.begun++];
        bool is_certain = event->ended_at < certain_until;
        bool has_ended = event->ended_at <= crash.at;
        if (is_certain || (has_ended && event->kind == EVENT_DATA_SYNCED))
            expected.certain_contents = expected.begun;
        if (is_certain || (has_ended && event->kind == EVENT_NAMES_SYNCED))
            expected.certain_names = expected.begun;
    }
    return expected;
}

/* The position of the first event of that kind that had begun, or SIZE_MAX. */
static size_t first_event(const struct expectation *expected, enum event_kind kind)
{
    for (size_t i = 0; i < expected->begun; i++)
        if (expected->file->events[i].kind == kind)
            return i;
    return SIZE_MAX;
}

static bool was_certainly_named(const struct expectation *expected)
{
    size_t named = first_event(expected, EVENT_NAMED);
    /* fdatasync promises a file's creation, but not the link that names a temporary one. */
    return named < (named == 0 ? expected->certain_contents : expected->certain_names);
}

bool must_exist(const struct expectation *expected)
{
    return was_certainly_named(expected) && first_event(expected, EVENT_REMOVED) == SIZE_MAX;
}

const char *path_being_replaced(const struct expectation *expected)
{
    size_t removed = first_event(expected, EVENT_REMOVED);
    if (!expected->is_kill || removed == SIZE_MAX || removed < expected->certain_names)
        return NULL;
    const struct event *event = &expected->file->events[removed];
    return event->is_replacement ? event->path : NULL;
}

static bool may_have_path(const struct expectation *expected, const char *path)
{
    bool may = false;
    for (size_t i = 0; i < expected->begun; i++) {
        const struct event *event = &expected->file->events[i];
        if (event->kind != EVENT_NAMED && event->kind != EVENT_REMOVED)
            continue;
        bool matches = event->kind == EVENT_NAMED && strcmp(event->path, path) == 0;
        may = matches || (may && i >= expected->certain_names);
    }
    return may;
}

static bool may_have_permissions(const struct expectation *expected, unsigned permissions)
{
    bool may = false;
    for (size_t i = 0; i < expected->begun; i++)
        may = expected->file->events[i].permissions == permissions ||
              (may && i >= expected->certain_names);
    return may;
}

static bool may_have_xattr(const struct expectation *expected, const uint8_t *value)
{
    bool may = !value;
    for (size_t i = 0; i < expected->begun; i++) {
        const struct event *event = &expected->file->events[i];
        if (event->kind != EVENT_XATTR_SET)
            continue;
        bool matches = value && event->data ? memcmp(value, event->data, xattr_bytes) == 0
                                            : value == event->data;
        may = matches || (may && i >= expected->certain_names);
    }
    return may;
}

static uint64_t size_after(const struct event *event, uint64_t size)
{
    if (event->kind == EVENT_TRUNCATED)
        return event->offset;
    return event->kind == EVENT_WRITTEN ? max_u64(size, event->offset + event->bytes) : size;
}

/* The bytes that an event sets within the first `size`, from its offset on, and to what. */
static const uint8_t *effect_of(const struct event *event, uint64_t size, uint64_t *bytes)
{
    static uint8_t zeros[MAX_FILE_BYTES];
    uint64_t end = event->kind == EVENT_TRUNCATED ? size : event->offset + event->bytes;
    *bytes = max_u64(min_u64(end, size), event->offset) - event->offset;
    return event->kind == EVENT_WRITTEN ? event->data : zeros;
}

/* Without branches, so that the compiler vectorises it. */
static void allow_matches(uint8_t *restrict allowed, const uint8_t *found, const uint8_t *written,
                          size_t bytes)
{
    for (size_t at = 0; at < bytes; at++) {
        uint8_t matches = -(found[at] == written[at]);
        allowed[at] = (found[at] & matches) | (allowed[at] & ~matches);
    }
}

/* Events [0, certain) have happened, and [certain, begun) may have. */
static bool contents_are_allowed(const struct event *events, size_t certain, size_t begun,
                                 const struct found_file *found)
{
    static uint8_t allowed[MAX_FILE_BYTES];
    uint64_t least = 0;
    uint64_t most = 0;
    for (size_t i = 0, size = 0; i < begun; i++) {
        size = size_after(&events[i], size);
        least = i < certain ? size : min_u64(least, size);
        most = i < certain ? size : max_u64(most, size);
    }
    if (found->size < least || found->size > most)
        return log_failure(false, "%s has %" PRIu64 " bytes, not %" PRIu64 " to %" PRIu64,
                           found->path, found->size, least, most);

    memset(allowed, 0, found->size);
    for (size_t i = 0; i < begun; i++) {
        uint64_t from = events[i].offset;
        uint64_t bytes;
        const uint8_t *written = effect_of(&events[i], found->size, &bytes);
        if (i < certain)
            memcpy(allowed + from, written, bytes);
        else
            allow_matches(allowed + from, found->contents + from, written, bytes);
    }
    if (memcmp(found->contents, allowed, found->size) == 0)
        return true;
    uint64_t at = 0;
    while (found->contents[at] == allowed[at])
        at++;
    return log_failure(false, "%s has %#x at offset %" PRIu64 ", which it should not hold",
                       found->path, found->contents[at], at);
}

bool contents_are_current(const struct file_history *file, const struct found_file *found)
{
    return contents_are_allowed(file->events, file->count, file->count, found);
}

static bool found_contents_are_allowed(const struct expectation *expected,
                                       const struct found_file *found)
{
    const struct event *events = expected->file->events;
    size_t certain = expected->certain_contents;
    size_t begun = expected->begun;
    size_t named = first_event(expected, EVENT_NAMED);
    if (events[named].carries_contents)
        certain = max_u64(certain, named);
    /* A kill leaves a truncation whole or absent, and the size tells which. */
    if (expected->is_kill && certain < begun && events[certain].kind == EVENT_TRUNCATED) {
        certain += found->size == events[certain].offset;
        begun = certain;
    }
    return contents_are_allowed(events, certain, begun, found);
}

bool file_is_allowed(const struct expectation *expected, const struct found_file *found)
{
    if (!may_have_path(expected, found->path))
        return log_failure(false, "%s should not have that name", found->path);
    if (!may_have_permissions(expected, found->permissions))
        return log_failure(false, "%s should not have mode %o", found->path, found->permissions);
    if (!may_have_xattr(expected, found->xattr))
        return log_failure(false, "%s has %s", found->path,
                           found->xattr ? "the wrong xattr" : "lost its xattr");
    return found_contents_are_allowed(expected, found);
}
