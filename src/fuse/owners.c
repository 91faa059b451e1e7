#include "fuse/owners.h"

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

void owners_learn_namespace(struct owners *owners)
{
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

/* The kernel lets nobody change a file whose owner is missing, so fakeroot shows ourselves. */
void owners_show(const struct owners *owners, struct stat *attributes)
{
    if (owners->uid != AS_STORED)
        attributes->st_uid = owners->uid;
    else if (is_missing(&owners->users, attributes->st_uid))
        attributes->st_uid = geteuid();
    if (owners->gid != AS_STORED)
        attributes->st_gid = owners->gid;
    else if (is_missing(&owners->groups, attributes->st_gid))
        attributes->st_gid = getegid();
    if (owners->umask != AS_STORED)
        attributes->st_mode = (attributes->st_mode & S_IFMT) | (ACCESSPERMS & ~owners->umask);
}
