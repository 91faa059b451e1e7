/* The C library's functions that we stand in for, as the program sees them. */
/* With these, the headers would rename or define the functions that we define. */
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE

#include "source.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define ALIAS_OF(name) __attribute__((visibility("default"), alias(#name)))

_Static_assert(sizeof(off_t) == sizeof(off64_t), "the 64-bit forms are taken to be the same");

static struct {
    __typeof__(close) *close;
    __typeof__(fcntl) *fcntl;
    __typeof__(lockf) *lockf;
    __typeof__(lseek) *lseek;
    __typeof__(setuid) *setuid;
    __typeof__(seteuid) *seteuid;
    __typeof__(setreuid) *setreuid;
    __typeof__(setresuid) *setresuid;
    __typeof__(read) *read;
    __typeof__(pread) *pread;
    __typeof__(readv) *readv;
    __typeof__(preadv) *preadv;
    __typeof__(preadv2) *preadv2;
} next;

/* dlsym() is not safe in a signal handler, so this runs early; but another constructor may read. */
__attribute__((constructor)) static void find_next(void)
{
    next.close = dlsym(RTLD_NEXT, "close");
    next.fcntl = dlsym(RTLD_NEXT, "fcntl64");
    next.lockf = dlsym(RTLD_NEXT, "lockf64");
    next.lseek = dlsym(RTLD_NEXT, "lseek64");
    next.setuid = dlsym(RTLD_NEXT, "setuid");
    next.seteuid = dlsym(RTLD_NEXT, "seteuid");
    next.setreuid = dlsym(RTLD_NEXT, "setreuid");
    next.setresuid = dlsym(RTLD_NEXT, "setresuid");
    next.read = dlsym(RTLD_NEXT, "read");
    next.pread = dlsym(RTLD_NEXT, "pread64");
    next.readv = dlsym(RTLD_NEXT, "readv");
    next.preadv = dlsym(RTLD_NEXT, "preadv64");
    next.preadv2 = dlsym(RTLD_NEXT, "preadv64v2");
}

static void make_ready(void)
{
    if (!next.preadv2)
        find_next();
}

static ssize_t offer(struct call call, bool is_valid)
{
    make_ready();
    return !is_valid || call.fd < 0 || is_resting(call.fd) ? NOT_TAKEN : try_lane(call);
}

/* A program that gives up its rights must not keep what we opened with them. */
static int after_new_user(int result)
{
    int error = errno;
    struct shield shield;
    shield_raise(&shield);
    mounts_forget();
    hold_release_all();
    shield_lower(&shield);
    errno = error;
    return result;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */

EXPORT ssize_t read(int fd, void *buffer, size_t bytes)
{
    struct iovec vector = {buffer, bytes};
    ssize_t result = offer((struct call){fd, &vector, 1, AT_POSITION, true}, true);
    return result == NOT_TAKEN ? next.read(fd, buffer, bytes) : result;
}

EXPORT ssize_t pread(int fd, void *buffer, size_t bytes, off_t offset)
{
    struct iovec vector = {buffer, bytes};
    ssize_t result = offer((struct call){fd, &vector, 1, offset, true}, offset >= 0);
    return result == NOT_TAKEN ? next.pread(fd, buffer, bytes, offset) : result;
}

EXPORT ssize_t readv(int fd, const struct iovec *vectors, int count)
{
    ssize_t result = offer((struct call){fd, vectors, count, AT_POSITION, false}, true);
    return result == NOT_TAKEN ? next.readv(fd, vectors, count) : result;
}

EXPORT ssize_t preadv(int fd, const struct iovec *vectors, int count, off_t offset)
{
    ssize_t result = offer((struct call){fd, vectors, count, offset, false}, offset >= 0);
    return result == NOT_TAKEN ? next.preadv(fd, vectors, count, offset) : result;
}

EXPORT ssize_t preadv2(int fd, const struct iovec *vectors, int count, off_t offset, int flags)
{
    ssize_t result =
        offer((struct call){fd, vectors, count, offset, false}, offset >= AT_POSITION && !flags);
    return result == NOT_TAKEN ? next.preadv2(fd, vectors, count, offset, flags) : result;
}

EXPORT off_t lseek(int fd, off_t offset, int whence)
{
    make_ready();
    off_t position = next.lseek(fd, offset, whence);
    if (whence == SEEK_SET)
        note_seek(fd, position);
    return position;
}

EXPORT int close(int fd)
{
    make_ready();
    if (fd >= 0)
        note_close(fd);
    return next.close(fd);
}

EXPORT int fcntl(int fd, int command, ...)
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    make_ready();
    if (command == F_SETLK || command == F_SETLKW)
        note_process_lock(fd);
    return next.fcntl(fd, command, argument);
}

EXPORT int lockf(int fd, int command, off_t bytes)
{
    make_ready();
    note_process_lock(fd);
    return next.lockf(fd, command, bytes);
}

EXPORT int setuid(uid_t uid)
{
    make_ready();
    return after_new_user(next.setuid(uid));
}

EXPORT int seteuid(uid_t effective)
{
    make_ready();
    return after_new_user(next.seteuid(effective));
}

EXPORT int setreuid(uid_t real, uid_t effective)
{
    make_ready();
    return after_new_user(next.setreuid(real, effective));
}

EXPORT int setresuid(uid_t real, uid_t effective, uid_t saved)
{
    make_ready();
    return after_new_user(next.setresuid(real, effective, saved));
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

_Noreturn void __chk_fail(void);
EXPORT ssize_t __read_chk(int fd, void *buffer, size_t bytes, size_t room);
EXPORT ssize_t __pread_chk(int fd, void *buffer, size_t bytes, off_t offset, size_t room);

ssize_t __read_chk(int fd, void *buffer, size_t bytes, size_t room)
{
    if (bytes > room)
        __chk_fail();
    return read(fd, buffer, bytes);
}

ssize_t __pread_chk(int fd, void *buffer, size_t bytes, off_t offset, size_t room)
{
    if (bytes > room)
        __chk_fail();
    return pread(fd, buffer, bytes, offset);
}

/* Otherwise a program that was built with AddressSanitizer refuses to start behind us. */
EXPORT const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

/* NOLINTBEGIN(readability-redundant-declaration) */
ALIAS_OF(fcntl) __typeof__(fcntl) fcntl64;
ALIAS_OF(lockf) __typeof__(lockf) lockf64;
ALIAS_OF(lseek) __typeof__(lseek) lseek64;
ALIAS_OF(pread) __typeof__(pread) pread64;
ALIAS_OF(preadv) __typeof__(preadv) preadv64;
ALIAS_OF(preadv2) __typeof__(preadv2) preadv64v2;
ALIAS_OF(__pread_chk) __typeof__(__pread_chk) __pread64_chk;
/* NOLINTEND(readability-redundant-declaration) */
