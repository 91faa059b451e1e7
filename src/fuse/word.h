/* Parsing the words of -o. Each call leaves a word alone unless it has that name. */
#pragma once

#include "base/util.h"

/* One `name` or `name=value` from -o, tried against each option in turn. */
struct word {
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

bool word_is(struct word *word, const char *name);
/* NULL for another name. */
const char *word_value(struct word *word, const char *name);
void word_reject(struct word *word, const char *expected);
/* These return `current` for another name, or a bad value. */
int word_choice(struct word *word, const char *name, const char *const *choices, int current);
uint64_t word_number(struct word *word, const char *name, struct range range, uint64_t current);
void word_seconds(struct word *word, const char *name, double *field);
