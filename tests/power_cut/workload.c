/*
 * Seeded, concurrent work. Each actor has files of its own, so their histories are sequential, but
 * all share the directories, the log and a disk that is nearly full.
 */
#include "history.h"
#include "inode/inline.h"

#include "base/log.h"
#include "format/jbd2.h"
#include "support/mounted.h"

#include <bsd/sys/endian.h>
#include <fcntl.h>
#include <stdio.h>

enum {
    ACTORS = 4,
    FILES_PER_ACTOR = 4,
    STEPS_PER_ACTOR = 250,
};

/* Never zero, so that data and holes cannot be mistaken for each other. */
static uint8_t noise[2 * MAX_FILE_BYTES];

struct workload {
    struct fs *fs;
    struct test_device *drive;
    struct history *history;
    struct inode *directories[DIRECTORIES];
    unsigned names_made;
};

struct slot {
    struct file_history *history; /* NULL if the slot is empty */
    struct inode *inode;
    struct fs_file *file;
    unsigned directory;
    char name[16];
    uint64_t size;
};

struct actor {
    struct workload *workload;
    unsigned random_state;
    unsigned sync_percent;
    struct slot slots[FILES_PER_ACTOR];
    struct task task;
};

static unsigned below(struct actor *actor, unsigned limit)
{
    return rand_r(&actor->random_state) % limit;
}

static uint64_t now(struct actor *actor)
{
    return test_device_tick(actor->workload->drive);
}

static struct inode *directory_of(struct actor *actor, const struct slot *slot)
{
    return actor->workload->directories[slot->directory];
}

static void record(struct actor *actor, struct slot *slot, struct event event)
{
    struct file_history *file = slot->history;
    event.ended_at = now(actor);
    snprintf(event.path, sizeof(event.path), "d%u/%s", slot->directory, slot->name);
    file->events = grow_array(file->events, &file->capacity, file->count + 1, sizeof(event));
    file->events[file->count++] = event;
}

static void choose_name(struct actor *actor, struct slot *slot)
{
    slot->directory = below(actor, DIRECTORIES);
    snprintf(slot->name, sizeof(slot->name), "f%u", actor->workload->names_made++);
}

static int begin_history(struct actor *actor, struct slot *slot, const struct fs_entry *entry)
{
    struct history *history = actor->workload->history;
    history->files =
        grow_array(history->files, &history->capacity, history->count + 1, sizeof(*history->files));
    slot->history = history->files[history->count++] = must_zalloc(sizeof(*slot->history));
    struct stat attributes;
    fs_getattr(entry->inode, &attributes);
    slot->history->ino = attributes.st_ino;
    slot->history->generation = entry->generation;
    slot->inode = entry->inode;
    slot->size = attributes.st_size;
    return fs_open(actor->workload->fs, slot->inode, O_RDWR, &slot->file);
}

static int create_file(struct actor *actor, struct slot *slot)
{
    choose_name(actor, slot);
    struct event event = {.kind = EVENT_NAMED, .began_at = now(actor)};
    struct fs_entry entry;
    int err = fs_create(actor->workload->fs, &ROOT, directory_of(actor, slot),
                        &(struct new_node){.name = slot->name, .mode = S_IFREG | 0644}, &entry);
    if (!err)
        err = begin_history(actor, slot, &entry);
    if (!err)
        record(actor, slot, event);
    return err;
}

static size_t old_file_bytes(unsigned number)
{
    return 8 * number;
}

/* All of its history lies before the drive's first tick. */
static int adopt_old_file(struct actor *actor, struct slot *slot, unsigned number)
{
    slot->directory = number % DIRECTORIES;
    snprintf(slot->name, sizeof(slot->name), "o%u", number);
    struct fs_entry entry;
    int err = fs_lookup(directory_of(actor, slot), slot->name, &entry);
    if (err || (err = begin_history(actor, slot, &entry)))
        return err == -ENOENT ? 0 : err;
    const struct event past[] = {
        {.kind = EVENT_NAMED},
        {.kind = EVENT_WRITTEN, .bytes = old_file_bytes(number), .data = noise + number},
        {.kind = EVENT_DATA_SYNCED},
        {.kind = EVENT_NAMES_SYNCED},
    };
    for (size_t i = 0; i < ARRAY_LEN(past); i++) {
        record(actor, slot, past[i]);
        slot->history->events[i].ended_at = 0;
    }
    return 0;
}

static int write_data(struct actor *actor, struct slot *slot, uint64_t offset, const uint8_t *data,
                      uint64_t bytes)
{
    bytes = min_u64(bytes, MAX_FILE_BYTES - min_u64(offset, MAX_FILE_BYTES));
    struct event event = {
        .kind = EVENT_WRITTEN,
        .began_at = now(actor),
        .offset = offset,
        .data = data,
    };
    ssize_t written = fs_write(actor->workload->fs, &ROOT, slot->file, offset, event.data, bytes,
                               below(actor, 8) == 0 ? O_DIRECT : 0);
    if (written <= 0)
        return (int)written;
    event.bytes = written;
    slot->size = max_u64(slot->size, offset + written);
    record(actor, slot, event);
    return 0;
}

static int write_at(struct actor *actor, struct slot *slot, uint64_t offset, uint64_t bytes)
{
    return write_data(actor, slot, offset, noise + below(actor, MAX_FILE_BYTES), bytes);
}

/* A block that, in the log, would pass for one of the log's own. */
static int write_magic(struct actor *actor, struct slot *slot)
{
    uint64_t offset = below(actor, slot->size + 1) / BLOCK * BLOCK;
    return write_data(actor, slot, offset, noise, 4 + below(actor, BLOCK));
}

static int append(struct actor *actor, struct slot *slot)
{
    return write_at(actor, slot, slot->size, 1 + below(actor, 6 * KIB));
}

static int overwrite(struct actor *actor, struct slot *slot)
{
    return write_at(actor, slot, below(actor, slot->size + 1), 1 + below(actor, 12 * KIB));
}

static int write_in_bulk(struct actor *actor, struct slot *slot)
{
    return write_at(actor, slot, below(actor, MAX_FILE_BYTES / 2),
                    below(actor, MAX_FILE_BYTES / 2));
}

/* Enough extents for a tree, whose blocks are later freed and reused. */
static int scatter(struct actor *actor, struct slot *slot)
{
    int err = 0;
    for (unsigned i = 0; !err && i < 12; i++)
        err = write_at(actor, slot, below(actor, MAX_FILE_BYTES), 1 + below(actor, KIB));
    return err;
}

/* Growing or punching an inline file takes a block, and without one changes nothing. */
static bool stayed_inline(const struct slot *slot, int err)
{
    return err == -ENOSPC && inode_is_inline(slot->inode);
}

static int resize(struct actor *actor, struct slot *slot)
{
    uint64_t size = below(actor, 3) ? below(actor, min_u64(slot->size * 2 + 1, MAX_FILE_BYTES)) : 0;
    struct event event = {.kind = EVENT_TRUNCATED, .began_at = now(actor), .offset = size};
    int err = fs_setattr(actor->workload->fs, &ROOT, slot->inode, SET_SIZE,
                         &(struct stat){.st_size = size});
    if (size > slot->size && stayed_inline(slot, err))
        return err;
    slot->size = size;
    record(actor, slot, event);
    return err == -ENOSPC ? -EPROTO : err;
}

static int reshape(struct actor *actor, struct slot *slot)
{
    static const int modes[] = {0, FALLOC_FL_PUNCH_HOLE, FALLOC_FL_ZERO_RANGE};
    int mode = modes[below(actor, ARRAY_LEN(modes))];
    struct event event = {
        .kind = EVENT_ZEROED,
        .began_at = now(actor),
        .offset = below(actor, min_u64(slot->size + 1, MAX_FILE_BYTES - 48 * KIB)),
        .bytes = 1 + below(actor, 48 * KIB),
    };
    struct fs *fs = actor->workload->fs;
    int err =
        fs_fallocate(fs, &ROOT, slot->file, mode | FALLOC_FL_KEEP_SIZE, event.offset, event.bytes);
    if (mode == 0)
        return err == -EOPNOTSUPP ? 0 : err;
    /* It may have zeroed a part; make that all, so that the history stays exact. */
    if (err == -ENOSPC || err == -EOPNOTSUPP)
        err = fs_fallocate(fs, &ROOT, slot->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                           event.offset, event.bytes);
    if (stayed_inline(slot, err))
        return err;
    record(actor, slot, event);
    return err == -ENOSPC ? -EPROTO : err;
}

static int sync_file(struct actor *actor, struct slot *slot)
{
    bool data_only = below(actor, 2);
    uint64_t began_at = now(actor);
    int err = fs_fsync(actor->workload->fs, slot->file, data_only);
    record(actor, slot, (struct event){.kind = EVENT_DATA_SYNCED, .began_at = began_at});
    if (!data_only)
        record(actor, slot, (struct event){.kind = EVENT_NAMES_SYNCED, .began_at = began_at});
    return err;
}

/* The file is still open, so for a while it is an orphan. */
static int finish_removal(struct actor *actor, struct slot *slot, uint64_t began_at)
{
    struct fs *fs = actor->workload->fs;
    record(actor, slot, (struct event){.kind = EVENT_REMOVED, .began_at = began_at});
    int err = 0;
    if (below(actor, 100) < actor->sync_percent) {
        struct event event = {.kind = EVENT_NAMES_SYNCED, .began_at = now(actor)};
        err = fs_fsync_directory(fs, directory_of(actor, slot));
        record(actor, slot, event);
    }
    fs_close(fs, slot->file);
    fs_forget(fs, slot->inode, 1);
    slot->history = NULL;
    return err;
}

/* With `value` NULL, removes it. It needs a block of its own. */
static int set_big_xattr(struct actor *actor, struct slot *slot, const void *value)
{
    int err = fs_setxattr(actor->workload->fs, &ROOT, slot->inode, "user.big", value, 600, 0);
    return err == -ENODATA ? 0 : err;
}

/* e2fsck 1.47.0 leaks the xattr block of an inline orphan, be it ours or the kernel's. */
static int prepare_removal(struct actor *actor, struct slot *slot)
{
    return inode_is_inline(slot->inode) ? set_big_xattr(actor, slot, NULL) : 0;
}

static int remove_file(struct actor *actor, struct slot *slot)
{
    int err = prepare_removal(actor, slot);
    uint64_t began_at = now(actor);
    if (!err)
        err = fs_unlink(actor->workload->fs, directory_of(actor, slot), slot->name);
    return err ? err : finish_removal(actor, slot, began_at);
}

static int rename_file(struct actor *actor, struct slot *slot)
{
    struct slot *victim = &actor->slots[below(actor, FILES_PER_ACTOR)];
    bool replaces = victim != slot && victim->history && below(actor, 2);
    struct slot place = *victim;
    if (!replaces)
        choose_name(actor, &place);
    int err = replaces ? prepare_removal(actor, victim) : 0;
    struct event event = {.kind = EVENT_NAMED, .began_at = now(actor)};
    struct rename rename = {directory_of(actor, slot), slot->name, directory_of(actor, &place),
                            place.name, 0};
    if (!err)
        err = fs_rename(actor->workload->fs, &ROOT, &rename);
    if (err)
        return err;
    slot->directory = place.directory;
    memcpy(slot->name, place.name, sizeof(slot->name));
    record(actor, slot, event);
    return replaces ? finish_removal(actor, victim, event.began_at) : 0;
}

static int toggle_xattr(struct actor *actor, struct slot *slot)
{
    return set_big_xattr(actor, slot, below(actor, 2) ? noise : NULL);
}

/* Directory and symlink blocks that are logged, then freed: what revoke records are for. */
static int churn_metadata(struct actor *actor, struct slot *slot)
{
    struct fs *fs = actor->workload->fs;
    char name[16];
    char long_name[200];
    snprintf(name, sizeof(name), "tmp%u", actor->workload->names_made++);
    struct fs_entry folder;
    int err = fs_create(fs, &ROOT, directory_of(actor, slot),
                        &(struct new_node){.name = name, .mode = S_IFDIR | 0755}, &folder);
    if (err)
        return err;
    unsigned made = 0;
    for (unsigned wanted = below(actor, 24); made < wanted; made++) {
        snprintf(long_name, sizeof(long_name), "%0190u", made);
        struct fs_entry link;
        struct new_node node = {.name = long_name, .mode = S_IFLNK, .target = long_name};
        if (fs_create(fs, &ROOT, folder.inode, &node, &link) != 0)
            break;
        fs_forget(fs, link.inode, 1);
    }
    err = fs_fsync_directory(fs, folder.inode);
    while (!err && made-- > 0) {
        snprintf(long_name, sizeof(long_name), "%0190u", made);
        err = fs_unlink(fs, folder.inode, long_name);
    }
    fs_forget(fs, folder.inode, 1);
    return err ? err : fs_rmdir(fs, directory_of(actor, slot), name);
}

static int act(void *argument)
{
    static int (*const steps[])(struct actor *, struct slot *) = {
        append,      append,        append,        overwrite,    overwrite,
        write_magic, write_in_bulk, write_in_bulk, scatter,      resize,
        reshape,     remove_file,   rename_file,   toggle_xattr, churn_metadata,
    };
    const unsigned small_writes = 6;
    struct actor *actor = argument;
    for (unsigned step = 0; step < STEPS_PER_ACTOR; step++) {
        struct slot *slot = &actor->slots[below(actor, FILES_PER_ACTOR)];
        /* As a database does, which makes for long runs of one-write commits. */
        bool writes_small = actor->sync_percent > 90 && below(actor, 4) != 0;
        unsigned choice = below(actor, writes_small ? small_writes : ARRAY_LEN(steps));
        int err = slot->history ? steps[choice](actor, slot) : create_file(actor, slot);
        if (!err && slot->history && below(actor, 100) < actor->sync_percent)
            err = sync_file(actor, slot);
        if (below(actor, 100) == 0)
            evict_everything(actor->workload->fs);
        if (err && err != -ENOSPC)
            return log_failure(err, "step %u of the workload failed: %s", step, strerror(-err));
    }
    return 0;
}

static int fill_ballast(struct fs *fs, struct fs_file *file, uint64_t bytes)
{
    int err = fs_fallocate(fs, &ROOT, file, 0, 0, bytes);
    if (err != -EOPNOTSUPP)
        return err;
    ssize_t written = 0;
    for (uint64_t at = 0; written >= 0 && at < bytes; at += written)
        written = fs_write(fs, &ROOT, file, at, noise, min_u64(bytes - at, sizeof(noise)), 0);
    return written < 0 ? (int)written : fs_sync(fs);
}

/* Leaves about as much room as the files want, so that freed blocks are soon reused. */
static int prepare_tree(struct workload *workload, uint64_t room_bytes)
{
    struct fs *fs = workload->fs;
    struct fs_entry entry;
    for (unsigned i = 0; i < DIRECTORIES; i++) {
        struct new_node node = {.name = (char[]){'d', '0' + i, '\0'}, .mode = S_IFDIR | 0755};
        int err = fs_lookup(fs_root(fs), node.name, &entry);
        if (err == -ENOENT)
            err = fs_create(fs, &ROOT, fs_root(fs), &node, &entry);
        if (err)
            return err;
        workload->directories[i] = entry.inode;
    }
    struct statvfs space;
    struct fs_file *file;
    fs_statfs(fs, &space);
    int err =
        fs_create(fs, &ROOT, fs_root(fs), &(struct new_node){"ballast", S_IFREG, 0, NULL}, &entry);
    if (!err)
        err = fs_open(fs, entry.inode, O_RDWR, &file);
    return err ? err : fill_ballast(fs, file, space.f_bavail * space.f_bsize - room_bytes);
}

static void make_noise(void)
{
    if (noise[0] != 0)
        return;
    for (unsigned i = 0, state = 1; i < sizeof(noise); i++)
        noise[i] = 1 + rand_r(&state) % 255;
    be32enc(noise, JBD2_MAGIC);
}

bool workload_make_old_files(const char *folder)
{
    make_noise();
    bool is_made = true;
    for (unsigned number = 0; is_made && number < ACTORS * FILES_PER_ACTOR; number++) {
        char path[PATH_MAX];
        int length = snprintf(path, sizeof(path), "%s/d%u", folder, number % DIRECTORIES);
        mkdir(path, 0755);
        snprintf(path + length, sizeof(path) - length, "/o%u", number);
        FILE *file = fopen(path, "we");
        is_made = file &&
                  fwrite(noise + number, 1, old_file_bytes(number), file) == old_file_bytes(number);
        is_made = file && fclose(file) == 0 && is_made;
    }
    return is_made;
}

int workload_run(struct test_device *drive, unsigned seed, struct fs_config config,
                 struct history *history)
{
    make_noise();

    struct workload workload = {.drive = drive, .history = history};
    config.cache.bytes = (2 + rand_r(&seed) % 6) * MIB;
    config.commit_interval_s = 0;
    int err = fs_mount(drive->device, &config, &workload.fs);
    if (err)
        return err;
    err = prepare_tree(&workload, (600 + rand_r(&seed) % 2000) * KIB);

    /* Constant fsyncs would hide a missing journal, so some actors hardly ever ask for one. */
    static const unsigned sync_percents[] = {0, 3, 15, 60, 95, 95};
    struct actor actors[ACTORS];
    unsigned started = err ? 0 : ACTORS;
    for (unsigned i = 0; i < started; i++) {
        actors[i] = (struct actor){.workload = &workload, .random_state = rand_r(&seed)};
        actors[i].sync_percent = sync_percents[below(&actors[i], ARRAY_LEN(sync_percents))];
        for (unsigned slot = 0; !err && slot < FILES_PER_ACTOR; slot++)
            err = adopt_old_file(&actors[i], &actors[i].slots[slot], i * FILES_PER_ACTOR + slot);
        task_start(&actors[i].task, worker_self(), act, &actors[i]);
    }
    for (unsigned i = 0; i < started; i++)
        if (task_join(&actors[i].task) != 0)
            err = -EPROTO;
    int unmount_err = fs_unmount(workload.fs);
    return err ? err : unmount_err;
}

void history_free(struct history *history)
{
    for (size_t i = 0; i < history->count; i++) {
        free(history->files[i]->events);
        free(history->files[i]);
    }
    free(history->files);
}
