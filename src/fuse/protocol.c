/* The parts of the FUSE protocol that libfuse 3.14 does not know, added as messages pass by. */
#include "base/sanitizers.h"
#include "fuse/attribute_cache.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/fuse.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Newer than Debian 12's headers. */
#define FLAG_OVER_IO_URING (UINT64_C(1) << 41)
#define FLAG_SYNCFS (UINT64_C(1) << 44)
#define OPCODE_STATX 52
#define MINOR_WITH_FUSEBLK_SYNCFS 45 /* Linux 6.18 */

struct statx_reply {
    uint64_t valid_s;
    uint32_t valid_ns;
    uint32_t unused[5];
    struct statx status;
};

#define FLAGS_TO_ADD                                                                               \
    (FUSE_PARALLEL_DIROPS | FUSE_HANDLE_KILLPRIV_V2 | FUSE_SETXATTR_EXT | FUSE_INIT_EXT |          \
     FLAG_SYNCFS)

/* Others drop a file's pages only before such a write, so a read can bring the old ones back. */
static bool kernel_keeps_uncached_writes_coherent(void)
{
    return !kernel_is_older_than("7.2") ||
           (kernel_is_older_than("6.13") && !kernel_is_older_than("6.12.122"));
}

static void note_offer(struct server *server, const struct fuse_init_in *offer)
{
    uint64_t wanted = FLAGS_TO_ADD;
    if (server->options->transport != TRANSPORT_DEV && !server->sched->ring_error &&
        ring_transport_is_possible(server))
        wanted |= FLAG_OVER_IO_URING;
    uint64_t offered = join_halves(offer->flags, offer->flags & FUSE_INIT_EXT ? offer->flags2 : 0);
    server->added_flags = wanted & offered;
    server->uses_ring = server->added_flags & FLAG_OVER_IO_URING;
    /* A kernel that owns the times does not move them for a write that bypasses its cache. */
    server->options->fs.client_has_uncached_files =
        kernel_keeps_uncached_writes_coherent() && !server->options->fs.client_owns_times;
    server->options->fs.client_forwards_syncs =
        server->is_fuseblk && offer->minor >= MINOR_WITH_FUSEBLK_SYNCFS;
}

static void add_flags(const struct server *server, struct fuse_init_out *reply)
{
    reply->flags |= (uint32_t)server->added_flags;
    reply->flags2 |= server->added_flags >> 32;
}

/* Moves the headers up over the two fields that libfuse does not expect. */
static void shorten_setxattr(uint8_t **message, size_t *bytes)
{
    size_t extra = sizeof(struct fuse_setxattr_in) - FUSE_COMPAT_SETXATTR_IN_SIZE;
    ((struct fuse_in_header *)*message)->len -= extra;
    memmove(*message + extra, *message,
            sizeof(struct fuse_in_header) + FUSE_COMPAT_SETXATTR_IN_SIZE);
    *message += extra;
    *bytes -= extra;
}

/* Requests are short and cannot be undone. ENOSYS tells the kernel to send no more interrupts. */
static void decline_interrupts(const struct request *request)
{
    struct fuse_out_header reply = {
        .len = sizeof(reply), .error = -ENOSYS, .unique = request->unique};
    writev(request->endpoint->fuse_fd, &(struct iovec){&reply, sizeof(reply)}, 1);
}

static struct statx_timestamp statx_time(struct timespec time)
{
    return (struct statx_timestamp){.tv_sec = time.tv_sec, .tv_nsec = time.tv_nsec};
}

static struct statx statx_of(struct server *server, struct inode *inode)
{
    struct stat plain = attributes_show(server, inode);
    struct timespec birth = fs_birth_time(inode);
    bool has_birth = birth.tv_nsec != UTIME_OMIT;
    return (struct statx){
        .stx_mask = STATX_BASIC_STATS | (has_birth ? STATX_BTIME : 0),
        .stx_blksize = plain.st_blksize,
        .stx_nlink = plain.st_nlink,
        .stx_uid = plain.st_uid,
        .stx_gid = plain.st_gid,
        .stx_mode = plain.st_mode,
        .stx_ino = plain.st_ino,
        .stx_size = plain.st_size,
        .stx_blocks = plain.st_blocks,
        .stx_atime = statx_time(plain.st_atim),
        .stx_btime = statx_time(has_birth ? birth : (struct timespec){0}),
        .stx_ctime = statx_time(plain.st_ctim),
        .stx_mtime = statx_time(plain.st_mtim),
        .stx_rdev_major = major(plain.st_rdev),
        .stx_rdev_minor = minor(plain.st_rdev),
    };
}

/* The kernel sends this in place of GETATTR when a program asks for the birth time. */
static void answer_statx(struct server *server, const struct request *request)
{
    struct statx_reply reply = {.status = statx_of(server, request->inode)};
    /* The option has no upper limit. */
    double valid_s = server->options->attr_timeout_s;
    if (valid_s > UINT32_MAX)
        valid_s = UINT32_MAX;
    reply.valid_s = (uint64_t)valid_s;
    reply.valid_ns = (uint32_t)((valid_s - (double)reply.valid_s) * NS_PER_S);
    struct fuse_out_header header = {sizeof(header) + sizeof(reply), 0, request->unique};
    struct iovec pieces[] = {{&header, sizeof(header)}, {&reply, sizeof(reply)}};
    PROTOCOL_IO.writev(request->endpoint->fuse_fd, pieces, ARRAY_LEN(pieces), server);
}

void protocol_answer(struct server *server, int error)
{
    struct fuse_out_header header = {sizeof(header), error, current_request()->unique};
    PROTOCOL_IO.writev(current_request()->endpoint->fuse_fd,
                       &(struct iovec){&header, sizeof(header)}, 1, server);
}

/*
 * The busiest requests have an open file, and so skip the inode table. Some others have no reply.
 */
static bool needs_inode(const struct server *server, const struct fuse_in_header *header)
{
    switch (header->opcode) {
    case FUSE_READ:
    case FUSE_WRITE:
    case FUSE_FSYNC:
        return server->has_unseen_opens;
    case FUSE_LOOKUP:
        /* That is how the kernel asks for an inode that it has forgotten. */
        return strcmp((const char *)(header + 1), ".") != 0;
    case FUSE_FORGET:
    case FUSE_NOTIFY_REPLY:
        return false;
    default:
        return header->nodeid != 0;
    }
}

bool protocol_prepare(struct server *server, uint8_t **message, size_t *bytes,
                      struct request *request)
{
    struct fuse_in_header *header = (struct fuse_in_header *)*message;
    void *body = header + 1;
    request->unique = header->unique;
    request->opcode = header->opcode;
    request->thread = header->pid;
    request->node = header->nodeid;
    if (needs_inode(server, header) && !(request->inode = server_inode(server, header->nodeid))) {
        protocol_answer(server, -ESTALE);
        return false;
    }
    bool kernel_says = server->added_flags & FUSE_HANDLE_KILLPRIV_V2;
    switch (header->opcode) {
    case FUSE_INIT:
        note_offer(server, body);
        break;
    case FUSE_INTERRUPT:
        decline_interrupts(request);
        return false;
    case OPCODE_STATX:
        answer_statx(server, request);
        return false;
    case FUSE_SYNCFS:
        protocol_answer(server, server_sync(server));
        return false;
    case FUSE_NOTIFY_REPLY:
        peek_take_answer(server, *message);
        /* The kernel wants no reply, but only a reply gives a ring's entry back. */
        if (request->entry)
            protocol_answer(server, 0);
        return false;
    case FUSE_DESTROY:
        server_hold_unmount(server);
        return false;
    case FUSE_TMPFILE:
        request->is_tmpfile = true;
        header->opcode = FUSE_CREATE;
        break;
    case FUSE_WRITE:
        request->drops_setid =
            ((struct fuse_write_in *)body)->write_flags & FUSE_WRITE_KILL_SUIDGID;
        break;
    case FUSE_SETATTR:
        request->drops_setid = ((struct fuse_setattr_in *)body)->valid & FATTR_KILL_SUIDGID;
        break;
    case FUSE_FALLOCATE:
    case FUSE_COPY_FILE_RANGE:
        /* The kernel leaves set-id bits to us here too, but has no flag for that. */
        request->drops_setid = kernel_says && header->uid != 0;
        break;
    case FUSE_SETXATTR:
        if (server->added_flags & FUSE_SETXATTR_EXT) {
            request->drops_setid =
                ((struct fuse_setxattr_in *)body)->setxattr_flags & FUSE_SETXATTR_ACL_KILL_SGID;
            shorten_setxattr(message, bytes);
        }
        break;
    default:
        break;
    }
    /* Root too loses those bits by a change of owner, but by nothing else. */
    if (server->options->owners.fakes_root)
        request->drops_setid &= header->opcode == FUSE_SETATTR &&
                                (((struct fuse_setattr_in *)body)->valid & (FATTR_UID | FATTR_GID));
    return true;
}

pid_t protocol_sender(const uint8_t *message)
{
    return (pid_t)((const struct fuse_in_header *)message)->pid;
}

bool protocol_begins_change(const uint8_t *message)
{
    const struct fuse_in_header *header = (const struct fuse_in_header *)message;
    switch (header->opcode) {
    case FUSE_CREATE:
    case FUSE_TMPFILE:
    case FUSE_MKNOD:
    case FUSE_MKDIR:
    case FUSE_SYMLINK:
    case FUSE_LINK:
    case FUSE_RENAME:
    case FUSE_RENAME2:
    case FUSE_UNLINK:
    case FUSE_RMDIR:
    case FUSE_SETATTR:
    case FUSE_SETXATTR:
    case FUSE_REMOVEXATTR:
    case FUSE_WRITE:
    case FUSE_FALLOCATE:
        return true;
    case FUSE_OPEN:
        return (((const struct fuse_open_in *)(header + 1))->flags & O_ACCMODE) != O_RDONLY;
    case FUSE_IOCTL: {
        uint32_t command = ((const struct fuse_ioctl_in *)(header + 1))->cmd;
        return command == FS_IOC_SETFLAGS || command == FS_IOC_FSSETXATTR || command == FITRIM;
    }
    default:
        return false;
    }
}

size_t protocol_reply_bytes(const uint8_t *message)
{
    const struct fuse_in_header *header = (const struct fuse_in_header *)message;
    bool reads = header->opcode == FUSE_READ || header->opcode == FUSE_READDIR ||
                 header->opcode == FUSE_READDIRPLUS;
    return reads ? ((const struct fuse_read_in *)(header + 1))->size : 0;
}

bool protocol_is_direct_write(const uint8_t *message)
{
    const struct fuse_in_header *header = (const struct fuse_in_header *)message;
    return header->opcode == FUSE_WRITE &&
           (((const struct fuse_write_in *)(header + 1))->flags & O_DIRECT);
}

static ssize_t send_message(int fd, struct iovec *pieces, int count, void *context)
{
    const struct fuse_out_header *header = pieces[0].iov_base;
    struct request *request = fiber_self() ? current_request() : NULL;
    bool is_reply = request && header->unique == request->unique;
    /* The other sessions only have to hear of INIT. */
    if (is_reply && request->opcode == FUSE_INIT && request->endpoint->worker->index > 0)
        return header->len;
    if (is_reply && request->opcode == FUSE_INIT && count == 2 &&
        pieces[1].iov_len >= sizeof(struct fuse_init_out))
        add_flags(context, pieces[1].iov_base);
    TSAN_RELEASE(context);
    if (!is_reply || !request->entry)
        return writev(fd, pieces, count);
    ring_transport_reply(request->entry, pieces, count);
    return header->len;
}

/* libfuse insists on a read function, though only our transports read. */
static ssize_t receive_message(int fd, void *buffer, size_t bytes, void *context UNUSED)
{
    return read(fd, buffer, bytes);
}

const struct fuse_custom_io PROTOCOL_IO = {.writev = send_message, .read = receive_message};
