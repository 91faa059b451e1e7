#include "base/report.h"

#include <stdarg.h>

enum {
    VALUE_COLUMN = 26
};

static void put_key(struct report *report, const char *key, bool has_value)
{
    int indent = 2 * report->depth;
    if (report->as_json)
        fprintf(report->out, "%s\"%s\": ", report->needs_comma ? ", " : "", key);
    else
        fprintf(report->out, "%*s%-*s", indent, "", has_value ? VALUE_COLUMN - indent : 0, key);
    report->needs_comma = true;
}

void report_value(struct report *report, const char *key, const char *format, ...)
{
    put_key(report, key, true);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(report->out, format, arguments);
    va_end(arguments);
    fputs(report->as_json ? "" : "\n", report->out);
}

/* The length of the valid UTF-8 sequence at `text`, or 0. */
static size_t utf8_length(const unsigned char *text)
{
    size_t length = *text < 0x80 ? 1 : *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    for (size_t i = 1; i < length; i++)
        if ((text[i] & 0xc0) != 0x80)
            return 0;
    bool is_out_of_range = *text > 0xf4 || (*text == 0xe0 && text[1] < 0xa0) ||
                           (*text == 0xed && text[1] > 0x9f) || (*text == 0xf0 && text[1] < 0x90) ||
                           (*text == 0xf4 && text[1] > 0x8f);
    return is_out_of_range ? 0 : length;
}

void report_string(struct report *report, const char *key, const char *value)
{
    if (!*value && !report->as_json)
        return;
    put_key(report, key, true);
    fputs(report->as_json ? "\"" : "", report->out);
    for (const unsigned char *at = (const unsigned char *)value; *at;) {
        size_t length = utf8_length(at);
        if (length == 0 || control_length((const char *)at) > 0 ||
            (report->as_json && strchr("\"\\", *at))) {
            at += length > 1; /* a control character's last byte is its code point */
            fprintf(report->out, "\\u%04x", *at++);
        } else {
            at += max_u64(fwrite(at, 1, length, report->out), length);
        }
    }
    fputs(report->as_json ? "\"" : "\n", report->out);
}

void report_begin_group(struct report *report, const char *key)
{
    put_key(report, key, false);
    fputs(report->as_json ? "{" : "\n", report->out);
    report->needs_comma = false;
    report->depth++;
}

void report_end_group(struct report *report)
{
    fputs(report->as_json ? "}" : "", report->out);
    report->depth--;
}

void report_flag(struct report *report, const char *key, bool value)
{
    report_value(report, key, "%s", value ? "true" : "false");
}

struct report report_begin(FILE *out, bool as_json)
{
    fputs(as_json ? "{" : "", out);
    return (struct report){.out = out, .as_json = as_json};
}

void report_end(struct report *report)
{
    fputs(report->as_json ? "}\n" : "", report->out);
}
