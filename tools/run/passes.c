/*
 * The passes that this process holds. A descriptor's number only says where to look: a pass is used
 * for the file that it was issued for and no other, however descriptors were closed and reused.
 */
#include "client.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* Newer than Debian 12's headers. Older kernels give a number that they reuse. */
#define WANT_UNIQUE_MOUNT_ID 0x4000U

enum {
    ENTRIES = 1024
};

struct entry {
    atomic_bool is_busy;
    struct known_file file; /* with no pass until the second read that could use one */
};

static atomic_uint swap_counts[ENTRIES];

void note_swap(int fd)
{
    swap_counts[(unsigned)fd % ENTRIES]++;
}

bool was_swapped(int fd, const struct identity *since)
{
    return swap_counts[fd % ENTRIES] != since->swaps;
}

static bool identify(int fd, struct identity *identity, uint64_t *size)
{
    unsigned swaps = swap_counts[fd % ENTRIES];
    struct statx status;
    unsigned wanted = STATX_TYPE | STATX_INO | STATX_CTIME | STATX_SIZE | WANT_UNIQUE_MOUNT_ID;
    /* It asks no daemon, and no other preloaded library gets to change the answer. */
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, wanted, &status) != 0 ||
        !S_ISREG(status.stx_mode) || status.stx_dev_major != 0 ||
        swaps != swap_counts[fd % ENTRIES])
        return false;
    *identity =
        (struct identity){status.stx_dev_minor, status.stx_mnt_id, status.stx_ino,
                          status.stx_ctime.tv_sec * NS_PER_S + status.stx_ctime.tv_nsec, swaps};
    *size = status.stx_size;
    return true;
}

static bool is_same(const struct identity *a, const struct identity *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

bool is_still(int fd, const struct identity *identity)
{
    struct identity now;
    uint64_t size;
    return identify(fd, &now, &size) && is_same(&now, identity);
}

bool describe(int fd, struct known_file *file)
{
    int flags = identify(fd, &file->identity, &file->size) ? fcntl(fd, F_GETFL) : -1;
    file->is_direct = flags & O_DIRECT;
    return flags >= 0 && (flags & (O_ACCMODE | O_PATH)) == O_RDONLY;
}

static bool are_alike(const struct known_file *a, const struct known_file *b)
{
    return is_same(&a->identity, &b->identity) && a->size == b->size &&
           a->is_direct == b->is_direct;
}

bool is_as_recalled(int fd, const struct known_file *file)
{
    struct known_file now;
    return describe(fd, &now) && are_alike(&now, file);
}

static struct entry *lock_entry(int fd)
{
    static void *_Atomic place;
    struct entry *entries = process_memory(&place, ENTRIES * sizeof(*entries));
    struct entry *entry = entries ? &entries[fd % ENTRIES] : NULL;
    return entry && !atomic_exchange(&entry->is_busy, true) ? entry : NULL;
}

static void remember(int fd, const struct known_file *file)
{
    struct entry *entry = lock_entry(fd);
    if (entry) {
        entry->file = *file;
        entry->is_busy = false;
    }
}

bool recall(int fd, struct known_file *file)
{
    struct entry *entry = lock_entry(fd);
    if (!entry)
        return false;
    *file = entry->file;
    entry->is_busy = false;
    return file->pass.daemon != 0;
}

static bool ask_for_pass(int fd, struct known_file *file)
{
    struct statfs volume;
    return fstatfs(fd, &volume) == 0 && volume.f_type == FUSE_SUPER_MAGIC &&
           ioctl(fd, LANE_GET_PASS, &file->pass) == 0 && file->pass.daemon != 0 &&
           file->pass.ino == file->identity.ino && is_still(fd, &file->identity);
}

enum pass_state pass_for(int fd, struct known_file *file)
{
    struct entry *entry = lock_entry(fd);
    if (!entry)
        return PASS_NOT_YET;
    bool is_known = are_alike(&entry->file, file);
    file->pass = is_known ? entry->file.pass : (struct lane_pass){0};
    entry->file = *file;
    entry->is_busy = false;
    if (!is_known)
        return PASS_NOT_YET;
    if (file->pass.daemon != 0)
        return PASS_HELD;
    if (!ask_for_pass(fd, file))
        return PASS_REFUSED;
    remember(fd, file);
    return PASS_HELD;
}

void pass_forget(int fd)
{
    remember(fd, &(struct known_file){0});
}
