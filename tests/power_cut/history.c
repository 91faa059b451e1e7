#include "history.h"

struct file_history *history_add_file(struct history *history, uint32_t ino, uint32_t generation)
{
    struct file_history *file = must_alloc(sizeof(*file));
    *file = (struct file_history){.ino = ino, .generation = generation};
    history->files =
        grow_array(history->files, &history->capacity, history->count + 1, sizeof(file));
    history->files[history->count++] = file;
    return file;
}

void history_add_event(struct file_history *file, const struct event *event)
{
    file->events = grow_array(file->events, &file->capacity, file->count + 1, sizeof(*event));
    file->events[file->count++] = *event;
}

void history_add_sync(struct history *history, struct volume_sync sync)
{
    history->syncs =
        grow_array(history->syncs, &history->sync_capacity, history->sync_count + 1, sizeof(sync));
    history->syncs[history->sync_count++] = sync;
}

void history_free(struct history *history)
{
    for (size_t i = 0; i < history->count; i++) {
        free(history->files[i]->events);
        free(history->files[i]);
    }
    free(history->files);
    free(history->syncs);
}
