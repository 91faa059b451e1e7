#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

enum {
    LINES_PER_WINDOW = 20,
    WINDOW_S = 5,
};

static void (*_Atomic log_sink)(const char *line);
static FILE *log_file;

void log_make_printable(char *line)
{
    for (char *at = line; *at; at++)
        memset(at, '?', control_length(at));
}

void log_line(const char *format, ...)
{
    char line[LOG_LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    log_make_printable(line);
    if (log_sink && !log_file)
        log_sink(line);
    else
        fprintf(log_file ? log_file : stderr, "%s: %s\n", program_invocation_short_name, line);
}

void log_to_sink(void (*sink)(const char *line))
{
    log_sink = sink;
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
