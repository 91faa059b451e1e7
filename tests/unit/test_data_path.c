/* Who waits for whom on one file, where direct I/O goes, and what keeps long operations short. */
#include "base/counters.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <stdio.h>

struct client_call {
    _Alignas(BLOCK) uint8_t bytes[BLOCK];
    struct mounted *mounted;
    struct fs_file *file;
    uint64_t offset;
    int flags;
    struct task task;
};

static int do_read(void *argument)
{
    struct client_call *t = argument;
    return (t->flags & O_DIRECT ? read_directly : read_into)(t->mounted->fs, t->file, t->offset,
                                                             BLOCK, t->bytes);
}

static int do_write(void *argument)
{
    struct client_call *t = argument;
    return fs_write(t->mounted->fs, &ROOT, t->file, t->offset, t->bytes, BLOCK, t->flags);
}

/* A write is of `FILLER + 1`. */
static void start(struct client_call *t, int (*run)(void *), struct mounted *mounted,
                  struct fs_file *file, uint64_t lblk, int flags)
{
    *t = (struct client_call){
        .mounted = mounted, .file = file, .offset = lblk * BLOCK, .flags = flags};
    memset(t->bytes, run == do_write ? FILLER + 1 : 0, BLOCK);
    task_start(&t->task, worker_self(), run, t);
    let_others_run();
}

static void expect_bytes(struct client_call *t, uint8_t value)
{
    uint8_t expected[BLOCK];
    assert_int_equal(task_join(&t->task), BLOCK);
    assert_memory_equal(t->bytes, memset(expected, value, BLOCK), BLOCK);
}

static void expect_block(struct mounted *mounted, struct fs_file *file, uint64_t lblk,
                         uint8_t value)
{
    static struct client_call reader;
    start(&reader, do_read, mounted, file, lblk, O_DIRECT);
    expect_bytes(&reader, value);
    start(&reader, do_read, mounted, file, lblk, 0);
    expect_bytes(&reader, value);
}

/* With its inode's block and its bitmap cached, so that only data is read. */
static struct fs_file *cold_file(struct mounted *mounted)
{
    write_bytes(mounted, open_file(mounted, "file"), 0, 32 * BLOCK, FILLER);
    remount(mounted);
    struct fs_file *file = open_file(mounted, "file");
    write_bytes(mounted, file, 32 * BLOCK, BLOCK, FILLER);
    assert_ok(fs_sync(mounted->fs));
    return file;
}

static void test_only_a_write_to_the_same_block_waits_for_a_read(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    static struct client_call reader, beside, append, same;
    mounted->drive->holds = is_read;
    start(&reader, do_read, mounted, file, 1, 0);
    start(&beside, do_write, mounted, file, 2, 0);
    start(&append, do_write, mounted, file, 33, 0);
    start(&same, do_write, mounted, file, 1, 0);
    bool were_done[] = {reader.task.is_done, beside.task.is_done, append.task.is_done,
                        same.task.is_done};
    mounted->drive->holds = NULL;
    expect_bytes(&reader, FILLER);
    expect_bytes(&same, FILLER + 1);
    assert_memory_equal(were_done, ((bool[]){false, true, true, false}), sizeof(were_done));
    expect_block(mounted, file, 1, FILLER + 1);
}

static void test_only_a_read_of_the_same_block_waits_for_a_direct_write(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    static struct client_call writer, beside, same;
    mounted->drive->holds = is_write;
    start(&writer, do_write, mounted, file, 1, O_DIRECT);
    start(&beside, do_read, mounted, file, 2, 0);
    start(&same, do_read, mounted, file, 1, 0);
    bool were_done[] = {writer.task.is_done, beside.task.is_done, same.task.is_done};
    mounted->drive->holds = NULL;
    expect_bytes(&writer, FILLER + 1);
    expect_bytes(&same, FILLER + 1);
    assert_memory_equal(were_done, ((bool[]){false, true, false}), sizeof(were_done));
}

static void expect_in_place(struct mounted *mounted, struct fs_file *file, int (*run)(void *),
                            uint64_t lblk)
{
    static struct client_call t;
    size_t mark = mounted->drive->count;
    mounted->drive->holds = is_any;
    start(&t, run, mounted, file, lblk, O_DIRECT);
    const struct command *command = test_device_find(mounted->drive, mark, is_any);
    const void *used = command ? command->request->vectors[0].iov_base : NULL;
    mounted->drive->holds = NULL;
    assert_int_equal(task_join(&t.task), BLOCK);
    assert_ptr_equal(used, t.bytes);
    assert_null(page_find(mounted->fs->cache, &fs_inode_of(file)->pages, lblk));
}

static void test_direct_io_uses_the_callers_buffer(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    expect_in_place(mounted, file, do_read, 1);
    expect_block(mounted, file, 2, FILLER);
    /* Over a cached block, at the end, and past it. */
    for (const uint64_t *lblk = (const uint64_t[]){2, 33, 40, 0}; *lblk; lblk++) {
        expect_in_place(mounted, file, do_write, *lblk);
        expect_block(mounted, file, *lblk, FILLER + 1);
    }
    expect_block(mounted, file, 35, 0);
}

static void test_direct_io_respects_what_is_dirty_or_live_in_the_log(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    write_bytes(mounted, file, BLOCK, BLOCK, 7);
    assert_ok(fs_fsync(mounted->fs, file, false));
    evict_everything(mounted->fs);
    write_bytes(mounted, file, 2 * BLOCK, BLOCK, 8);
    expect_block(mounted, file, 1, 7);
    expect_block(mounted, file, 2, 8);

    static struct client_call writer;
    for (uint64_t lblk = 1; lblk <= 2; lblk++) {
        start(&writer, do_write, mounted, file, lblk, O_DIRECT);
        expect_bytes(&writer, FILLER + 1);
    }
    remount(mounted);
    for (uint64_t lblk = 1; lblk <= 2; lblk++)
        expect_block(mounted, open_file(mounted, "file"), lblk, FILLER + 1);
}

static void test_fsync_flushes_a_direct_overwrite(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    static struct client_call writer;
    start(&writer, do_write, mounted, file, 1, O_DIRECT);
    expect_bytes(&writer, FILLER + 1);
    size_t mark = mounted->drive->count;
    assert_ok(fs_fsync(mounted->fs, file, true));
    assert_int_equal(test_device_count(mounted->drive, mark, is_flush), 1);
}

static void test_a_direct_overwrite_moves_a_time_that_was_shown(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    static struct client_call writer;
    writer = (struct client_call){.mounted = mounted, .file = file, .flags = O_DIRECT};
    struct stat before = {0};
    for (int i = 0; i < 20; i++) {
        struct stat after;
        assert_int_equal(do_write(&writer), BLOCK);
        fs_getattr(fs_inode_of(file), &after);
        assert_memory_not_equal(&before.st_mtim, &after.st_mtim, sizeof(after.st_mtim));
        before = after;
    }
}

/* Every other block, so that each is an extent of its own. */
static void make_islands(struct mounted *mounted, const char *name, unsigned extents)
{
    struct fs_file *file = open_file(mounted, name);
    for (uint64_t i = 0; i < extents; i++)
        assert_ok(fs_fallocate(mounted->fs, &ROOT, file, 0, 2 * i * BLOCK, BLOCK));
    fs_close(mounted->fs, file);
}

static uint64_t extents_loaded_by_opening(struct mounted *mounted, const char *name)
{
    uint64_t before = counter_total(COUNTER_preload_extents);
    assert_ok(fs_lookup(fs_root(mounted->fs), name, &(struct fs_entry){0}));
    fs_close(mounted->fs, open_file(mounted, name));
    return counter_total(COUNTER_preload_extents) - before;
}

static void test_a_huge_map_fills_lazily_and_outlives_its_open_file(void **state)
{
    struct mounted *mounted = *state;
    make_islands(mounted, "file", 6000);
    remount(mounted);
    assert_in_range(extents_loaded_by_opening(mounted, "file"), 1000, 3000);
    assert_int_equal(extents_loaded_by_opening(mounted, "file"), 0);

    struct fs_file *file = open_file(mounted, "file");
    uint64_t misses = counter_total(COUNTER_map_misses);
    expect_block(mounted, file, 11000, 0);
    assert_int_equal(counter_total(COUNTER_map_misses), misses + 1);
}

static void test_a_closed_files_map_gives_way(void **state)
{
    struct mounted *mounted = *state;
    make_islands(mounted, "first", 1000);
    make_islands(mounted, "second", 1000);
    remount(mounted);
    mounted->fs->preload_budget.bytes_left = 1100 * sizeof(struct extent);
    assert_int_equal(extents_loaded_by_opening(mounted, "first"), 1000);
    assert_int_equal(extents_loaded_by_opening(mounted, "second"), 1000);
    assert_int_equal(extents_loaded_by_opening(mounted, "first"), 1000);
}

static int truncate_to_nothing(void *argument)
{
    struct client_call *t = argument;
    return fs_setattr(t->mounted->fs, &ROOT, fs_inode_of(t->file), SET_SIZE, &(struct stat){0});
}

static void test_others_go_on_during_a_long_truncation(void **state)
{
    struct mounted *mounted = *state;
    make_islands(mounted, "file", 6000);
    static struct client_call truncation;
    truncation = (struct client_call){.mounted = mounted, .file = open_file(mounted, "file")};
    task_start(&truncation.task, worker_self(), truncate_to_nothing, &truncation);
    struct stat status;
    do {
        fiber_yield();
        fs_getattr(fs_inode_of(truncation.file), &status);
    } while (status.st_size > 0);
    assert_ok(fs_unlink(mounted->fs, fs_root(mounted->fs), "file"));
    open_file(mounted, "other");
    assert_ok(fs_rest_unless_busy(mounted->fs));
    bool was_done = truncation.task.is_done;
    assert_ok(task_join(&truncation.task));
    assert_false(was_done);
}

/* e2fsck 1.47.0 would drop that block in finishing the truncation. */
static void test_no_commit_falls_inside_the_truncation_of_a_file_with_an_xattr_block(void **state)
{
    struct mounted *mounted = *state;
    make_islands(mounted, "file", 400);
    static struct client_call truncation;
    truncation = (struct client_call){.mounted = mounted, .file = open_file(mounted, "file")};
    struct inode *inode = fs_inode_of(truncation.file);
    assert_ok(fs_setxattr(mounted->fs, &ROOT, inode, "user.long", (char[1000]){0}, 1000, 0));
    task_start(&truncation.task, worker_self(), truncate_to_nothing, &truncation);
    bool was_seen_as_orphan = false;
    while (!truncation.task.is_done) {
        inode_lock_shared(inode);
        was_seen_as_orphan |= inode->is_orphan;
        inode_unlock(inode);
        fiber_yield();
    }
    assert_ok(task_join(&truncation.task));
    assert_false(was_seen_as_orphan);
}

static void test_the_client_drops_its_pages_after_a_punch_that_failed_half_way(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *file = cold_file(mounted);
    expect_block(mounted, file, 1, FILLER);
    mounted->drive->fails = is_read;
    assert_int_equal(fs_fallocate(mounted->fs, &ROOT, file,
                                  FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, BLOCK + 9, 8 * BLOCK),
                     -EIO);
    mounted->drive->fails = NULL;
    assert_false(fs_begin_caching(mounted->fs, &ROOT, file, O_WRONLY).keeps_pages);
}

static struct inode *make_folder(struct mounted *mounted, struct inode *parent, const char *name)
{
    struct fs_entry entry;
    assert_ok(fs_create(mounted->fs, &ROOT, parent,
                        &(struct new_node){.name = name, .mode = S_IFDIR}, &entry));
    return entry.inode;
}

struct renamer {
    struct fs *fs;
    struct rename rename;
};

static int do_rename(void *argument)
{
    struct renamer *renamer = argument;
    return fs_rename(renamer->fs, &ROOT, &renamer->rename);
}

static void test_rename_locks_no_parent_after_a_failed_walk(void **state)
{
    struct mounted *mounted = *state;
    struct inode *from = make_folder(mounted, fs_root(mounted->fs), "from");
    struct renamer renamer = {mounted->fs, {from, "a", make_folder(mounted, from, "gone"), "b", 0}};
    assert_ok(fs_rmdir(mounted->fs, from, "gone"));
    struct task task;
    inode_lock(from);
    task_start(&task, worker_self(), do_rename, &renamer);
    let_others_run();
    bool was_done = task.is_done;
    inode_unlock(from);
    assert_int_equal(task_join(&task), -ENOENT);
    assert_true(was_done);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_only_a_write_to_the_same_block_waits_for_a_read),
        mounted_test(test_only_a_read_of_the_same_block_waits_for_a_direct_write),
        mounted_test(test_direct_io_uses_the_callers_buffer),
        mounted_test(test_direct_io_respects_what_is_dirty_or_live_in_the_log),
        mounted_test(test_fsync_flushes_a_direct_overwrite),
        mounted_test(test_a_direct_overwrite_moves_a_time_that_was_shown),
        mounted_test(test_a_huge_map_fills_lazily_and_outlives_its_open_file),
        mounted_test(test_a_closed_files_map_gives_way),
        mounted_test(test_others_go_on_during_a_long_truncation),
        mounted_test(test_no_commit_falls_inside_the_truncation_of_a_file_with_an_xattr_block),
        mounted_test(test_the_client_drops_its_pages_after_a_punch_that_failed_half_way),
        mounted_test(test_rename_locks_no_parent_after_a_failed_walk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
