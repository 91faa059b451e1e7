/* Acts as Apptainer's preloaded library does: shifts pread64() and pwrite64() on one file. */
#undef _FORTIFY_SOURCE

#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MAX_FDS = 1024
};

static off64_t shifts[MAX_FDS];

int open64(const char *file, int oflag, ...)
{
    va_list rest;
    va_start(rest, oflag);
    int fd = (int)syscall(SYS_openat, AT_FDCWD, file, oflag, va_arg(rest, mode_t));
    va_end(rest);
    const char *wanted = getenv("OFFSETPRELOAD_FILE");
    const char *offset = getenv("OFFSETPRELOAD_OFFSET");
    if (fd >= 0 && fd < MAX_FDS)
        shifts[fd] = wanted && offset && strcmp(file, wanted) == 0 ? strtoll(offset, NULL, 10) : 0;
    return fd;
}

ssize_t pread64(int fd, void *buf, size_t nbytes, off64_t offset)
{
    return syscall(SYS_pread64, fd, buf, nbytes, offset + shifts[(unsigned)fd % MAX_FDS]);
}

ssize_t pwrite64(int fd, const void *buf, size_t n, off64_t offset)
{
    return syscall(SYS_pwrite64, fd, buf, n, offset + shifts[(unsigned)fd % MAX_FDS]);
}
