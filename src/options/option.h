/* Parsing one option of -o. Each call leaves an option alone unless it has that name. */
#pragma once

#include "base/util.h"

/* One `name` or `name=value` from -o, tried against each option in turn. */
struct option_text {
    const char *text;
    bool is_known;
    bool is_bad;
};

struct range {
    uint64_t least;
    uint64_t most;
    const char *description;
    bool takes_suffix;
    int base;
};

bool option_is(struct option_text *option, const char *name);
/* NULL for another name. */
const char *option_value(struct option_text *option, const char *name);
void option_reject(struct option_text *option, const char *expected);
/* These return `current` for another name, or a bad value. */
int option_choice(struct option_text *option, const char *name, const char *const *choices,
                  int current);
uint64_t option_number(struct option_text *option, const char *name, struct range range,
                       uint64_t current);
/* Replaces `*field`, which is NULL or to free(). */
void option_path(struct option_text *option, const char *name, char **field);
void option_seconds(struct option_text *option, const char *name, double *field);
