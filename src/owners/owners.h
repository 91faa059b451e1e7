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
    bool has_new_owner; /* which new files are stored with, whoever makes them */
    uint32_t new_uid;
    uint32_t new_gid;
    struct id_map users;
    struct id_map groups;
};

enum field {
    FIELD_USER,
    FIELD_GROUP,
    FIELD_MODE, /* without the type */
    FIELD_COUNT,
    ID_FIELD_COUNT = FIELD_MODE,
};

static inline mode_t setid_bit_of(enum field field)
{
    return field == FIELD_USER ? S_ISUID : S_ISGID;
}

void owners_learn_mounter(struct owners *owners);
bool owners_hide_anything(const struct owners *owners);
/* What is shown in the place of every hidden value, or AS_STORED if none is hidden. */
uint32_t owners_stand_in(const struct owners *owners, enum field field);
uint32_t owners_shown(const struct owners *owners, enum field field, uint32_t stored);
