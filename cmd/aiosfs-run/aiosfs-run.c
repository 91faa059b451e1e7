/* aiosfs-run: runs a program with the fast lane's library preloaded. */
#include "base/log.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#define LIBRARY "libaiosfs-lane.so"

/* As env(1) has them, so that they stand out from the program's own. */
enum {
    EXIT_OWN_FAILURE = 125,
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
};

static const char USAGE[] = "usage: aiosfs-run COMMAND [ARGUMENT...]\n"
                            "\n"
                            "Runs COMMAND so that its cold random reads from aiosfs mounts bypass "
                            "FUSE.\n";

/* In a build folder; in an installation, which may have been moved; where it was meant to go. */
static bool find_library(char found[PATH_MAX])
{
    char program[PATH_MAX];
    const char *folder = realpath("/proc/self/exe", program) ? dirname(program) : INSTALLED_BIN_DIR;
    const char *const places[][2] = {
        {folder, "src/lane/client"}, {folder, "../" LIBRARY_DIR}, {INSTALLED_LIBRARY_DIR, "."}};
    for (size_t i = 0; i < ARRAY_LEN(places); i++) {
        char path[2 * PATH_MAX];
        snprintf(path, sizeof(path), "%s/%s/" LIBRARY, places[i][0], places[i][1]);
        if (realpath(path, found))
            return true;
    }
    return log_failure(false, "cannot find " LIBRARY " in " INSTALLED_LIBRARY_DIR
                              "; install aiosfs again");
}

static bool preload(const char *library)
{
    if (strpbrk(library, ": "))
        return log_failure(false,
                           "LD_PRELOAD cannot name %s; move it to a path without a space "
                           "or a colon",
                           library);
    const char *others = getenv("LD_PRELOAD");
    if (others && strstr(others, library))
        return true;
    /* Last, so that the others see every read, as they would without us. */
    char *list;
    if (asprintf(&list, "%s%s%s", others ? others : "", others && *others ? ":" : "", library) < 0)
        return log_failure(false, "out of memory");
    bool is_set = setenv("LD_PRELOAD", list, true) == 0;
    free(list);
    return is_set || log_failure(false, "cannot set LD_PRELOAD: %s", strerror(errno));
}

int main(int argc, char **argv)
{
    const char *first = argc > 1 ? argv[1] : "";
    bool wants_help = strcmp(first, "-h") == 0 || strcmp(first, "--help") == 0;
    if (wants_help || strcmp(first, "-V") == 0 || strcmp(first, "--version") == 0) {
        fputs(wants_help ? USAGE : "aiosfs-run " AIOSFS_VERSION "\n", stdout);
        return EXIT_SUCCESS;
    }
    bool has_dashes = strcmp(first, "--") == 0;
    if (argc < 2 + has_dashes || (*first == '-' && !has_dashes))
        return log_failure(EXIT_OWN_FAILURE, "usage: aiosfs-run COMMAND [ARGUMENT...]");
    char library[PATH_MAX];
    if (!find_library(library) || !preload(library))
        return EXIT_OWN_FAILURE;
    char **command = argv + 1 + has_dashes;
    execvp(command[0], command);
    return log_failure(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s",
                       command[0], strerror(errno));
}
