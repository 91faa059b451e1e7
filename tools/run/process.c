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

bool copy_checked(const struct iovec *to, int count, const void *from, size_t bytes)
{
    struct iovec source = {(void *)from, bytes};
    return process_vm_readv(gettid(), to, count, &source, 1, 0) == (ssize_t)bytes;
}
