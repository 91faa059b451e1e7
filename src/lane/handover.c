#include "lane/handover.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/mman.h>
#include <sys/stat.h>

static int send_descriptor(int sender_fd, uint64_t mailbox, int fd)
{
    struct sockaddr_un address;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {0};
    struct msghdr message = {
        .msg_name = &address,
        .msg_namelen = lane_mailbox_address(mailbox, &address),
        .msg_iov = &(struct iovec){"", 1},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof(control),
    };
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof(fd));
    return sendmsg(sender_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

static int map_and_send(struct handover *handover, struct lane_join *join, int memory_fd)
{
    struct stat status;
    /* A client that could shrink it would crash us. */
    if (ftruncate(memory_fd, sizeof(struct lane)) != 0 ||
        fcntl(memory_fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
        fstat(memory_fd, &status) != 0)
        return -errno;
    void *memory =
        mmap(NULL, sizeof(struct lane), PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    if (memory == MAP_FAILED)
        return -errno;
    handover->memory = memory;
    join->sender_uid = getuid();
    join->memory_ino = status.st_ino;
    /* It has no name, so nobody can send to it. */
    handover->sender_fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return handover->sender_fd < 0 ? -errno
                                   : send_descriptor(handover->sender_fd, join->mailbox, memory_fd);
}

int handover_begin(struct handover *handover, struct lane_join *join)
{
    *handover = (struct handover){.sender_fd = -1};
    int memory_fd = memfd_create("aiosfs-lane", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memory_fd < 0)
        return -errno;
    int err = map_and_send(handover, join, memory_fd);
    close(memory_fd);
    if (err)
        handover_end(handover);
    return err;
}

bool handover_is_pending(const struct handover *handover)
{
    int unread_bytes = 0;
    return ioctl(handover->sender_fd, SIOCOUTQ, &unread_bytes) == 0 && unread_bytes > 0;
}

void handover_end(struct handover *handover)
{
    if (handover->memory)
        munmap(handover->memory, sizeof(struct lane));
    if (handover->sender_fd >= 0)
        close(handover->sender_fd);
}
