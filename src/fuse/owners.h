/* Owners and modes as the mount shows them, which need not be those on the disk. */
#pragma once

#include "base/util.h"

#include <sys/stat.h>

#define AS_STORED UINT32_MAX

enum {
    MAX_ID_RANGES = 340 /* the kernel's limit */
};

/* The ids that exist in our user namespace. */
struct id_map {
    struct {
        uint32_t first;
        uint32_t count;
    } ranges[MAX_ID_RANGES];
    unsigned count;
};

struct owners {
    bool fakes_root;
    uint32_t uid;
    uint32_t gid;
    uint32_t umask;
    struct id_map users;
    struct id_map groups;
};

void owners_learn_namespace(struct owners *owners);
void owners_show(const struct owners *owners, struct stat *attributes);
