/*
 * The tickets that this process holds. A descriptor's number only says where to look: a ticket is
 * used for the file that it was issued for and no other, however descriptors were closed and
 * reused.
 */
#include "client.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Newer than Debian 12's headers. Older kernels give a number that they reuse. */
#define WANT_UNIQUE_MOUNT_ID 0x4000U

enum {
    ENTRIES = 4096
};

/*
 * A known file. It has a checksum in place of a lock, which a signal handler that jumps would leave
 * held. A torn one is as good as none.
 */
struct entry {
    _Atomic uint64_t words[sizeof(struct known_file) / sizeof(uint64_t)];
    _Atomic uint64_t checksum; /* 0 if there is no file */
};

static struct entry entries[ENTRIES];

static bool identify(int fd, struct identity *identity)
{
    struct statx status;
    unsigned wanted = STATX_TYPE | STATX_INO | STATX_CTIME | STATX_SIZE | WANT_UNIQUE_MOUNT_ID;
    /* It asks no daemon, and no other preloaded library gets to change the answer. */
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, wanted, &status) != 0 ||
        !S_ISREG(status.stx_mode))
        return false;
    *identity = (struct identity){
        makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_mnt_id, status.stx_ino,
        status.stx_ctime.tv_sec * NS_PER_S + status.stx_ctime.tv_nsec, status.stx_size};
    return true;
}

static bool are_alike(const struct known_file *a, const struct known_file *b)
{
    return memcmp(&a->identity, &b->identity, sizeof(a->identity)) == 0 &&
           a->is_direct == b->is_direct;
}

bool is_read_only(int fd, struct known_file *file)
{
    int flags = fcntl(fd, F_GETFL);
    file->is_direct = flags & O_DIRECT;
    return flags >= 0 && (flags & (O_ACCMODE | O_PATH)) == O_RDONLY;
}

bool is_as_recalled(int fd, const struct known_file *file)
{
    struct known_file now;
    return is_read_only(fd, &now) && identify(fd, &now.identity) && are_alike(&now, file);
}

static uint64_t mix(uint64_t checksum, uint64_t word)
{
    checksum = (checksum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return checksum ^ checksum >> 32;
}

static void remember(int fd, const struct known_file *file)
{
    struct entry *entry = &entries[fd % ENTRIES];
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
    struct entry *entry = &entries[fd % ENTRIES];
    uint64_t expected = atomic_load_explicit(&entry->checksum, memory_order_relaxed);
    uint64_t words[ARRAY_LEN(entry->words)];
    uint64_t checksum = 0;
    for (size_t i = 0; expected != 0 && i < ARRAY_LEN(words); i++) {
        words[i] = atomic_load_explicit(&entry->words[i], memory_order_relaxed);
        checksum = mix(checksum, words[i]);
    }
    if (expected == 0 || checksum != expected)
        return false;
    memcpy(file, words, sizeof(*file));
    return true;
}

bool recall(int fd, struct known_file *file)
{
    return look_up(fd, file) && file->ticket.mount && ticket_is_valid(&file->ticket);
}

static enum ticket_state ask(int fd, struct known_file *file)
{
    struct statfs volume;
    struct lane_ticket issued = {0};
    if (fstatfs(fd, &volume) != 0 || volume.f_type != FUSE_SUPER_MAGIC)
        return TICKET_REFUSED;
    if (ioctl(fd, LANE_GET_TICKET, &issued) != 0)
        return errno == EAGAIN ? TICKET_NOT_NOW : TICKET_REFUSED;
    if (!mounts_admit(&issued, &file->ticket))
        return TICKET_REFUSED;
    /* Another file may have been behind the descriptor just then. */
    const struct lane_file *map = file->ticket.map;
    if (file->ticket.mount->maps->mount_device != file->identity.device ||
        map->ino != file->identity.ino || map->size != file->identity.size ||
        !ticket_is_valid(&file->ticket) || !is_as_recalled(fd, file))
        return TICKET_NOT_NOW;
    remember(fd, file);
    return TICKET_HELD;
}

enum ticket_state ticket_for(int fd, struct known_file *file)
{
    struct known_file former;
    file->ticket = (struct ticket){0};
    if (!identify(fd, &file->identity))
        return TICKET_REFUSED;
    if (look_up(fd, &former) && are_alike(&former, file))
        return ask(fd, file);
    remember(fd, file);
    return TICKET_NOT_NOW;
}

bool ticket_renew(int fd, struct known_file *file)
{
    return is_as_recalled(fd, file) && ask(fd, file) == TICKET_HELD;
}

void ticket_forget(int fd)
{
    struct entry *entry = &entries[fd % ENTRIES];
    if (entry->checksum != 0)
        entry->checksum = 0;
}
