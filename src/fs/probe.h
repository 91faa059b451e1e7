/* Looking at a volume without mounting it. Calls come from fibers, and log why they fail. */
#pragma once

#include "base/log.h"
#include "format/superblock.h"

struct device;
struct source_options;

struct fs_verdict {
    struct geometry geometry;
    struct ext2_super_block super;
    char read_only_features[256]; /* their names; if there are any, the device must be read-only */
    bool needs_replay;
};

void fs_name_features(const struct ext2_super_block *super, char *names, size_t capacity);
/* Says whether the volume can be mounted, without writing to it. */
int fs_probe(struct device *device, struct fs_verdict *verdict);

/* The same, and it attaches an external journal if it finds one. */
int fs_probe_with_journal(struct device *device, const struct source_options *options,
                          struct fs_verdict *verdict);

struct fs_inspection {
    struct reason flaw; /* damage that rules out writing; it may be empty */
    bool has_wrong_counts;
    bool has_fast_commits; /* Linux's, in a dirty journal */
};

/* Goes on to the descriptors and the journal. Only reads. */
int fs_inspect(struct device *device, const struct fs_verdict *verdict,
               struct fs_inspection *inspection);
