#include "mounted.h"

#include "format/jbd2.h"
#include "unit.h"

#include <bsd/sys/endian.h>
#include <fcntl.h>

const struct caller ROOT = {0};

bool is_data_write(const struct command *command)
{
    return is_write(command) && command->data[0] == FILLER && command->data[1] == FILLER;
}

static bool ends_in_commit_block(const struct command *command)
{
    const uint8_t *last = is_write(command) ? command->data + command->bytes - BLOCK : NULL;
    return last && be32dec(last) == JBD2_MAGIC && be32dec(last + 4) == JBD2_COMMIT;
}

bool is_one_write_commit(const struct command *command)
{
    return is_descriptor_write(command) && ends_in_commit_block(command);
}

int mounted_setup(void **state)
{
    struct mounted *mounted = *state = must_zalloc(sizeof(*mounted));
    image_create(&mounted->image, 64 * MIB);
    image_format(&mounted->image, "-b 4096 -E packed_meta_blocks=1"); /* a journal in one piece */
    mounted->drive =
        test_device_create(worker_self()->sched, mounted->image.bytes, mounted->image.size, 1);
    mounted->config = fs_default_config();
    mounted->config.cache.bytes = 16 * MIB;
    /* Only what the test asks for may reach the drive. */
    mounted->config.commit_interval_s = 0;
    return fs_mount(mounted->drive->device, &mounted->config, &mounted->fs);
}

int mounted_teardown(void **state)
{
    struct mounted *mounted = *state;
    mounted->drive->holds = mounted->drive->fails = NULL;
    let_others_run();
    int err = mounted->fs ? fs_unmount(mounted->fs) : 0;
    if (!err)
        err = image_check(&mounted->image) || mounted->drive->has_seen_racing_writes;
    test_device_destroy(mounted->drive);
    image_destroy(&mounted->image);
    free(mounted);
    return err;
}

void remount(struct mounted *mounted)
{
    assert_ok(fs_unmount(mounted->fs));
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
}

void expect_unclean_unmount(struct mounted *mounted)
{
    mounted->drive->fails = NULL;
    int err = fs_unmount(mounted->fs);
    assert_ok(fs_mount(mounted->drive->device, &mounted->config, &mounted->fs));
    assert_int_not_equal(err, 0);
}

struct fs_file *open_file(struct mounted *mounted, const char *name)
{
    struct fs *fs = mounted->fs;
    struct fs_entry entry;
    if (fs_lookup(fs_root(fs), name, &entry) != 0)
        assert_ok(fs_create(fs, &ROOT, fs_root(fs),
                            &(struct new_node){.name = name, .mode = S_IFREG | 0644}, &entry));
    struct fs_file *file;
    assert_ok(fs_open(fs, entry.inode, O_RDWR | O_NOATIME, &file));
    fs_forget(fs, entry.inode, 1);
    return file;
}

void write_bytes(struct mounted *mounted, struct fs_file *file, uint64_t offset, size_t bytes,
                 uint8_t value)
{
    uint8_t *data = memset(must_alloc(bytes), value, bytes);
    ssize_t written = fs_write(mounted->fs, &ROOT, file, offset, data, bytes, 0);
    free(data);
    assert_int_equal(written, bytes);
}

static void copy_out(void *context, const struct iovec *pieces, size_t count)
{
    uint8_t **at = context;
    for (size_t i = 0; i < count; i++)
        *at = (uint8_t *)memmove(*at, pieces[i].iov_base, pieces[i].iov_len) + pieces[i].iov_len;
}

ssize_t read_into(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes,
                  uint8_t *buffer)
{
    uint8_t *end = buffer;
    int err = fs_read(fs, file, offset, bytes, copy_out, &end);
    return err ? err : end - buffer;
}

ssize_t read_directly(struct fs *fs, struct fs_file *file, uint64_t offset, size_t bytes,
                      uint8_t *buffer)
{
    uint8_t *end = buffer;
    int err = fs_read_direct(fs, file, offset, bytes, buffer, copy_out, &end);
    return err ? err : end - buffer;
}

void evict_everything(struct fs *fs)
{
    struct cache *cache = fs_root(fs)->volume->cache;
    struct page **pages = must_alloc(cache->page_count * sizeof(*pages));
    for (size_t i = 0; i < cache->page_count; i++)
        pages[i] = page_alloc(cache);
    pages_put(cache, pages, cache->page_count);
    free(pages);
}
