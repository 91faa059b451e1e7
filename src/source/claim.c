#include "source/claim.h"

#include "base/log.h"
#include "base/sysfs.h"
#include "format/superblock.h"
#include "source/locate.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>
#include <unistd.h>

/* umount(8) returns before the daemon has let go, so a mount right behind it waits a little. */
#define CLAIM_PATIENCE_NS (2 * NS_PER_S)
#define STRAY_WRITE_PATIENCE_NS (30 * NS_PER_S)
/*
 * From FIRST_LOCKED_BYTE on, a byte stands for a sector of an image, and the descriptor that does
 * the I/O locks those of its volume. So many bytes further on the daemon locks them again as a
 * process, so that this lock ends with it whatever is in flight.
 */
#define LOCKED_SECTORS (FIRST_LOCKED_BYTE / 2)
#define LOCKED_SECTOR_BYTES 512

bool pause_before_retry(uint64_t deadline_ns)
{
    if (monotonic_ns() >= deadline_ns)
        return false;
    fiber_sleep(5 * NS_PER_MS);
    return true;
}

int descriptor_named_by(const char *path)
{
    static const char *const folders[] = {"/proc/self/fd/", "/dev/fd/"};
    for (size_t i = 0; i < ARRAY_LEN(folders); i++) {
        if (strncmp(path, folders[i], strlen(folders[i])) != 0)
            continue;
        const char *digits = path + strlen(folders[i]);
        size_t count = strspn(digits, "0123456789");
        return count > 0 && count < 10 && !digits[count] ? (int)strtol(digits, NULL, 10) : -1;
    }
    return -1;
}

int open_source(const char *path, int flags)
{
    int fd = open(path, flags | O_CLOEXEC);
    if (fd >= 0)
        return fd;
    int err = -errno;
    int given = descriptor_named_by(path);
    int access = given < 0 ? -1 : fcntl(given, F_GETFL) & O_ACCMODE;
    bool serves = !(flags & ~O_ACCMODE) && (access == O_RDWR || access == flags);
    return serves && (fd = fcntl(given, F_DUPFD_CLOEXEC, 0)) >= 0 ? fd : err;
}

static uint64_t claim_deadline(const struct device *device)
{
    return device->only_looks ? 0 : monotonic_ns() + CLAIM_PATIENCE_NS;
}

/* True if a mount would fail, but the caller only wants to know. */
static bool excuses(struct device *device, int error)
{
    bool is_excused = error == -EBUSY && device->only_looks;
    device->is_in_use |= is_excused;
    return is_excused;
}

int log_open_failure(const struct device *device, const char *path, int error)
{
    const char *remedy = "check the path";
    if (error == -EBUSY)
        return log_failure(error, "%s is already mounted or in use; unmount it first", path);
    if (error == -EACCES || error == -EPERM || error == -EROFS)
        remedy = device->read_only ? "run as a user who may read it"
                                   : "run as a user who may write to it, or mount with -o ro";
    return log_failure(error, "cannot open %s: %s; %s", path, strerror(-error), remedy);
}

static void keep(struct device *device, int fd)
{
    if (device->claim_count < MAX_CLAIMS)
        device->claim_fds[device->claim_count++] = fd;
    else
        close(fd);
}

/* O_EXCL on a block device keeps out mount, mke2fs and e2fsck. */
static int open_exclusive(struct device *device, const char *path)
{
    uint64_t deadline_ns = claim_deadline(device);
    for (;;) {
        int fd = open_source(path, O_RDONLY | O_EXCL);
        if (excuses(device, fd))
            fd = open_source(path, O_RDONLY);
        if (fd >= 0) {
            keep(device, fd);
            return 0;
        }
        if (fd != -EBUSY || !pause_before_retry(deadline_ns))
            return fd;
    }
}

static bool is_on_network(int fd)
{
    struct statfs host;
    uint32_t type = fstatfs(fd, &host) == 0 ? host.f_type : 0;
    return type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC;
}

static struct flock byte_lock(short type, off_t position)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = position, .l_len = 1};
}

static bool meets_lock(int fd, struct flock lock)
{
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static struct flock lock_on_all_sectors(short type)
{
    return (struct flock){.l_type = type, .l_start = FIRST_LOCKED_BYTE, .l_len = LOCKED_SECTORS};
}

static bool has_stray_writes(int fd, struct flock sectors)
{
    struct flock life = {
        .l_type = F_WRLCK, .l_start = sectors.l_start + LOCKED_SECTORS, .l_len = sectors.l_len};
    return meets_lock(fd, sectors) && !meets_lock(fd, life);
}

/* Callers such as Apptainer lock the whole image while we serve it. */
static bool is_another_kind_of_lock(int fd, struct flock wanted)
{
    return fcntl(fd, F_OFD_GETLK, &wanted) == 0 && wanted.l_type != F_UNLCK &&
           wanted.l_start < FIRST_LOCKED_BYTE;
}

/* With `spares_writers`, it also waits for those who write to a part of the image. */
static bool try_lock_file(int fd, int kind, bool spares_writers)
{
    struct flock all = lock_on_all_sectors(F_RDLCK);
    /* Any other error means a filesystem without locks, which is no reason to refuse. */
    return (flock(fd, kind | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
           !(spares_writers && meets_lock(fd, all) && !is_another_kind_of_lock(fd, all));
}

static int lock_file(struct device *device, int fd, int kind)
{
    /*
     * On a network filesystem flock() is a range lock, and would meet our caller's. The lock on the
     * volume's sectors serves.
     */
    if (is_on_network(fd))
        return 0;
    uint64_t deadline_ns = claim_deadline(device);
    uint64_t stray_deadline_ns = device->only_looks ? 0 : monotonic_ns() + STRAY_WRITE_PATIENCE_NS;
    while (!try_lock_file(fd, kind, !device->is_image))
        if (!pause_before_retry(has_stray_writes(fd, lock_on_all_sectors(F_WRLCK))
                                    ? stray_deadline_ns
                                    : deadline_ns))
            return excuses(device, -EBUSY) ? 0 : -EBUSY;
    return 0;
}

static int claim_loop_device(void *context, const char *loop_path)
{
    struct device *device = context;
    int err = open_exclusive(device, loop_path);
    if (err && excuses(device, -EBUSY))
        return 0;
    if (err)
        log_line("%s is already mounted or in use through %s; unmount and detach that first",
                 device->path, loop_path);
    return err ? -EBUSY : 0;
}

int claim_image(struct device *device)
{
    /* Not a new open file description, which would rule out a lease. */
    int fd = fcntl(device->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return log_open_failure(device, device->path, -errno);
    keep(device, fd);
    int err = lock_file(device, fd, LOCK_SH);
    if (err)
        return log_open_failure(device, device->path, err);
    struct stat image;
    if (fstat(fd, &image) != 0)
        return log_open_failure(device, device->path, -errno);
    return sysfs_each_loop_on(&image, claim_loop_device, device);
}

int claim_block_device(struct device *device, const char *path)
{
    int err = open_exclusive(device, path);
    if (err)
        return log_open_failure(device, path, err);
    device->block_path = must_strdup(path);
    char image[PATH_MAX];
    int image_fd =
        sysfs_loop_backing_file(device->claim_fds[0], image) ? open_source(image, O_RDONLY) : -1;
    if (image_fd < 0)
        return 0;
    keep(device, image_fd);
    /* Shared, because other loop devices may serve other partitions of the same image. */
    err = lock_file(device, image_fd, LOCK_SH);
    return err ? log_open_failure(device, image, err) : 0;
}

bool claim_hand_over(struct device *device)
{
    int fd = open_source(device->block_path, O_RDONLY);
    if (fd < 0)
        return false;
    close(device->claim_fds[0]);
    device->claim_fds[0] = fd;
    return true;
}

int claim_take_back(struct device *device)
{
    int err = open_exclusive(device, device->block_path);
    return err ? log_open_failure(device, device->block_path, err) : 0;
}

/* Not BLKFLSBUF, which would wait for an unmount that waits for us. */
void claim_refresh_readers(struct device *device)
{
    if (device->nvme)
        posix_fadvise(device->claim_fds[0], 0, 0, POSIX_FADV_DONTNEED);
}

/* offset= does not say where the volume ends. */
static uint64_t volume_bytes(const struct device *device)
{
    struct ext2_super_block super;
    struct geometry geometry;
    peek_at(device, device->start_bytes + SUPERBLOCK_AT, &super, sizeof(super));
    bool is_known =
        !device->partition && !device->superblock_at && !superblock_parse(&super, &geometry);
    return min_u64(device->size_bytes,
                   is_known ? geometry.block_count << geometry.block_shift : UINT64_MAX);
}

/* On a drive, one byte for each partition, since they share a namespace's node. */
static struct flock volume_lock(const struct device *device, short type)
{
    if (!device->is_image)
        return byte_lock(type, FIRST_LOCKED_BYTE + device->nvme_first_lba);
    struct flock lock =
        byte_lock(type, FIRST_LOCKED_BYTE + device->start_bytes / LOCKED_SECTOR_BYTES);
    lock.l_len = (off_t)max_u64(device->claimed_bytes / LOCKED_SECTOR_BYTES, 1);
    return lock;
}

/* False if another has it. */
static bool lock_volume(const struct device *device, int fd, short type)
{
    struct flock lock = volume_lock(device, type);
    return fcntl(fd, F_OFD_SETLK, &lock) == 0 || errno != EAGAIN ||
           is_another_kind_of_lock(fd, lock);
}

/* A writer shares an image only if its volume is a part of it, and can be locked as such. */
static int image_lock_for_writer(const struct device *device, int fd)
{
    struct flock lock = volume_lock(device, F_WRLCK);
    bool can_lock_part = fcntl(fd, F_OFD_GETLK, &lock) == 0 &&
                         (lock.l_type == F_UNLCK || lock.l_start >= FIRST_LOCKED_BYTE);
    return device->start_bytes > 0 && can_lock_part ? LOCK_SH : LOCK_EX;
}

/* Closing any descriptor of the image undoes this. */
static void show_that_daemon_lives(const struct device *device)
{
    struct flock lock = volume_lock(device, F_RDLCK);
    lock.l_start += LOCKED_SECTORS;
    if (device->is_image)
        fcntl(device->fd, F_SETLK, &lock);
}

/* Passthrough would overtake writes that the block layer still holds for a drive without a path. */
static bool has_stray_block_writes(const struct device *device)
{
    struct flock lock = byte_lock(F_RDLCK, FIRST_LOCKED_BYTE);
    return device->nvme && fcntl(device->claim_fds[0], F_OFD_GETLK, &lock) == 0 &&
           lock.l_type != F_UNLCK && lock.l_start == FIRST_LOCKED_BYTE;
}

static int wait_for_volume(struct device *device)
{
    short type = device->read_only ? F_RDLCK : F_WRLCK;
    uint64_t deadline_ns = claim_deadline(device);
    uint64_t stray_deadline_ns =
        is_on_network(device->fd) ? deadline_ns : monotonic_ns() + STRAY_WRITE_PATIENCE_NS;
    while (has_stray_block_writes(device) || !lock_volume(device, device->fd, type)) {
        bool is_stray =
            !device->is_image || has_stray_writes(device->fd, volume_lock(device, type));
        if (!pause_before_retry(is_stray ? stray_deadline_ns : deadline_ns))
            return -EBUSY;
    }
    show_that_daemon_lives(device);
    return 0;
}

int claim_volume(struct device *device)
{
    device->claimed_bytes = volume_bytes(device);
    struct flock wanted = volume_lock(device, device->read_only ? F_RDLCK : F_WRLCK);
    int err = device->only_looks ? 0 : wait_for_volume(device);
    if (device->only_looks && device->is_image && !is_another_kind_of_lock(device->fd, wanted))
        device->is_in_use |= meets_lock(device->fd, wanted);
    if (!err && device->is_image && !device->read_only)
        err = lock_file(device, device->fd, image_lock_for_writer(device, device->fd));
    return err ? log_open_failure(device, device->path, err) : 0;
}

/* Those filesystems take direct I/O at any alignment, so nothing else need change. */
void claim_bypass_network_cache(struct device *device)
{
    for (; device; device = device->log_device)
        if (device->is_image && is_on_network(device->fd))
            fcntl(device->fd, F_SETFL, fcntl(device->fd, F_GETFL) | O_DIRECT);
}

/* Linux gives -1 as the owner of an open file's lock. */
static bool has_process_lock(int fd)
{
    struct flock lock = {.l_type = F_WRLCK, .l_len = FIRST_LOCKED_BYTE};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && lock.l_pid != -1;
}

bool claim_meets_process_lock(const struct device *device)
{
    return has_process_lock(device->claim_fds[0]) || (device->nvme && has_process_lock(device->fd));
}

static bool holds_device_of(const struct device *device, int node_fd)
{
    struct stat node;
    struct stat held;
    for (unsigned i = 1; i < device->claim_count && fstat(node_fd, &node) == 0; i++)
        if (fstat(device->claim_fds[i], &held) == 0 && held.st_rdev == node.st_rdev)
            return true;
    return false;
}

/* Those that were attached to the image since it was claimed. */
static int claim_new_loop_devices(struct device *device)
{
    uint64_t deadline_ns = claim_deadline(device);
    for (unsigned index = 0;; index++) {
        int node_fd = device->opener->open_loop(device->fd, index, O_PATH);
        if (node_fd < 0)
            return node_fd == -ENOENT ? 0 : node_fd;
        bool is_held = holds_device_of(device, node_fd);
        close(node_fd);
        if (is_held)
            continue;
        int fd;
        while ((fd = device->opener->open_loop(device->fd, index, O_RDONLY | O_EXCL)) < 0)
            if (fd != -EBUSY || !pause_before_retry(deadline_ns))
                return fd;
        keep(device, fd);
    }
}

/*
 * Our own shared locks would stand in the way, so each is given up just before its exclusive twin
 * is tried. The other one keeps writers out meanwhile.
 */
static bool try_to_move_locks(const struct device *device, int fd)
{
    bool uses_flock = device->is_image && !is_on_network(fd);
    if (uses_flock)
        flock(device->fd, LOCK_UN);
    if (!uses_flock || try_lock_file(fd, image_lock_for_writer(device, fd), false)) {
        lock_volume(device, device->fd, F_UNLCK);
        if (lock_volume(device, fd, F_WRLCK))
            return true;
        lock_volume(device, device->fd, F_RDLCK);
    }
    if (uses_flock) {
        flock(fd, LOCK_UN);
        flock(device->fd, LOCK_SH | LOCK_NB);
    }
    return false;
}

/* Under the same numbers, which other workers are using. The old ones would bar a lease. */
static void replace_descriptors(struct device *device, int fd)
{
    dup3(fd, device->fd, O_CLOEXEC);
    if (device->is_image)
        dup3(fd, device->claim_fds[0], O_CLOEXEC);
}

int claim_for_writing(struct device *device, int fd)
{
    int err = device->is_image ? claim_new_loop_devices(device) : 0;
    uint64_t deadline_ns = claim_deadline(device);
    while (!err && !try_to_move_locks(device, fd))
        err = pause_before_retry(deadline_ns) ? 0 : -EBUSY;
    if (!err)
        replace_descriptors(device, fd);
    close(fd);
    show_that_daemon_lives(device);
    return err;
}

static void lock_as_reader(const struct device *device, int fd)
{
    if (device->is_image && !is_on_network(fd))
        flock(fd, LOCK_SH | LOCK_NB);
    lock_volume(device, fd, F_RDLCK);
}

void claim_for_reading(struct device *device, int fd)
{
    /* The old locks first, so that the new ones can join them and no writer gets in between. */
    lock_as_reader(device, device->fd);
    if (fd < 0)
        return;
    lock_as_reader(device, fd);
    replace_descriptors(device, fd);
    close(fd);
    show_that_daemon_lives(device);
}
