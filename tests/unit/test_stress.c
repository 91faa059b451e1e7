/*
 * Many fibers on several workers, yielding at random, all on the same few names. Whatever fails
 * must fail for a reason that a race explains; every block read must be one that was written there;
 * and e2fsck must be content. Built with TSan, it finds data races too.
 */
#include "base/log.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <fcntl.h>
#include <stdio.h>

#define RECORD_BYTES 512
#define MAX_RECORDS 128

enum {
    ACTORS = 16,
    STEPS_PER_ACTOR = 450,
    MAX_DEPTH = 3,
};

struct actor {
    struct fs *fs;
    unsigned random_state;
    struct task task;
    _Alignas(BLOCK) uint8_t buffer[MAX_RECORDS * RECORD_BYTES];
};

static unsigned below(struct actor *actor, unsigned limit)
{
    return rand_r(&actor->random_state) % limit;
}

static const char *any_name(struct actor *actor)
{
    static const char *const names[] = {"a", "b", "c", "d", "w", "x", "y", "z"};
    return names[below(actor, ARRAY_LEN(names))];
}

/* A use of some inode below the root, or of the root, which needs none. */
static struct inode *wander(struct actor *actor, mode_t type)
{
    struct inode *root = fs_root(actor->fs);
    struct inode *here = root;
    for (unsigned tries = below(actor, 2 * MAX_DEPTH); tries > 0 && S_ISDIR(here->type); tries--) {
        struct fs_entry entry;
        if (fs_lookup(here, any_name(actor), &entry) != 0)
            continue;
        bool is_of_use = S_ISDIR(entry.inode->type) || entry.inode->type == type;
        struct inode *spare = is_of_use ? here : entry.inode;
        here = is_of_use ? entry.inode : here;
        if (spare != root)
            fs_forget(actor->fs, spare, 1);
    }
    return here;
}

static int forget_entry(struct actor *actor, int err, const struct fs_entry *entry)
{
    if (!err)
        fs_forget(actor->fs, entry->inode, 1);
    return err;
}

struct lister {
    struct actor *actor;
    struct inode *dir;
    int error;
};

static bool look_at_item(void *context, const struct dir_item *item)
{
    struct lister *lister = context;
    struct fs_entry entry;
    if (!name_is_dots(item->name))
        lister->error =
            forget_entry(lister->actor, fs_readdir_entry(lister->dir, item, &entry), &entry);
    return lister->error == 0;
}

static int change_names(struct actor *actor, struct inode *dir, struct inode *other)
{
    static const unsigned rename_flags[] = {0, 0, RENAME_EXCHANGE, RENAME_NOREPLACE};
    struct fs *fs = actor->fs;
    struct fs_entry entry;
    struct new_node node = {.name = any_name(actor), .mode = below(actor, 3) ? S_IFREG : S_IFDIR};
    struct lister lister = {actor, dir, 0};
    switch (below(actor, 9)) {
    case 0:
        return fs_unlink(fs, dir, node.name);
    case 1:
        return fs_rmdir(fs, dir, node.name);
    case 2:
        return forget_entry(actor, fs_link(fs, &ROOT, other, dir, node.name, &entry), &entry);
    case 3:
    case 4:
        return fs_rename(fs, &ROOT,
                         &(struct rename){dir, node.name, S_ISDIR(other->type) ? other : dir,
                                          any_name(actor), rename_flags[below(actor, 4)]});
    case 5: {
        int err = fs_readdir(fs, dir, 0, look_at_item, &lister);
        return err ? err : lister.error;
    }
    case 6:
        return below(actor, 8) ? fs_fsync_directory(fs, dir) : fs_sync(fs);
    default:
        return forget_entry(actor, fs_create(fs, &ROOT, dir, &node, &entry), &entry);
    }
}

/* What a record at that place in that file must hold, unless it is a hole. */
static void make_record(const struct inode *inode, uint64_t offset, uint8_t *record)
{
    uint64_t words[] = {inode->ino, inode->record.generation, offset, ~offset};
    for (size_t at = 0; at < RECORD_BYTES; at += sizeof(words))
        memcpy(record + at, words, sizeof(words));
}

static int check_records(struct actor *actor, struct inode *inode, struct fs_file *file,
                         uint64_t offset, size_t bytes, bool is_direct)
{
    ssize_t got =
        (is_direct ? read_directly : read_into)(actor->fs, file, offset, bytes, actor->buffer);
    for (ssize_t at = 0; at < got; at += RECORD_BYTES) {
        uint8_t expected[RECORD_BYTES];
        make_record(inode, offset + at, expected);
        if (memcmp(actor->buffer + at, expected, RECORD_BYTES) != 0 &&
            !all_zero(actor->buffer + at, RECORD_BYTES))
            return log_failure(-EILSEQ, "inode %" PRIu32 " holds foreign bytes", inode->ino);
    }
    return got < 0 ? (int)got : 0;
}

static int change_contents(struct actor *actor, struct inode *inode, struct fs_file *file)
{
    static const int modes[] = {0, FALLOC_FL_ZERO_RANGE,
                                FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE};
    struct fs *fs = actor->fs;
    uint64_t offset = below(actor, 8 * MAX_RECORDS) * RECORD_BYTES;
    size_t bytes = (1 + below(actor, MAX_RECORDS)) * RECORD_BYTES;
    bool is_direct = below(actor, 3) == 0;
    if (is_direct && below(actor, 4)) {
        offset = offset / 4 / BLOCK * BLOCK;
        bytes = round_up(bytes / 4, BLOCK);
    }
    switch (below(actor, 12)) {
    case 0:
        return fs_setattr(fs, &ROOT, inode, SET_SIZE, &(struct stat){.st_size = offset});
    case 1:
        return fs_fallocate(fs, &ROOT, file, modes[below(actor, 3)], offset, bytes);
    case 2:
        return fs_fsync(fs, file, below(actor, 2));
    case 3:
        return fs_seek(fs, file, SEEK_HOLE, &offset);
    case 4:
        return fs_setxattr(fs, &ROOT, inode, "user.x", actor->buffer, below(actor, 900), 0);
    case 5:
    case 6:
    case 7:
        return check_records(actor, inode, file, offset, bytes, is_direct);
    default:
        for (size_t at = 0; at < bytes; at += RECORD_BYTES)
            make_record(inode, offset + at, actor->buffer + at);
        ssize_t written =
            fs_write(fs, &ROOT, file, offset, actor->buffer, bytes, is_direct ? O_DIRECT : 0);
        return written < 0 ? (int)written : 0;
    }
}

static int use_file(struct actor *actor, struct inode *inode)
{
    struct fs_file *file;
    int err = fs_open(actor->fs, inode, O_RDWR, &file);
    if (err)
        return err;
    for (unsigned steps = 1 + below(actor, 6); !err && steps > 0; steps--)
        err = change_contents(actor, inode, file);
    fs_close(actor->fs, file);
    return err;
}

static bool is_explained_by_a_race(int error)
{
    static const int errors[] = {0,       ENOENT, EEXIST, ENOTEMPTY, EISDIR,
                                 ENOTDIR, EINVAL, EPERM,  ENXIO,     ENOSPC};
    for (size_t i = 0; i < ARRAY_LEN(errors); i++)
        if (-error == errors[i])
            return true;
    return false;
}

static int act(void *argument)
{
    struct actor *actor = argument;
    int err = 0;
    for (unsigned step = 0; step < STEPS_PER_ACTOR && is_explained_by_a_race(err); step++) {
        struct inode *inodes[] = {wander(actor, S_IFDIR), wander(actor, S_IFREG)};
        if (S_ISREG(inodes[1]->type) && below(actor, 4))
            err = use_file(actor, inodes[1]);
        else
            err = change_names(actor, inodes[0], inodes[1]);
        for (size_t i = 0; i < ARRAY_LEN(inodes); i++)
            if (inodes[i] != fs_root(actor->fs))
                fs_forget(actor->fs, inodes[i], 1);
    }
    return is_explained_by_a_race(err) ? 0 : err;
}

static void stress(struct mounted *mounted, const char *mke2fs_options, uint64_t room_bytes)
{
    static struct actor actors[ACTORS];
    struct sched *sched = worker_self()->sched;
    assert_ok(fs_unmount(mounted->fs));
    image_format(&mounted->image, mke2fs_options);
    mounted->config.cache.bytes = 2 * MIB;
    mounted->config.commit_interval_s = 1;
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    struct statvfs space;
    fs_statfs(mounted->fs, &space);
    assert_ok(fs_fallocate(mounted->fs, &ROOT, open_file(mounted, "ballast"), 0, 0,
                           space.f_bfree * space.f_bsize - room_bytes));

    for (unsigned i = 0; i < ACTORS; i++) {
        actors[i] = (struct actor){.fs = mounted->fs, .random_state = sched->config.yield_seed + i};
        task_start(&actors[i].task, &sched->workers[i % sched->config.workers], act, &actors[i]);
    }
    int err = 0;
    for (unsigned i = 0; i < ACTORS; i++) {
        while (!actors[i].task.is_done)
            fiber_sleep(NS_PER_MS);
        err = err ? err : actors[i].task.result;
    }
    assert_ok(err);
    assert_false(fs_is_read_only(mounted->fs));
}

static void test_with_room(void **state)
{
    stress(*state, "-b 4096", 48 * MIB);
}

static void test_on_a_full_disk_with_a_small_log(void **state)
{
    stress(*state, "-b 1024 -J size=1 -N 256", 4 * MIB);
}

static void test_with_all_data_in_a_small_log(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.data_mode = DATA_JOURNAL;
    stress(mounted, "-b 4096 -J size=4", 8 * MIB);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_with_room),
        mounted_test(test_on_a_full_disk_with_a_small_log),
        mounted_test(test_with_all_data_in_a_small_log),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* An argument chooses the seed. */
int main(int argc, char **argv)
{
    unsigned seed = argc > 1 ? strtoul(argv[1], NULL, 10) : 1;
    const char *workers = getenv("AIOSFS_STRESS_WORKERS");
    return run_on_scheduler(
        &(struct sched_config){.workers = workers ? strtoul(workers, NULL, 10) : 3,
                               .yield_seed = seed},
        run_all);
}
