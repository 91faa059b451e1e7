/* Getting a new lane from the daemon behind a descriptor. */
#include "client.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>

/* Anyone may send to the mailbox. -1 unless the daemon's user sent this descriptor. */
static int receive_descriptor(int mailbox_fd, const struct lane_join *join)
{
    struct ucred sender = {0};
    int fd = -1;
    /* Exact, so that the kernel drops any second descriptor. */
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(sender)) + CMSG_LEN(sizeof(fd))];
    struct msghdr message = {
        .msg_iov = &(struct iovec){&(char){0}, 1},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof(control),
    };
    if (recvmsg(mailbox_fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0)
        return -1;
    bool is_from_daemon = false;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
        if (part->cmsg_type == SCM_RIGHTS) {
            memcpy(&fd, CMSG_DATA(part), sizeof(fd));
        } else if (part->cmsg_type == SCM_CREDENTIALS) {
            memcpy(&sender, CMSG_DATA(part), sizeof(sender));
            is_from_daemon = sender.uid == join->sender_uid;
        }
    }
    if (fd >= 0 && !is_from_daemon)
        close(fd);
    return is_from_daemon ? fd : -1;
}

static struct lane *map_lane(int memory_fd, const struct lane_join *join)
{
    struct stat status;
    int seals = fcntl(memory_fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(memory_fd, &status) != 0 ||
        status.st_ino != join->memory_ino || status.st_size != sizeof(struct lane))
        return NULL;
    void *memory =
        mmap(NULL, sizeof(struct lane), PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    /* A child may become another user, and must not see what its parent reads later. */
    if (madvise(memory, sizeof(struct lane), MADV_DONTFORK) == 0)
        return memory;
    munmap(memory, sizeof(struct lane));
    return NULL;
}

struct lane *lane_join(int fd, const struct identity *identity)
{
    struct lane_join join = {.version = LANE_VERSION};
    if (getrandom(&join.mailbox, sizeof(join.mailbox), GRND_NONBLOCK) != sizeof(join.mailbox))
        return NULL;
    int mailbox_fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (mailbox_fd < 0)
        return NULL;
    struct sockaddr_un address;
    socklen_t length = lane_mailbox_address(join.mailbox, &address);
    bool is_sent = setsockopt(mailbox_fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0 &&
                   bind(mailbox_fd, (struct sockaddr *)&address, length) == 0 &&
                   is_still(fd, identity) && ioctl(fd, LANE_JOIN, &join) == 0 &&
                   is_still(fd, identity);
    int memory_fd = is_sent ? receive_descriptor(mailbox_fd, &join) : -1;
    close(mailbox_fd);
    if (memory_fd < 0)
        return NULL;
    struct lane *lane = map_lane(memory_fd, &join);
    close(memory_fd);
    return lane;
}
