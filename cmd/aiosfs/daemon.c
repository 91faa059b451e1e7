#include "daemon.h"

#include "base/log.h"
#include "broker/broker.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

int daemon_fork(void)
{
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return log_failure(-errno, "cannot go to the background: %s; try -f", strerror(errno));
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) {
        setsid();
        return ends[1];
    }
    char byte;
    if (TEMP_FAILURE_RETRY(read(ends[0], &byte, 1)) == 1)
        _exit(EXIT_SUCCESS);
    int status = 0;
    bool has_exited = waitpid(child, &status, 0) == child && WIFEXITED(status);
    _exit(has_exited && WEXITSTATUS(status) ? WEXITSTATUS(status) : EXIT_MOUNT_FAILED);
}

void daemon_ready(int ready_fd, int null_fd)
{
    if (ready_fd < 0)
        return;
    if (chdir("/") != 0)
        log_line("cannot leave the working directory: %s", strerror(errno));
    log_to_sink(broker_syslog);
    for (int fd = STDIN_FILENO; null_fd >= 0 && fd <= STDERR_FILENO; fd++)
        dup2(null_fd, fd);
    if (write(ready_fd, "", 1) != 1)
        log_line("mounted, though the command that asked for it is gone");
    close(ready_fd);
}

int daemon_create_lock_file(const char *path, char **resolved)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (fd < 0)
        return log_failure(-errno, "cannot create the lock file %s: %s; %s", path, strerror(errno),
                           errno == EEXIST ? "remove it if no mount is using it"
                                           : "check the path");
    close(fd);
    *resolved = realpath(path, NULL);
    return 0;
}

int daemon_set_oom_score(long score)
{
    FILE *file = fopen("/proc/self/oom_score_adj", "we");
    bool is_written = file && fprintf(file, "%ld", score) > 0;
    if (file && fclose(file) == 0 && is_written)
        return 0;
    return log_failure(-errno, "cannot set oom_score_adj: %s; only root may lower it",
                       strerror(errno));
}

int daemon_catch_signals(void)
{
    static const int caught[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGIO};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < ARRAY_LEN(caught); i++)
        sigaddset(&signals, caught[i]);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    /* A write past RLIMIT_FSIZE should fail like any other. */
    signal(SIGXFSZ, SIG_IGN);
    int fd = signalfd(-1, &signals, SFD_CLOEXEC);
    return fd < 0 ? log_failure(-errno, "signalfd: %s", strerror(errno)) : fd;
}
