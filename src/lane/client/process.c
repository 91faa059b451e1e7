/* Using memory safely in another's program. */
#include "client.h"

#include <sys/mman.h>

void *process_memory(void *_Atomic *place, size_t bytes)
{
    void *known = *place;
    if (known)
        return known;
    void *made = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED)
        return NULL;
    /* Unlike pthread_atfork(), this also covers a raw clone. */
    if (madvise(made, bytes, MADV_WIPEONFORK) == 0 &&
        atomic_compare_exchange_strong(place, &known, made))
        return made;
    munmap(made, bytes);
    return known;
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
