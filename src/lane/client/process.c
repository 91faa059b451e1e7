/* Behaving well in another's program: its signals, its forks and its memory. */
#include "client.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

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

bool forks_hold_off(void)
{
    return pthread_rwlock_tryrdlock(&fork_lock) == 0;
}

void forks_allow(void)
{
    pthread_rwlock_unlock(&fork_lock);
}

static void before_fork(void)
{
    pthread_rwlock_wrlock(&fork_lock);
}

void wait_for_own_descriptors(void)
{
    struct shield shield;
    shield_raise(&shield);
    if (pthread_rwlock_wrlock(&fork_lock) == 0)
        forks_allow();
    shield_lower(&shield);
}

static void in_child(void)
{
    fork_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

__attribute__((constructor)) static void follow_forks(void)
{
    pthread_atfork(before_fork, forks_allow, in_child);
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
