#include "workload.h"

#include "actor.h"
#include "base/log.h"
#include "format/jbd2.h"
#include "sealed.h"

#include <bsd/sys/endian.h>
#include <fcntl.h>
#include <stdio.h>

enum {
    ACTORS = 4,
    STEPS_PER_ACTOR = 250,
};

_Alignas(BLOCK) uint8_t noise[2 * MAX_FILE_BYTES];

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
    if (err || (err = slot_open(actor, slot, &entry)))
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

static int rest(struct actor *actor)
{
    uint64_t began_at = now(actor);
    int err = fs_rest(actor->workload->fs);
    history_add_sync(actor->workload->history, (struct volume_sync){began_at, now(actor)});
    return err == -ENOSPC ? -EPROTO : err;
}

static int take_step(struct actor *actor)
{
    static step_fn *const steps[] = {
        append,        append,        append,       overwrite,      overwrite, write_magic,
        write_in_bulk, write_in_bulk, scatter,      resize,         reshape,   remove_file,
        rename_file,   change_mode,   toggle_xattr, churn_metadata,
    };
    const unsigned small_writes = 6;
    struct slot *slot = &actor->slots[below(actor, FILES_PER_ACTOR)];
    /* As a database does, which makes for long runs of one-write commits. */
    bool writes_small = actor->sync_percent > 90 && below(actor, 4) != 0;
    unsigned choice = below(actor, writes_small ? small_writes : ARRAY_LEN(steps));
    int err = slot->history ? steps[choice](actor, slot) : create_file(actor, slot);
    if (!err && slot->history && below(actor, 100) < actor->sync_percent)
        err = sync_file(actor, slot);
    return err == -ENOSPC ? 0 : err;
}

static int act(void *argument)
{
    struct actor *actor = argument;
    for (unsigned step = 0; step < STEPS_PER_ACTOR; step++) {
        int err = take_step(actor);
        if (below(actor, 100) == 0)
            evict_everything(actor->workload->fs);
        if (!err && step % 50 == 49)
            err = sealed_remove_one(actor->workload->fs, step % 100 == 99);
        /* Seldom, since it empties the log, which must also get to wrap. */
        if (!err && below(actor, 200) == 0)
            err = rest(actor);
        if (err)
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
        if (!err && fs->volume.geometry.has_casefold)
            err = fs_set_flags(fs, &ROOT, entry.inode, EXT4_CASEFOLD_FL);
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
    workload.nameless_percent = rand_r(&seed) % 4 * 15;
    workload.makes_orphans = rand_r(&seed) % 4 == 0;
    config.cache.bytes = (2 + rand_r(&seed) % 6) * MIB;
    config.commit_interval_s = 0;
    int err = fs_mount(drive->device, &config, &workload.fs);
    if (err)
        return err;
    err = prepare_tree(&workload, (600 + rand_r(&seed) % 2000) * KIB);

    /* Constant fsyncs would hide a missing journal, so some actors hardly ever ask for one. */
    static const unsigned sync_percents[] = {0, 3, 15, 60, 95, 95};
    /* Where all are like that, a standing record grows long. */
    unsigned sync_choices = rand_r(&seed) % 4 == 0 ? 2 : ARRAY_LEN(sync_percents);
    struct actor actors[ACTORS];
    unsigned started = err ? 0 : ACTORS;
    for (unsigned i = 0; i < started; i++) {
        actors[i] = (struct actor){.workload = &workload, .random_state = rand_r(&seed)};
        actors[i].sync_percent = sync_percents[below(&actors[i], sync_choices)];
        for (unsigned slot = 0; !err && slot < FILES_PER_ACTOR; slot++)
            err = adopt_old_file(&actors[i], &actors[i].slots[slot], i * FILES_PER_ACTOR + slot);
        task_start(&actors[i].task, worker_self(), act, &actors[i]);
    }
    for (unsigned i = 0; i < started; i++)
        if (task_join(&actors[i].task) != 0)
            err = -EPROTO;
    uint64_t began_at = test_device_tick(drive);
    int unmount_err = fs_unmount(workload.fs);
    history_add_sync(history, (struct volume_sync){began_at, test_device_tick(drive)});
    return err ? err : unmount_err;
}
