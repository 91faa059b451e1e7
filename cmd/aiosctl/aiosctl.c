/* aiosctl: looks at a source or into a running mount, or unmounts one and waits. */
#include "base/log.h"
#include "commands.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>

static const char USAGE[] =
    "usage: aiosctl stats MOUNTPOINT [--json] [--watch]   show the set-up, counters and latencies\n"
    "       aiosctl sync MOUNTPOINT                       write everything, and leave it clean\n"
    "       aiosctl umount MOUNTPOINT|SOURCE              unmount, and wait until it is clean\n"
    "       aiosctl writable MOUNTPOINT                   fail, and say why, if it is read-only\n"
    "       aiosctl remount MOUNTPOINT -o OPTIONS [-n]    change ext4's options; -n only checks\n"
    "       aiosctl probe SOURCE [--json] [-o OPTIONS]    say what a mount would make of it\n";

struct arguments {
    bool as_json;
    bool watches;
    bool is_helper;
    bool only_checks;
    char *options;
};

static int run(const char *command, const char *path, const struct arguments *given)
{
    char mountpoint[PATH_MAX];
    if (strcmp(command, "probe") == 0 && !given->watches && !given->is_helper &&
        !given->only_checks)
        return probe(path, given->options, given->as_json);
    bool is_stats = strcmp(command, "stats") == 0 && !given->is_helper;
    bool is_umount = strcmp(command, "umount") == 0 && !given->as_json && !given->watches;
    bool has_flags = given->as_json || given->watches || given->is_helper;
    bool is_sync = strcmp(command, "sync") == 0 && !has_flags;
    bool is_writable = strcmp(command, "writable") == 0 && !has_flags;
    bool is_remount = strcmp(command, "remount") == 0 && !has_flags && given->options;
    bool is_other = is_stats || is_umount || is_sync || is_writable;
    if (!is_remount && (!is_other || given->options || given->only_checks))
        return log_failure(
            -EINVAL,
            "usage: aiosctl stats|sync|umount|writable|remount|probe PATH; see aiosctl --help");
    if (is_umount && !given->is_helper && names_a_source(path))
        return unmount_source(path);
    int err = find_mount(path, mountpoint);
    if (err)
        return err;
    if (is_remount)
        return change_options(mountpoint, given->options, given->only_checks);
    if (is_umount)
        return unmount(mountpoint, given->is_helper ? UNMOUNT_AS_HELPER : UNMOUNT_ONE);
    if (is_sync)
        return sync_mount(mountpoint);
    if (is_writable)
        return check_writable(mountpoint);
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
    for (int letter; (letter = getopt_long(argc, argv, "hno:V", options, NULL)) != -1;) {
        if (letter == 'h' || letter == 'V')
            return fputs(letter == 'h' ? USAGE : "aiosctl " AIOSFS_VERSION "\n", stdout) < 0;
        if (letter == '?')
            return log_failure(EXIT_FAILURE, "bad option %s; see aiosctl --help",
                               optopt ? (char[]){'-', (char)optopt, '\0'} : argv[optind - 1]);
        given.as_json |= letter == 'j';
        given.watches |= letter == 'w';
        given.only_checks |= letter == 'n';
        given.is_helper |= letter == 'H';
        given.options = letter == 'o' ? optarg : given.options;
    }
    bool has_two_operands = argc - optind == 2;
    return run(has_two_operands ? argv[optind] : "", argv[argc - 1], &given) ? EXIT_FAILURE
                                                                             : EXIT_SUCCESS;
}
