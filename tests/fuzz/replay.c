/* Runs trials without libFuzzer: an input that it saved, or damage given as text. */
#include "exercise.h"
#include "input.h"

#include <unistd.h>

enum {
    TRIAL_LIMIT_S = 20,
    BAD_USAGE = 2,
};

static const char USAGE[] =
    "usage: replay input TARGET FILE      show a fuzzer's input as patches, and run it\n"
    "       replay damage BASE PATCH...   run patches (see patch.h) in every order of steps\n"
    "       replay recover BASE PATCH...  the same, with transactions in the log\n"
    "       replay regions BASE           list what can be patched\n"
    "The bases are plain, modern, 4k and fast.\n";

static void run(const struct trial *trial)
{
    printf("options %u, first step %u: ", trial->options, trial->first_step);
    fflush(stdout);
    alarm(TRIAL_LIMIT_S);
    struct outcome outcome = trial_run(trial);
    if (outcome.has_mounted)
        printf("%u of %u calls failed\n", outcome.failures, outcome.calls);
    else
        puts("refused");
}

static int run_input(const char *target, const char *path)
{
    unsigned structures = target_structures(target);
    FILE *file = structures ? fopen(path, "rb") : NULL;
    if (!file)
        return BAD_USAGE;
    uint8_t bytes[sizeof(struct input)];
    struct trial trial;
    input_decode(structures, bytes, fread(bytes, 1, sizeof(bytes), file), &trial);
    fclose(file);
    printf("%s %s", trial.options & DIRTY_LOG ? "recover" : "damage", trial.base->name);
    for (size_t i = 0; i < trial.patch_count; i++) {
        putchar(' ');
        patch_print(&trial.patches[i], stdout);
    }
    putchar('\n');
    run(&trial);
    return EXIT_SUCCESS;
}

static int run_patches(const struct base *base, unsigned options, char **texts)
{
    static const unsigned variants[] = {0, NO_PRELOAD | KEEPS_INODES, CONTINUES_AFTER_ERRORS,
                                        CONTINUES_AFTER_ERRORS | NO_PRELOAD | KEEPS_INODES};
    struct trial trial = {.base = base, .options = options | READ_ONLY};
    for (; *texts; texts++) {
        if (trial.patch_count == MAX_PATCHES ||
            !patch_parse(base, *texts, &trial.patches[trial.patch_count++])) {
            fprintf(stderr, "cannot use the patch '%s'\n", *texts);
            return BAD_USAGE;
        }
    }
    run(&trial);
    for (; trial.first_step < EXERCISE_STEPS; trial.first_step++) {
        for (size_t i = 0; i < ARRAY_LEN(variants); i++) {
            trial.options = options | variants[i];
            run(&trial);
        }
    }
    return EXIT_SUCCESS;
}

static int list_regions(const struct base *base)
{
    for (size_t i = 0; i < base->region_count; i++) {
        const struct region *region = &base->regions[i];
        printf("%-32s %4u bytes in block %u, inode %u\n", region->name, region->bytes,
               region->at / base->geometry.block_bytes, region->ino);
    }
    return EXIT_SUCCESS;
}

static int dispatch(int argc, char **argv)
{
    if (argc == 4 && strcmp(argv[1], "input") == 0)
        return run_input(argv[2], argv[3]);
    const struct base *base = argc >= 3 ? base_named(argv[2]) : NULL;
    if (!base)
        return BAD_USAGE;
    if (strcmp(argv[1], "damage") == 0)
        return run_patches(base, 0, argv + 3);
    if (strcmp(argv[1], "recover") == 0)
        return run_patches(base, DIRTY_LOG, argv + 3);
    return strcmp(argv[1], "regions") == 0 ? list_regions(base) : BAD_USAGE;
}

int main(int argc, char **argv)
{
    int status = dispatch(argc, argv);
    if (status == BAD_USAGE)
        fputs(USAGE, stderr);
    return status;
}
