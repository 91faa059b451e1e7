#include "fuse/word.h"

#include "base/log.h"

#include <ctype.h>
#include <stdio.h>

bool word_is(struct word *word, const char *name)
{
    bool matches = strcmp(word->text, name) == 0;
    word->is_known |= matches;
    return matches;
}

const char *word_value(struct word *word, const char *name)
{
    size_t length = strlen(name);
    if (strncmp(word->text, name, length) != 0 || !strchr("=", word->text[length]))
        return NULL;
    word->is_known = true;
    return word->text + length + (word->text[length] == '=');
}

void word_reject(struct word *word, const char *expected)
{
    log_line("bad option %s; it takes %s", word->text, expected);
    word->is_bad = true;
}

int word_choice(struct word *word, const char *name, const char *const *choices, int current)
{
    const char *value = word_value(word, name);
    if (!value)
        return current;
    char expected[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (strcmp(value, choices[i]) == 0)
            return i;
        size_t used = strlen(expected);
        snprintf(expected + used, sizeof(expected) - used, "%s%s", i ? " or " : "", choices[i]);
    }
    word_reject(word, expected);
    return current;
}

uint64_t word_number(struct word *word, const char *name, struct range range, uint64_t current)
{
    static const char suffixes[] = "KMG";
    const char *value = word_value(word, name);
    if (!value)
        return current;
    char *end;
    uint64_t parsed = strtoull(value, &end, range.base);
    const char *suffix = range.takes_suffix && *end ? strchr(suffixes, toupper(*end)) : NULL;
    unsigned shift = suffix ? 10 * (suffix - suffixes + 1) : 0;
    if (isdigit(*value) && end[suffix != NULL] == '\0' && parsed <= range.most >> shift &&
        parsed << shift >= range.least)
        return parsed << shift;
    word_reject(word, range.description);
    return current;
}

void word_seconds(struct word *word, const char *name, double *field)
{
    const char *value = word_value(word, name);
    if (!value)
        return;
    char *end;
    *field = strtod(value, &end);
    if (!isdigit(*value) || *end != '\0')
        word_reject(word, "a number of seconds");
}
