/* Making the base volumes with e2fsprogs. exercise.c knows the names in them. */
#include "base.h"

#include "format/jbd2.h"

#include <stdio.h>

#define FIXED_UUID "0f0e0d0c-0b0a-4908-8706-050403020100"

enum {
    /* With 1 KiB blocks these give trees of two levels. With 4 KiB the extents fill one leaf. */
    MANY_EXTENTS = 340,
    MANY_NAMES = 390,
};

static const struct recipe {
    const char *name;
    uint32_t block_bytes;
    uint32_t blocks;
    const char *options;
    uint32_t journal_features;
    uint32_t log_start;
} RECIPES[BASE_COUNT] = {
    {"plain", 1024, 3072, "-g 1024 -O ^metadata_csum,^64bit,^flex_bg,^orphan_file", 0, 1},
    {"modern", 1024, 4096, "-g 512 -O metadata_csum,64bit,flex_bg,orphan_file",
     JBD2_INCOMPAT_64BIT | JBD2_INCOMPAT_CSUM_V3, 1020},
    {"4k", 4096, 3072, "-g 2048 -O metadata_csum,^64bit,flex_bg,^orphan_file",
     JBD2_INCOMPAT_CSUM_V2, 500},
    {"fast", 1024, 4096, "-g 1024 -O metadata_csum,64bit,flex_bg,orphan_file,fast_commit",
     JBD2_INCOMPAT_64BIT | JBD2_INCOMPAT_CSUM_V3 | JBD2_INCOMPAT_FAST_COMMIT, 1020},
    {"features", 1024, 6144,
     "-g 1024 -C 2048 -O "
     "metadata_csum,64bit,flex_bg,^orphan_file,bigalloc,quota,project,ea_inode,casefold,verity",
     JBD2_INCOMPAT_64BIT | JBD2_INCOMPAT_CSUM_V3, 1},
};

static const char FIXED_NODES[] = "mkdir a\nmkdir a/b\nmkdir a/b/c\nmkdir empty\nmkdir acl\n"
                                  "mkdir full\nmkdir hashed\nmkdir deep\n"
                                  "symlink short file\nmknod device c 1 3\nmknod pipe p\n"
                                  "write /dev/null linked\nwrite /dev/null unwritten\n"
                                  "fallocate unwritten 0 19\nsif unwritten size 16000\n";

/* As on disk: version 1, then the owner, user 7, the group, the mask and the others. */
static const uint32_t ACL[] = {1, 0x70001, 0x50002, 7, 0x50004, 0x70010, 0x50020};

struct script {
    struct image file;
    FILE *out;
};

static FILE *script_begin(struct script *script)
{
    image_create(&script->file, 1);
    script->out = fopen(script->file.path, "w");
    ASSERT(script->out);
    return script->out;
}

static void script_run(struct script *script, const struct base *base)
{
    char command[128];
    ASSERT(fclose(script->out) == 0);
    snprintf(command, sizeof(command), "debugfs -w -f %s", script->file.path);
    ASSERT(image_run(&base->image, command, 0) == 0);
    image_destroy(&script->file);
}

/* debugfs leaves a hole for each block of zeros. */
static void make_striped(struct image *file, uint32_t block_bytes, unsigned extents)
{
    image_create(file, (size_t)extents * 4 * block_bytes);
    for (size_t i = 0; i < extents; i++)
        memset(file->bytes + i * 4 * block_bytes, 'x', (i < 6 ? 3 : 1) * (size_t)block_bytes);
}

static void add_long_names(FILE *out, const char *dir, unsigned count, unsigned per_block)
{
    for (unsigned i = 0; i < count; i++) {
        if (i > 0 && i % per_block == 0)
            fprintf(out, "expand_dir %s\n", dir);
        fprintf(out, "ln linked %s/%03u%0247d\n", dir, i, 0);
    }
}

static void populate(const struct base *base, uint32_t block_bytes)
{
    static const struct {
        const char *name;
        unsigned extents;
    } files[] = {{"file", 1},   {"a/file", 1}, {"four", 4},
                 {"six", 6},    {"xattrs", 1}, {"sharer", 1},
                 {"doomed", 5}, {"listed", 1}, {"fragments", MANY_EXTENTS}};
    struct image sources[ARRAY_LEN(files)];
    struct image acl;
    struct script script;
    FILE *out = script_begin(&script);
    fputs(FIXED_NODES, out);
    for (size_t i = 0; i < ARRAY_LEN(files); i++) {
        make_striped(&sources[i], block_bytes, files[i].extents);
        fprintf(out, "write %s %s\n", sources[i].path, files[i].name);
    }
    fprintf(out, "symlink long %0100d\n", 0);

    image_create(&acl, sizeof(ACL));
    memcpy(acl.bytes, ACL, sizeof(ACL));
    fprintf(out, "ea_set -r -f %s acl system.posix_acl_default\n", acl.path);
    fprintf(out, "ea_set -r -f %s acl system.posix_acl_access\n", acl.path);
    fprintf(out, "ea_set file user.small 1\nea_set file security.capability 12345678\n");
    fprintf(out, "ea_set xattrs user.small 1\nea_set xattrs user.big %0200d\n", 0);
    fprintf(out, "ea_set xattrs trusted.big %0100d\nea_set doomed user.big %0200d\n", 0, 0);

    unsigned per_block = block_bytes / 260;
    add_long_names(out, "full", per_block, per_block);
    add_long_names(out, "hashed", 3 * per_block, per_block);
    add_long_names(out, "deep", MANY_NAMES, per_block);
    script_run(&script, base);
    image_destroy(&acl);
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        image_destroy(&sources[i]);
}

/* What e2fsck would undo: a long directory without an index. */
static void add_linear_directory(const struct base *base, uint32_t block_bytes)
{
    struct script script;
    FILE *out = script_begin(&script);
    unsigned names = block_bytes / 260 + 2;
    fprintf(out, "mkdir linear\nsif linked links_count 1000\n");
    add_long_names(out, "linear", names, names - 2);
    script_run(&script, base);
}

static void add_features(const struct base *base)
{
    struct script script;
    struct image source;
    features_add_files(script_begin(&script), &source);
    script_run(&script, base);
    image_destroy(&source);
}

static void make(struct base *base, const struct recipe *recipe)
{
    /* The same bytes each time, so that an input means the same in the next run. */
    setenv("E2FSPROGS_FAKE_TIME", "1700000000", 1);
    setenv("E2FSCK_TIME", "1700000000", 1);
    base->name = recipe->name;
    size_t bytes = (size_t)recipe->blocks * recipe->block_bytes;
    image_create(&base->image, bytes);
    char options[256];
    snprintf(options, sizeof(options),
             "-b %u -I 256 -N 128 -J size=%u -U " FIXED_UUID " -E hash_seed=" FIXED_UUID
             " -O ^resize_inode %s",
             recipe->block_bytes, recipe->block_bytes / 1024, recipe->options);
    image_format(&base->image, options);
    populate(base, recipe->block_bytes);
    bool has_features = strstr(recipe->options, "quota");
    if (has_features)
        add_features(base);
    /* Builds the indexes, and counts the links. */
    ASSERT(image_run(&base->image, "e2fsck -fyD", 1) <= 1);
    add_linear_directory(base, recipe->block_bytes);
    /* Last, since it makes each of the tools wait. */
    ASSERT(!has_features || image_run(&base->image, "tune2fs -O mmp", 0) == 0);
    base_survey(base);
    if (has_features)
        features_survey(base);
    base_write_log(base, recipe->journal_features, recipe->log_start);
}

const struct base *base_get(unsigned index)
{
    static struct base bases[BASE_COUNT];
    if (!bases[index].name)
        make(&bases[index], &RECIPES[index]);
    return &bases[index];
}

const struct base *base_named(const char *name)
{
    for (unsigned index = 0; index < BASE_COUNT; index++)
        if (strcmp(name, RECIPES[index].name) == 0)
            return base_get(index);
    return NULL;
}
