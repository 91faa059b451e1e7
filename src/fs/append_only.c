/*
 * Writes to an append-only file. The kernel does not know of the flag, so it lets a program clear
 * O_APPEND or map the file. As on ext4, a file that was opened to overwrite before the flag was set
 * may go on doing so.
 */
#include "fs/internal.h"

#define TURN_PATIENCE_NS (10 * NS_PER_S)

int append_only_check(const struct fs *fs, const struct fs_file *file, uint64_t offset, int flags)
{
    const struct inode *inode = file->inode;
    /* A kernel that gathers writes may still hold the end of the file. */
    bool is_at_end = fs->config.client_owns_times ? offset >= inode->size : offset == inode->size;
    bool appends = (flags & O_APPEND) && is_at_end;
    return appends || !file->was_opened_to_append || !has_flags(inode, EXT2_APPEND_FL) ? 0 : -EPERM;
}

void append_only_await_turn(const struct fs_file *file, uint64_t offset, int flags)
{
    if (!(flags & O_DIRECT) || !(flags & O_APPEND))
        return;
    uint64_t deadline_ns = monotonic_ns() + TURN_PATIENCE_NS;
    for (;;) {
        inode_lock_shared(file->inode);
        bool is_early = has_flags(file->inode, EXT2_APPEND_FL) && offset > file->inode->size;
        inode_unlock(file->inode);
        if (!is_early || monotonic_ns() > deadline_ns)
            return;
        fiber_sleep(100 * NS_PER_US);
    }
}

struct comparison {
    const uint8_t *next;
    bool overwrites;
};

/* Zeros may be a gap that an append left, when a later page overtook it. */
static void compare(void *context, const struct iovec *pieces, size_t count)
{
    struct comparison *comparison = context;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *old = pieces[i].iov_base;
        for (size_t at = 0; at < pieces[i].iov_len; at++, comparison->next++)
            comparison->overwrites |= old[at] != 0 && old[at] != *comparison->next;
    }
}

int append_only_check_pages(struct fs *fs, struct inode *inode, const struct file_write *pages)
{
    if (as_node(inode)->client_cache.overwriters > 0 || !(fs_get_flags(inode) & EXT2_APPEND_FL))
        return 0;
    /* Only a kernel that gathers writes sends appends this way, with the rest of their pages. */
    if (!fs->config.client_owns_times)
        return -EPERM;
    struct comparison comparison = {.next = pages->data};
    struct file_read read = {
        .offset = pages->offset, .bytes = pages->bytes, .sink = compare, .context = &comparison};
    int err = file_read(inode, &read);
    return !err && comparison.overwrites ? -EPERM : err;
}
