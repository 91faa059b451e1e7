/* Files that are unlinked but in use, and the orphans that are left. */
#include "format/jbd2.h"
#include "fs/internal.h"
#include "support/mounted.h"
#include "support/unit.h"

#include <bsd/sys/endian.h>

enum {
    /* More than the inode's own root holds. */
    EXTENTS = 10
};

static struct fs_file *file_with_a_tree(struct mounted *mounted, const char *name)
{
    struct fs_file *file = open_file(mounted, name);
    for (uint64_t i = 0; i < EXTENTS; i++)
        write_bytes(mounted, file, 2 * i * BLOCK, BLOCK, FILLER);
    assert_ok(fs_setxattr(mounted->fs, &ROOT, file->inode, "user.long", (char[1000]){0}, 1000, 0));
    assert_ok(fs_sync(mounted->fs));
    return file;
}

static struct fs_file *make_ghost(struct mounted *mounted)
{
    struct fs_file *file = file_with_a_tree(mounted, "ghost");
    assert_ok(fs_unlink(mounted->fs, fs_root(mounted->fs), "ghost"));
    return file;
}

static void assert_reads_filler(struct fs *fs, struct fs_file *file, uint64_t offset)
{
    uint8_t found[BLOCK];
    uint8_t expected[BLOCK];
    assert_int_equal(read_into(fs, file, offset, BLOCK, found), BLOCK);
    assert_memory_equal(found, memset(expected, FILLER, BLOCK), BLOCK);
}

static void test_the_disk_shows_a_ghost_as_deleted(void **state)
{
    struct mounted *mounted = *state;
    uint32_t free_blocks = mounted->fs->volume.super->s_free_blocks_count;
    struct fs_file *file = make_ghost(mounted);
    write_bytes(mounted, file, 100 * BLOCK, 4 * BLOCK, FILLER);
    assert_ok(fs_rest(mounted->fs));
    const struct ext2_super_block *super = (void *)(mounted->image.bytes + SUPERBLOCK_AT);
    assert_int_equal(super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_RECOVER, 0);
    assert_int_equal(super->s_free_blocks_count, free_blocks);
    assert_ok(image_check(&mounted->image));
}

static void test_nothing_of_a_ghost_is_handed_out(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *ghost = make_ghost(mounted);
    assert_ok(fs_sync(mounted->fs));
    struct fs_file *other = open_file(mounted, "other");
    assert_int_not_equal(other->inode->ino, ghost->inode->ino);
    uint8_t zeros[16 * BLOCK] = {0};
    for (uint64_t at = 0; fs_write(mounted->fs, &ROOT, other, at, zeros, sizeof(zeros), 0) > 0;)
        at += sizeof(zeros);
    assert_ok(fs_rest(mounted->fs));
    evict_everything(mounted->fs);
    for (uint64_t i = 0; i < EXTENTS; i++)
        assert_reads_filler(mounted->fs, ghost, 2 * i * BLOCK);
}

static void test_a_ghost_ends_without_a_write(void **state)
{
    struct mounted *mounted = *state;
    struct statvfs before;
    struct statvfs after;
    fs_statfs(mounted->fs, &before);
    struct fs_file *ghost = make_ghost(mounted);
    assert_ok(fs_rest(mounted->fs));
    size_t mark = mounted->drive->count;
    fs_close(mounted->fs, ghost);
    assert_ok(fs_sync(mounted->fs));
    assert_null(test_device_find(mounted->drive, mark, is_write));
    fs_statfs(mounted->fs, &after);
    assert_int_equal(after.f_bfree, before.f_bfree);
    assert_int_equal(after.f_ffree, before.f_ffree);
    assert_int_equal(mounted->fs->volume.space.held_clusters, 0);
}

static bool is_discard(const struct command *command)
{
    return command->op == IO_DISCARD;
}

static void test_a_ghost_that_ends_during_a_rest_is_discarded(void **state)
{
    struct mounted *mounted = *state;
    mounted->config.discards = true;
    mounted->drive->device->can_discard = true;
    remount(mounted);
    struct fs_file *ghost = make_ghost(mounted);
    assert_ok(fs_rest(mounted->fs));
    size_t mark = mounted->drive->count;
    fs_close(mounted->fs, ghost);
    remount(mounted);
    assert_non_null(test_device_find(mounted->drive, mark, is_discard));
}

static void test_a_ghost_can_be_named_again(void **state)
{
    struct mounted *mounted = *state;
    struct fs_file *ghost = make_ghost(mounted);
    write_bytes(mounted, ghost, 100 * BLOCK, BLOCK, FILLER);
    assert_ok(fs_rest(mounted->fs));
    struct fs_entry entry;
    assert_ok(fs_link(mounted->fs, &ROOT, ghost->inode, fs_root(mounted->fs), "named", &entry));
    remount(mounted);
    struct fs_file *named = open_file(mounted, "named");
    assert_reads_filler(mounted->fs, named, 0);
    assert_reads_filler(mounted->fs, named, 100 * BLOCK);
}

static void test_small_fsyncs_stay_one_write_beside_a_ghost(void **state)
{
    struct mounted *mounted = *state;
    make_ghost(mounted);
    struct fs_file *file = open_file(mounted, "file");
    assert_ok(fs_sync(mounted->fs));
    size_t mark = mounted->drive->count;
    write_bytes(mounted, file, 0, BLOCK, FILLER);
    assert_ok(fs_fsync(mounted->fs, file, false));
    assert_int_equal(mounted->drive->count, mark + 1);
    assert_true(is_one_write_commit(mounted->drive->trace[mark]));
}

static bool writes_log_superblock(const struct command *command)
{
    return is_write(command) && be32dec(command->data) == JBD2_MAGIC &&
           be32dec(command->data + 4) == JBD2_SUPER_V2;
}

static struct jbd2_super log_superblock(struct mounted *mounted)
{
    const struct command *write = test_device_find(mounted->drive, 0, writes_log_superblock);
    struct jbd2_super super;
    assert_null(jbd2_super_decode(mounted->image.bytes + write->offset, &super));
    return super;
}

static void commit_change(struct mounted *mounted, struct inode *inode,
                          int (*change)(struct handle *, struct inode *))
{
    struct handle handle;
    inode_lock(inode);
    assert_ok(journal_start(mounted->fs->journal, ORPHAN_CREDITS, &handle));
    assert_ok(journal_stop(&handle, change(&handle, inode)));
    inode_unlock(inode);
    assert_ok(fs_sync(mounted->fs));
}

static void test_the_log_has_v3_checksums_while_a_recovery_could_find_an_orphan(void **state)
{
    struct mounted *mounted = *state;
    struct inode *inode = open_file(mounted, "file")->inode;
    assert_true(log_superblock(mounted).compat & JBD2_COMPAT_CHECKSUM);
    commit_change(mounted, inode, orphan_add);
    assert_true(log_superblock(mounted).incompat & JBD2_INCOMPAT_CSUM_V3);
    commit_change(mounted, inode, orphan_remove);
    assert_true(log_superblock(mounted).incompat & JBD2_INCOMPAT_CSUM_V3);
    commit_change(mounted, inode, inode_store);
    assert_true(log_superblock(mounted).compat & JBD2_COMPAT_CHECKSUM);
}

static void test_an_unmount_puts_the_logs_features_back(void **state)
{
    struct mounted *mounted = *state;
    assert_ok(fs_unmount(mounted->fs));
    mounted->fs = NULL;
    assert_int_equal(log_superblock(mounted).compat, 0);
    assert_int_equal(log_superblock(mounted).incompat, 0);
}

static int run_all(void *sched UNUSED)
{
    const struct CMUnitTest tests[] = {
        mounted_test(test_the_disk_shows_a_ghost_as_deleted),
        mounted_test(test_nothing_of_a_ghost_is_handed_out),
        mounted_test(test_a_ghost_ends_without_a_write),
        mounted_test(test_a_ghost_that_ends_during_a_rest_is_discarded),
        mounted_test(test_a_ghost_can_be_named_again),
        mounted_test(test_small_fsyncs_stay_one_write_beside_a_ghost),
        mounted_test(test_the_log_has_v3_checksums_while_a_recovery_could_find_an_orphan),
        mounted_test(test_an_unmount_puts_the_logs_features_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
    return run_on_scheduler(&(struct sched_config){.workers = 1}, run_all);
}
