#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <syslog.h>

enum {
    LINES_PER_WINDOW = 20,
    WINDOW_S = 5,
};

static atomic_bool use_syslog;
static FILE *log_file;

void log_line(const char *format, ...)
{
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);

    /* Paths may hold anything, and must not forge a line or drive a terminal. */
    for (char *at = line; *at; at++)
        memset(at, '?', control_length(at));

    if (use_syslog && !log_file)
        syslog(LOG_WARNING, "%s", line);
    else
        fprintf(log_file ? log_file : stderr, "%s: %s\n", program_invocation_short_name, line);
}

void log_to_syslog(void)
{
    openlog("aiosfs", LOG_PID, LOG_DAEMON);
    use_syslog = true;
}

int log_to_file(const char *path)
{
    log_file = fopen(path, "ae");
    if (!log_file)
        return log_failure(-errno, "cannot open the log file %s: %s", path, strerror(errno));
    setvbuf(log_file, NULL, _IOLBF, 0);
    return 0;
}

bool log_allowed(void)
{
    static _Atomic uint64_t window;
    static atomic_uint lines;
    uint64_t now = monotonic_ns() / (WINDOW_S * NS_PER_S);
    if (atomic_exchange(&window, now) != now)
        lines = 0;
    return lines++ < LINES_PER_WINDOW;
}

int give_reason(struct reason *reason, int error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason->text, sizeof(reason->text), format, arguments);
    va_end(arguments);
    return error;
}
