#include "base/cgroup.h"

#include <limits.h>
#include <stdio.h>

/* A file that is missing, or says "max", sets no limit. */
static uint64_t read_limit(const char *folder, const char *name)
{
    char path[PATH_MAX + 64];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return UINT64_MAX;
    char line[32];
    uint64_t limit = fgets(line, sizeof(line), file) ? strtoull(line, NULL, 10) : 0;
    fclose(file);
    return limit ? limit : UINT64_MAX;
}

/* Up to the root, which is all that a container may have mounted of its group. */
static uint64_t lowest_limit(const char *root, const char *group, const char *name)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof(folder), "%s%s", root, group);
    uint64_t lowest = read_limit(folder, name);
    for (char *slash; (slash = strrchr(folder + strlen(root), '/'));) {
        *slash = '\0';
        lowest = min_u64(lowest, read_limit(folder, name));
    }
    return lowest;
}

uint64_t cgroup_memory_limit(void)
{
    uint64_t lowest = UINT64_MAX;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return lowest;
    char line[PATH_MAX];
    while (fgets(line, sizeof(line), groups)) {
        line[strcspn(line, "\n")] = '\0';
        const char *version_1 = strstr(line, ":memory:");
        if (strncmp(line, "0::", 3) == 0) {
            lowest = min_u64(lowest, lowest_limit("/sys/fs/cgroup", line + 3, "memory.max"));
            lowest = min_u64(lowest, lowest_limit("/sys/fs/cgroup", line + 3, "memory.high"));
        } else if (version_1) {
            lowest = min_u64(lowest,
                             lowest_limit("/sys/fs/cgroup/memory", version_1 + strlen(":memory:"),
                                          "memory.limit_in_bytes"));
        }
    }
    fclose(groups);
    return lowest;
}
