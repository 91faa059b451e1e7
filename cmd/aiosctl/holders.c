/* Finding what keeps a volume mounted after one of its mounts has gone. */
#include "base/log.h"
#include "commands.h"
#include "source/mount_table.h"

#include <glob.h>
#include <stdio.h>

struct other_mount {
    uint64_t except_id;
    char *path;
};

static bool note_other_mount(struct libmnt_fs *mount, void *context)
{
    struct other_mount *other = context;
    if ((uint64_t)mnt_fs_get_id(mount) != other->except_id)
        other->path = must_strdup(mnt_fs_get_target(mount));
    return other->path != NULL;
}

char *find_other_mount(struct mount_identity mount)
{
    struct other_mount other = {.except_id = mount.id};
    mount_table_search(OWN_MOUNT_TABLE, mount.volume, note_other_mount, &other);
    return other.path;
}

static bool accept_any(struct libmnt_fs *mount UNUSED, void *context UNUSED)
{
    return true;
}

/* 0 if there is none. The daemon is named last, since it ends only with the mount. */
static pid_t find_process_that_sees(dev_t volume, pid_t daemon)
{
    glob_t tables = {0};
    glob("/proc/[0-9]*/mountinfo", GLOB_NOSORT, NULL, &tables);
    pid_t found = 0;
    for (size_t i = 0; i < tables.gl_pathc && (found == 0 || found == daemon); i++)
        if (mount_table_search(tables.gl_pathv[i], volume, accept_any, NULL))
            found = (pid_t)strtol(tables.gl_pathv[i] + strlen("/proc/"), NULL, 10);
    globfree(&tables);
    return found;
}

void name_hidden_holder(const char *mountpoint, dev_t volume, pid_t daemon)
{
    pid_t holder = find_process_that_sees(volume, daemon);
    if (holder == 0) {
        log_line("unmounted %s and wrote everything, but a detached mount or a mount namespace "
                 "that cannot be seen from here keeps the volume in use",
                 mountpoint);
        return;
    }
    char path[32];
    char name[32] = "";
    snprintf(path, sizeof(path), "/proc/%d/comm", holder);
    FILE *file = fopen(path, "re");
    if (file && fgets(name, sizeof(name), file))
        name[strcspn(name, "\n")] = '\0';
    if (file)
        fclose(file);
    log_line("unmounted %s and wrote everything, but the volume is still mounted in the mount "
             "namespace of process %d (%s)",
             mountpoint, holder, name);
}
