#include "owners/owners.h"

#include <stdio.h>
#include <unistd.h>

static void read_map(const char *path, struct id_map *map)
{
    FILE *file = fopen(path, "re");
    char line[64];
    while (file && map->count < MAX_ID_RANGES && fgets(line, sizeof(line), file)) {
        char *rest;
        map->ranges[map->count].first = strtoul(line, &rest, 10);
        strtoul(rest, &rest, 10); /* its first id outside */
        map->ranges[map->count++].count = strtoul(rest, NULL, 10);
    }
    if (file)
        fclose(file);
}

void owners_learn_mounter(struct owners *owners)
{
    /* Whatever we would allow, the kernel lets only a file's owner set an ACL, as install(1) does.
     */
    if (owners->has_new_owner && owners->uid == AS_STORED && geteuid() != 0)
        owners->uid = geteuid();
    if (owners->fakes_root) {
        read_map("/proc/self/uid_map", &owners->users);
        read_map("/proc/self/gid_map", &owners->groups);
    }
}

static bool is_missing(const struct id_map *map, uint32_t id)
{
    for (unsigned i = 0; i < map->count; i++)
        if (id - map->ranges[i].first < map->ranges[i].count)
            return false;
    return map->count > 0;
}

static bool lacks_any(const struct id_map *map)
{
    uint64_t ids = 0;
    for (unsigned i = 0; i < map->count; i++)
        ids += map->ranges[i].count;
    return map->count > 0 && ids < UINT32_MAX;
}

bool owners_hide_anything(const struct owners *owners)
{
    return owners->uid != AS_STORED || owners->gid != AS_STORED || owners->umask != AS_STORED ||
           lacks_any(&owners->users) || lacks_any(&owners->groups);
}

/* The kernel lets nobody change a file whose owner is missing, so fakeroot shows ourselves. */
uint32_t owners_stand_in(const struct owners *owners, enum field field)
{
    if (field == FIELD_MODE)
        return owners->umask == AS_STORED ? AS_STORED : ACCESSPERMS & ~owners->umask;
    if (field == FIELD_USER)
        return owners->uid == AS_STORED && lacks_any(&owners->users) ? geteuid() : owners->uid;
    return owners->gid == AS_STORED && lacks_any(&owners->groups) ? getegid() : owners->gid;
}

uint32_t owners_shown(const struct owners *owners, enum field field, uint32_t stored)
{
    bool is_hidden = owners->umask != AS_STORED;
    if (field == FIELD_USER)
        is_hidden = owners->uid != AS_STORED || is_missing(&owners->users, stored);
    if (field == FIELD_GROUP)
        is_hidden = owners->gid != AS_STORED || is_missing(&owners->groups, stored);
    return is_hidden ? owners_stand_in(owners, field) : stored;
}
