/*
 * The tokens that this process holds. A descriptor's number only says where to look: a token is
 * used for the file that it was issued for and no other, however descriptors were closed and
 * reused.
 */
#include "client.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

/* Newer than Debian 12's headers. Older kernels give a number that they reuse. */
#define WANT_UNIQUE_MOUNT_ID 0x4000U

enum {
    ENTRIES = 1024
};

/*
 * A known file, with no token until the second read that could use one. It has a checksum in place
 * of a lock, which a signal handler that jumps would leave held. A torn one is as good as none.
 */
struct entry {
    _Atomic uint64_t words[sizeof(struct known_file) / sizeof(uint64_t)];
    _Atomic uint64_t checksum;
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
        !S_ISREG(status.stx_mode) || swaps != swap_counts[fd % ENTRIES])
        return false;
    *identity = (struct identity){
        makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_mnt_id, status.stx_ino,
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

static struct entry *entry_of(int fd)
{
    static void *_Atomic place;
    struct entry *entries = process_memory(&place, ENTRIES * sizeof(*entries));
    return entries ? &entries[fd % ENTRIES] : NULL;
}

static uint64_t mix(uint64_t checksum, uint64_t word)
{
    checksum = (checksum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return checksum ^ checksum >> 32;
}

static void remember(int fd, const struct known_file *file)
{
    struct entry *entry = entry_of(fd);
    if (!entry)
        return;
    uint64_t words[ARRAY_LEN(entry->words)];
    memcpy(words, file, sizeof(*file));
    uint64_t checksum = 0;
    for (size_t i = 0; i < ARRAY_LEN(words); i++) {
        atomic_store_explicit(&entry->words[i], words[i], memory_order_relaxed);
        checksum = mix(checksum, words[i]);
    }
    atomic_store_explicit(&entry->checksum, checksum, memory_order_relaxed);
}

static bool look_up(int fd, struct known_file *file)
{
    struct entry *entry = entry_of(fd);
    if (!entry)
        return false;
    uint64_t words[ARRAY_LEN(entry->words)];
    uint64_t checksum = 0;
    for (size_t i = 0; i < ARRAY_LEN(words); i++) {
        words[i] = atomic_load_explicit(&entry->words[i], memory_order_relaxed);
        checksum = mix(checksum, words[i]);
    }
    memcpy(file, words, sizeof(*file));
    return checksum == atomic_load_explicit(&entry->checksum, memory_order_relaxed);
}

bool recall(int fd, struct known_file *file)
{
    return look_up(fd, file) && file->token.daemon != 0;
}

static bool ask_for_token(int fd, struct known_file *file)
{
    struct statfs volume;
    return fstatfs(fd, &volume) == 0 && volume.f_type == FUSE_SUPER_MAGIC &&
           ioctl(fd, LANE_GET_TOKEN, &file->token) == 0 && file->token.daemon != 0 &&
           file->token.ino == file->identity.ino && is_still(fd, &file->identity);
}

enum token_state token_for(int fd, struct known_file *file)
{
    struct known_file former;
    bool is_known = look_up(fd, &former) && are_alike(&former, file);
    file->token = is_known ? former.token : (struct lane_token){0};
    if (!is_known) {
        remember(fd, file);
        return TOKEN_NOT_YET;
    }
    if (file->token.daemon != 0)
        return TOKEN_HELD;
    if (!ask_for_token(fd, file))
        return TOKEN_REFUSED;
    remember(fd, file);
    return TOKEN_HELD;
}

void token_forget(int fd)
{
    remember(fd, &(struct known_file){0});
}
