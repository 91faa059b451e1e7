#include "lane/segments.h"

#include "lbio_uring/nvme.h"

#include <libgen.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

/* `path` is zeroed. */
static bool look_at(int fd, struct stat *status, char path[PATH_MAX])
{
    char link[32];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    return fstat(fd, status) == 0 && readlink(link, path, PATH_MAX - 1) > 0;
}

static bool describe_node(int fd, struct lane_node *node, char path[PATH_MAX])
{
    struct stat status;
    if (!look_at(fd, &status, path))
        return false;
    node->type = status.st_mode & S_IFMT;
    node->device = S_ISREG(status.st_mode) ? status.st_dev : status.st_rdev;
    node->ino = S_ISREG(status.st_mode) ? status.st_ino : 0;
    return true;
}

bool segments_describe_source(struct segments *segments, const struct device *device)
{
    struct lane_maps *maps = segments->maps;
    struct lane_source *source = &maps->source;
    source->start_bytes = device->start_bytes;
    source->drive_start_bytes = device_drive_position(device, 0);
    source->lba_bytes = device->lba_bytes;
    source->nsid = device->nvme ? device->nvme->nsid : 0;
    source->is_direct = !device_is_cached_image(device);
    if (device->nvme && !describe_node(device->fd, &source->passthrough, maps->passthrough_path))
        return false;
    return describe_node(device->claim_fds[0], &source->file, maps->file_path);
}

/* True if whoever may rename things in the folder may write to the file anyway. */
static bool guards(const struct stat *folder, const struct stat *file)
{
    mode_t renamers = folder->st_mode & S_ISVTX ? 0 : folder->st_mode & (S_IWGRP | S_IWOTH);
    mode_t writers = file->st_mode & (folder->st_gid == file->st_gid ? S_IWGRP | S_IWOTH : S_IWOTH);
    uid_t owner = folder->st_uid;
    return !(renamers & ~writers) && (owner == 0 || owner == file->st_uid || owner == geteuid());
}

static struct source_access access_to(int fd)
{
    struct stat file;
    char path[PATH_MAX] = "";
    if (!look_at(fd, &file, path))
        return (struct source_access){0};
    struct source_access access = {file.st_mode & (S_IRGRP | S_IROTH), file.st_gid, true};
    /* A segment's group bits also go to its maker's group. */
    if (geteuid() != 0 && file.st_gid != getegid() && !(access.readers & S_IROTH))
        access.readers = 0;
    for (char *folder = path; strlen(folder) > 1;) {
        struct stat status = {0};
        bool is_seen = stat(folder = dirname(folder), &status) == 0;
        access.has_guarded_path &= is_seen && guards(&status, &file);
        if (!(status.st_mode & S_IXOTH))
            access.readers &=
                status.st_gid == file.st_gid && (status.st_mode & S_IXGRP) ? S_IRGRP : 0;
    }
    return access;
}

struct source_access segments_find_access(const struct device *device)
{
    struct source_access access = access_to(device->claim_fds[0]);
    if (device->nvme)
        access.has_guarded_path &= access_to(device->fd).has_guarded_path;
    return access;
}

/* Removed at once, so that it ends with its last user. Linux still lets others attach. */
static void *create_segment(size_t bytes, int *id)
{
    *id = shmget(IPC_PRIVATE, bytes, SHM_NORESERVE | S_IRUSR | S_IWUSR);
    if (*id < 0)
        return NULL;
    void *memory = shmat(*id, NULL, 0);
    shmctl(*id, IPC_RMID, NULL);
    return memory == MAP_FAILED ? NULL : memory;
}

static void set_rights(int id, gid_t group, mode_t mode)
{
    struct shmid_ds status = {.shm_perm = {.uid = geteuid(), .gid = group, .mode = mode}};
    shmctl(id, IPC_SET, &status);
}

static void destroy_segment(char *memory, size_t bytes, size_t kept_bytes)
{
    if (!memory)
        return;
    kept_bytes = round_up(kept_bytes, getpagesize());
    madvise(memory + kept_bytes, bytes - kept_bytes, MADV_REMOVE);
    shmdt(memory);
}

void segments_create(struct segments *segments, struct source_access others)
{
    struct lane_maps *maps = segments->maps = create_segment(sizeof(*maps), &segments->maps_id);
    segments->notes = maps ? create_segment(sizeof(*segments->notes), &maps->notes_id) : NULL;
    if (!segments->notes) {
        segments_destroy(segments);
        return;
    }
    maps->source.has_guarded_path = others.has_guarded_path;
    maps->mount_serial = random_u64() | 1;
    mode_t readers = S_IRUSR | others.readers;
    gid_t group = readers & S_IRGRP ? others.group : getegid();
    set_rights(segments->maps_id, group, readers);
    set_rights(maps->notes_id, group, readers | readers >> 1);
}

void segments_destroy(struct segments *segments)
{
    destroy_segment((char *)segments->maps, sizeof(*segments->maps), 0);
    destroy_segment((char *)segments->notes, sizeof(*segments->notes), sizeof(struct lane_marks));
    *segments = (struct segments){0};
}
