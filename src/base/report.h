/* Keys and values, as text or as one JSON object with the same names. */
#pragma once

#include "base/util.h"

#include <stdio.h>

struct report {
    FILE *out;
    bool as_json;
    bool needs_comma;
    int depth;
};

struct report report_begin(FILE *out, bool as_json);
void report_end(struct report *report);
void report_begin_group(struct report *report, const char *key);
void report_end_group(struct report *report);

/* For numbers. */
void report_value(struct report *report, const char *key, const char *format, ...) PRINTF_LIKE(3);
void report_flag(struct report *report, const char *key, bool value);
/* The text form leaves out an empty string. */
void report_string(struct report *report, const char *key, const char *value);
