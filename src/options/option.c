#include "options/option.h"

#include "base/log.h"

#include <ctype.h>
#include <stdio.h>

bool option_is(struct option_text *option, const char *name)
{
    bool matches = strcmp(option->text, name) == 0;
    option->is_known |= matches;
    return matches;
}

const char *option_value(struct option_text *option, const char *name)
{
    size_t length = strlen(name);
    if (strncmp(option->text, name, length) != 0 || !strchr("=", option->text[length]))
        return NULL;
    option->is_known = true;
    return option->text + length + (option->text[length] == '=');
}

void option_reject(struct option_text *option, const char *expected)
{
    log_line("bad option %s; it takes %s", option->text, expected);
    option->is_bad = true;
}

int option_choice(struct option_text *option, const char *name, const char *const *choices,
                  int current)
{
    const char *value = option_value(option, name);
    if (!value)
        return current;
    char expected[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (strcmp(value, choices[i]) == 0)
            return i;
        size_t used = strlen(expected);
        snprintf(expected + used, sizeof(expected) - used, "%s%s", i ? " or " : "", choices[i]);
    }
    option_reject(option, expected);
    return current;
}

uint64_t option_number(struct option_text *option, const char *name, struct range range,
                       uint64_t current)
{
    static const char suffixes[] = "KMG";
    const char *value = option_value(option, name);
    if (!value)
        return current;
    char *end;
    uint64_t parsed = strtoull(value, &end, range.base);
    const char *suffix = range.takes_suffix && *end ? strchr(suffixes, toupper(*end)) : NULL;
    unsigned shift = suffix ? 10 * (suffix - suffixes + 1) : 0;
    if (isdigit(*value) && end[suffix != NULL] == '\0' && parsed <= range.most >> shift &&
        parsed << shift >= range.least)
        return parsed << shift;
    option_reject(option, range.description);
    return current;
}

void option_path(struct option_text *option, const char *name, char **field)
{
    const char *path = option_value(option, name);
    if (!path)
        return;
    if (!*path)
        option_reject(option, "a path");
    free(*field);
    *field = must_strdup(path);
}

void option_seconds(struct option_text *option, const char *name, double *field)
{
    const char *value = option_value(option, name);
    if (!value)
        return;
    char *end;
    *field = strtod(value, &end);
    if (!isdigit(*value) || *end != '\0')
        option_reject(option, "a number of seconds");
}
