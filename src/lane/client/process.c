/* Behaving well in another's program: its signals and its memory. */
#include "client.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void shield_raise(struct shield *shield)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &shield->mask);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &shield->cancel_state);
}

void shield_lower(const struct shield *shield)
{
    pthread_setcancelstate(shield->cancel_state, NULL);
    pthread_sigmask(SIG_SETMASK, &shield->mask, NULL);
}

bool copy_checked(void *to, const void *from, size_t bytes)
{
    struct iovec target = {to, bytes};
    struct iovec source = {(void *)from, bytes};
    return process_vm_readv(gettid(), &target, 1, &source, 1, 0) == (ssize_t)bytes;
}

bool are_writable(const struct iovec *vectors, int count)
{
    for (int i = 0; i < count; i++) {
        size_t skew = (uintptr_t)vectors[i].iov_base % getpagesize();
        if (vectors[i].iov_len > 0 && madvise((char *)vectors[i].iov_base - skew,
                                              skew + vectors[i].iov_len, MADV_POPULATE_WRITE) != 0)
            return false;
    }
    return true;
}

void close_own(int fd)
{
    syscall(SYS_close, fd);
}
