/* aiosctl: looks at a source or into a running mount, or unmounts one and waits. */
#include "base/log.h"
#include "commands.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>

static const char USAGE[] =
    "usage: aiosctl stats MOUNTPOINT [--json] [--watch]   show the set-up, counters and latencies\n"
    "       aiosctl umount MOUNTPOINT                     unmount, and wait until it is clean\n"
    "       aiosctl probe SOURCE [--json] [-o OPTIONS]    say what a mount would make of it\n";

struct arguments {
    bool as_json;
    bool watches;
    bool is_helper;
    char *options;
};

static int run(const char *command, const char *path, const struct arguments *given)
{
    char mountpoint[PATH_MAX];
    if (strcmp(command, "probe") == 0 && !given->watches && !given->is_helper)
        return probe(path, given->options, given->as_json);
    bool is_stats = strcmp(command, "stats") == 0 && !given->is_helper;
    bool is_umount = strcmp(command, "umount") == 0 && !given->as_json && !given->watches;
    if (!(is_stats || is_umount) || given->options)
        return log_failure(-EINVAL, "usage: aiosctl stats|umount|probe PATH; see aiosctl --help");
    int err = find_mount(path, mountpoint);
    if (err || is_umount)
        return err ? err : unmount(mountpoint, given->is_helper);
    return (given->watches ? watch_stats : show_stats)(mountpoint, given->as_json);
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'},      {"version", no_argument, NULL, 'V'},
        {"json", no_argument, NULL, 'j'},      {"watch", no_argument, NULL, 'w'},
        {"as-helper", no_argument, NULL, 'H'}, {0},
    };
    struct arguments given = {0};
    opterr = 0;
    for (int letter; (letter = getopt_long(argc, argv, "ho:V", options, NULL)) != -1;) {
        if (letter == 'h' || letter == 'V')
            return fputs(letter == 'h' ? USAGE : "aiosctl " AIOSFS_VERSION "\n", stdout) < 0;
        if (letter == '?')
            return log_failure(EXIT_FAILURE, "bad option %s; see aiosctl --help",
                               optopt ? (char[]){'-', (char)optopt, '\0'} : argv[optind - 1]);
        given.as_json |= letter == 'j';
        given.watches |= letter == 'w';
        given.is_helper |= letter == 'H';
        given.options = letter == 'o' ? optarg : given.options;
    }
    bool has_two_words = argc - optind == 2;
    return run(has_two_words ? argv[optind] : "", argv[argc - 1], &given) ? EXIT_FAILURE
                                                                          : EXIT_SUCCESS;
}
