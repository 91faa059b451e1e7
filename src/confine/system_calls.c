/* The allow-list. It has nothing that opens a file, makes a socket or a process, or runs one. */
#include "confine/confine.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

/* A call that is missing here ends a debug build, so that the tests find it. */
#ifdef AIOSFS_DEBUG
#define OTHER_CALLS SCMP_ACT_KILL_PROCESS
#else
#define OTHER_CALLS SCMP_ACT_ERRNO(ENOSYS)
#endif

/* The upper half of an int's register may hold anything, and the kernel ignores it. */
#define INT_IS(position, value) SCMP_CMP(position, SCMP_CMP_MASKED_EQ, UINT32_MAX, (value))
#define NAMESPACE_FLAGS (CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP)

/* clang-format off */
static const int ALLOWED[] = {
    /* Descriptors that it has. */
    SCMP_SYS(read), SCMP_SYS(write), SCMP_SYS(writev), SCMP_SYS(pread64), SCMP_SYS(preadv),
    SCMP_SYS(pwritev), SCMP_SYS(pwritev2), SCMP_SYS(lseek), SCMP_SYS(fdatasync),
    SCMP_SYS(fallocate), SCMP_SYS(fadvise64), SCMP_SYS(flock), SCMP_SYS(fstat), SCMP_SYS(fstatfs),
    SCMP_SYS(close), SCMP_SYS(dup2), SCMP_SYS(dup3), SCMP_SYS(poll), SCMP_SYS(ppoll),
    SCMP_SYS(io_uring_enter), SCMP_SYS(io_uring_register),
    /* The broker. */
    SCMP_SYS(sendmsg), SCMP_SYS(recvmsg), SCMP_SYS(wait4),
    /* Looking at a path without opening it. The C library's fstat() is one of these. */
    SCMP_SYS(newfstatat), SCMP_SYS(statx), SCMP_SYS(readlink), SCMP_SYS(readlinkat),
    SCMP_SYS(access), SCMP_SYS(faccessat), SCMP_SYS(chdir),
    /* Memory. */
    SCMP_SYS(brk), SCMP_SYS(munmap), SCMP_SYS(mremap), SCMP_SYS(madvise), SCMP_SYS(msync),
    SCMP_SYS(shmdt),
    /* Its own threads. */
    SCMP_SYS(futex), SCMP_SYS(sched_yield), SCMP_SYS(sched_getaffinity), SCMP_SYS(set_robust_list),
    SCMP_SYS(rseq), SCMP_SYS(rt_sigaction), SCMP_SYS(rt_sigprocmask), SCMP_SYS(rt_sigreturn),
    SCMP_SYS(sigaltstack), SCMP_SYS(restart_syscall), SCMP_SYS(exit), SCMP_SYS(exit_group),
    /* Time, and facts about itself. */
    SCMP_SYS(clock_gettime), SCMP_SYS(gettimeofday), SCMP_SYS(time), SCMP_SYS(nanosleep),
    SCMP_SYS(clock_nanosleep), SCMP_SYS(getrandom), SCMP_SYS(getpid), SCMP_SYS(gettid),
    SCMP_SYS(getuid), SCMP_SYS(geteuid), SCMP_SYS(getegid), SCMP_SYS(uname), SCMP_SYS(sysinfo),
};
/* clang-format on */

static const int FCNTL_COMMANDS[] = {F_GETFL,     F_SETFL,     F_DUPFD_CLOEXEC, F_SETLK,
                                     F_OFD_GETLK, F_OFD_SETLK, F_GETLEASE,      F_SETLEASE};

static int allow_with_limits(scmp_filter_ctx filter)
{
    const struct {
        int call;
        struct scmp_arg_cmp condition;
    } rules[] = {
        {SCMP_SYS(mmap), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0)},
        {SCMP_SYS(mprotect), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0)},
        {SCMP_SYS(clone),
         SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_THREAD | NAMESPACE_FLAGS, CLONE_THREAD)},
        {SCMP_SYS(prctl), INT_IS(0, PR_SET_NAME)},
        {SCMP_SYS(sched_setaffinity), INT_IS(0, 0)},
        {SCMP_SYS(tgkill), INT_IS(0, getpid())},
        {SCMP_SYS(ioctl), INT_IS(1, BLKDISCARD)},
        {SCMP_SYS(ioctl), INT_IS(1, BLKROGET)},
    };
    /* For a lease's signal, which must reach no other process. */
    int err = seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(fcntl), 2, INT_IS(1, F_SETOWN),
                               INT_IS(2, getpid()));
    for (size_t i = 0; !err && i < ARRAY_LEN(rules); i++)
        err = seccomp_rule_add(filter, SCMP_ACT_ALLOW, rules[i].call, 1, rules[i].condition);
    for (size_t i = 0; !err && i < ARRAY_LEN(FCNTL_COMMANDS); i++)
        err = seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(fcntl), 1,
                               INT_IS(1, FCNTL_COMMANDS[i]));
    return err;
}

/* Libraries try these and do without. A rule that only repeats OTHER_CALLS is turned down. */
static void refuse_without_ending(scmp_filter_ctx filter)
{
    seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(open), 0);
    seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(openat), 0);
    seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOTTY), SCMP_SYS(ioctl), 1, INT_IS(1, TCGETS));
    /* What a tracer makes of a call that it skips. */
    seccomp_attr_set(filter, SCMP_FLTATR_API_TSKIP, true);
    seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), -1, 0);
    /* Its flags are out of a filter's sight. The C library falls back to clone(). */
    seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(clone3), 0);
}

bool limit_system_calls(void)
{
    scmp_filter_ctx filter = seccomp_init(OTHER_CALLS);
    int err = filter ? allow_with_limits(filter) : -ENOSYS;
    for (size_t i = 0; !err && i < ARRAY_LEN(ALLOWED); i++)
        err = seccomp_rule_add(filter, SCMP_ACT_ALLOW, ALLOWED[i], 0);
    if (!err) {
        refuse_without_ending(filter);
        err = seccomp_load(filter);
    }
    seccomp_release(filter);
    return err == 0;
}
