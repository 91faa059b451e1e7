/* One-line messages: to stderr, or to syslog once the daemon is in the background. */
#pragma once

#include "base/util.h"

enum {
    LOG_LINE_BYTES = 1024
};

void log_line(const char *format, ...) PRINTF_LIKE(1);
/* Paths may hold anything, and must not forge a line or drive a terminal. */
void log_make_printable(char *line);
/* In the place of stderr. Has no effect after log_to_file(). */
void log_to_sink(void (*sink)(const char *line));
/* Appends to that file from now on. Call it before any thread exists. */
int log_to_file(const char *path);

/* Logs the cause and yields `error`. Callers further up pass the error on without a second line. */
#define log_failure(error, ...)                                                                    \
    __extension__({                                                                                \
        int logged_error = (error);                                                                \
        log_line(__VA_ARGS__);                                                                     \
        logged_error;                                                                              \
    })

/* For messages that a bad disk can repeat without end: false when the caller should keep quiet. */
bool log_allowed(void);

/* A cause that is not logged where it is found, since a caller has to tell it more than once. */
struct reason {
    char text[384];
};

/* Returns `error`. */
int give_reason(struct reason *reason, int error, const char *format, ...) PRINTF_LIKE(3);
