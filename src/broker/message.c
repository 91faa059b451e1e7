#include "broker/internal.h"

#include <sys/socket.h>
#include <unistd.h>

union one_descriptor {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

bool message_send(int socket_fd, const void *message, size_t bytes, int fd)
{
    union one_descriptor control = {.bytes = {0}};
    control.header = (struct cmsghdr){CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    struct msghdr header = {
        .msg_iov = &(struct iovec){(void *)message, bytes},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = fd >= 0 ? sizeof(control) : 0,
    };
    return TEMP_FAILURE_RETRY(sendmsg(socket_fd, &header, MSG_NOSIGNAL)) == (ssize_t)bytes;
}

bool message_receive(int socket_fd, void *message, size_t bytes, int *fd)
{
    union one_descriptor control = {.bytes = {0}};
    struct msghdr header = {
        .msg_iov = &(struct iovec){message, bytes},
        .msg_iovlen = 1,
        .msg_control = &control,
        /* Without the padding, which has room for a second. */
        .msg_controllen = CMSG_LEN(sizeof(*fd)),
    };
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket_fd, &header, MSG_CMSG_CLOEXEC));
    *fd = -1;
    if (received == (ssize_t)bytes && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, CMSG_DATA(&control.header), sizeof(*fd));
    return received == (ssize_t)bytes;
}

void result_send(int socket_fd, int result, bool is_descriptor)
{
    int given_fd = is_descriptor && result >= 0 ? result : -1;
    /* A descriptor is lost on its way if the daemon has too many open, and this is then left. */
    int reply = given_fd >= 0 ? -EMFILE : result;
    message_send(socket_fd, &reply, sizeof(reply), given_fd);
    close(given_fd);
}

int result_receive(int socket_fd)
{
    int reply;
    int given_fd;
    if (!message_receive(socket_fd, &reply, sizeof(reply), &given_fd))
        return -ECHILD;
    return given_fd >= 0 ? given_fd : reply;
}
