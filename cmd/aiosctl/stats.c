/* aiosctl stats, once or as a live view. */
#include "base/log.h"
#include "commands.h"
#include "options/control.h"

#include <stdio.h>
#include <unistd.h>

#define CLEAR_SCREEN "\033[H\033[J"

enum {
    RATE_COLUMN = 42
};

static int flush_output(void)
{
    return fflush(stdout) == 0 ? 0 : log_failure(-errno, "cannot write: %s", strerror(errno));
}

static int fetch(const char *mountpoint, bool as_json, struct control_text *reply)
{
    int err = ask(mountpoint, as_json ? CONTROL_STATS_JSON : CONTROL_STATS_TEXT, reply);
    reply->text[err ? 0 : sizeof(reply->text) - 1] = '\0';
    return err;
}

int show_stats(const char *mountpoint, bool as_json)
{
    struct control_text reply = {0};
    int err = fetch(mountpoint, as_json, &reply);
    if (err)
        return cannot_ask(mountpoint, err);
    fputs(reply.text, stdout);
    return flush_output();
}

static uint64_t value_in(const char *line)
{
    const char *key = line + strspn(line, " ");
    return strtoull(key + strcspn(key, " \n"), NULL, 10);
}

/* Both reports have the same lines. Counters that are still 0 are left out, to fit a screen. */
static void print_with_rates(const char *now, const char *before, double seconds)
{
    bool is_counter = false;
    while (*now) {
        int length = (int)strcspn(now, "\n");
        is_counter &= *now == ' ';
        if (!is_counter)
            printf("%.*s\n", length, now);
        else if (value_in(now) > 0)
            printf("%-*.*s%12.0f/s\n", RATE_COLUMN, length, now,
                   (double)(value_in(now) - value_in(before)) / seconds);
        is_counter |= strncmp(now, "counters\n", strlen("counters\n")) == 0;
        now += length + (now[length] != '\0');
        before = strchrnul(before, '\n');
        before += *before != '\0';
    }
}

int watch_stats(const char *mountpoint, bool as_json)
{
    struct control_text before = {0};
    struct control_text now = {0};
    int err = fetch(mountpoint, as_json, &before);
    if (err)
        return cannot_ask(mountpoint, err);
    for (uint64_t before_ns = monotonic_ns(); !err; before = now) {
        sleep(1);
        err = fetch(mountpoint, as_json, &now);
        /* Once it is unmounted, the folder underneath answers. */
        if (err)
            return err == -ENOTTY || err == -ENOENT ? 0 : cannot_ask(mountpoint, err);
        uint64_t now_ns = monotonic_ns();
        if (as_json) {
            fputs(now.text, stdout);
        } else {
            fputs(isatty(STDOUT_FILENO) ? CLEAR_SCREEN : "\n", stdout);
            print_with_rates(now.text, before.text, (double)(now_ns - before_ns) / NS_PER_S);
        }
        before_ns = now_ns;
        err = flush_output();
    }
    return err;
}

int check_writable(const char *mountpoint)
{
    struct control_text reason = {0};
    int err = ask(mountpoint, CONTROL_WHY_READ_ONLY, &reason);
    if (err)
        return cannot_ask(mountpoint, err);
    reason.text[sizeof(reason.text) - 1] = '\0';
    return *reason.text ? log_failure(-EROFS, "%s is read-only: %s", mountpoint, reason.text) : 0;
}
