#include "source/mount_table.h"

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

static int own_table_fd = -1;
static pthread_mutex_t own_table_mutex = PTHREAD_MUTEX_INITIALIZER;

struct mount_identity mount_identify(int folder_fd, const char *path)
{
    /* Asking for no field is allowed even on a mount that is closed to us. */
    struct statx status;
    if (statx(folder_fd, path, AT_EMPTY_PATH | AT_NO_AUTOMOUNT | AT_STATX_DONT_SYNC, 0, &status))
        return (struct mount_identity){0};
    return (struct mount_identity){makedev(status.stx_dev_major, status.stx_dev_minor),
                                   status.stx_mnt_id};
}

int mount_table_keep_open(void)
{
    return own_table_fd = open(OWN_MOUNT_TABLE, O_RDONLY | O_CLOEXEC);
}

static struct libmnt_table *read_table(const char *mountinfo)
{
    if (own_table_fd < 0 || strcmp(mountinfo, OWN_MOUNT_TABLE) != 0)
        return mnt_new_table_from_file(mountinfo);
    struct libmnt_table *table = mnt_new_table();
    pthread_mutex_lock(&own_table_mutex);
    lseek(own_table_fd, 0, SEEK_SET);
    FILE *stream = fdopen(fcntl(own_table_fd, F_DUPFD_CLOEXEC, 0), "r");
    if (stream) {
        mnt_table_parse_stream(table, stream, mountinfo);
        fclose(stream);
    }
    pthread_mutex_unlock(&own_table_mutex);
    return table;
}

bool mount_table_search(const char *mountinfo, dev_t volume,
                        bool (*visit)(struct libmnt_fs *mount, void *context), void *context)
{
    struct libmnt_table *table = read_table(mountinfo);
    struct libmnt_iter *cursor = mnt_new_iter(MNT_ITER_FORWARD);
    bool is_found = false;
    for (struct libmnt_fs *mount; !is_found && mnt_table_next_fs(table, cursor, &mount) == 0;)
        is_found = mnt_fs_get_devno(mount) == volume && visit(mount, context);
    mnt_free_iter(cursor);
    mnt_unref_table(table);
    return is_found;
}

static bool note_access(struct libmnt_fs *mount, void *access)
{
    const char *options = mnt_fs_get_fs_options(mount);
    bool is_writable = options && mnt_optstr_get_option(options, "rw", NULL, NULL) == 0;
    *(enum shown_access *)access = is_writable ? SHOWN_WRITABLE : SHOWN_READ_ONLY;
    return true;
}

enum shown_access mount_shown_access(dev_t volume)
{
    enum shown_access access = NOT_SHOWN;
    if (volume)
        mount_table_search(OWN_MOUNT_TABLE, volume, note_access, &access);
    return access;
}

static int detach_if_at(struct mount_identity mount, const char *path)
{
    struct mount_identity found = mount_identify(AT_FDCWD, path);
    if (found.volume != mount.volume || found.id != mount.id)
        return -EBUSY;
    if (umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW) == 0)
        return 0;
    char *arguments[] = {"fusermount3", "-u", "-z", "-q", "--", (char *)path, NULL};
    pid_t child;
    int status = 0;
    bool has_run = posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0 &&
                   waitpid(child, &status, 0) == child;
    return has_run && status == 0 ? 0 : -EPERM;
}

int mount_detach(struct mount_identity mount, const char *made_at)
{
    struct libmnt_table *table = mnt_new_table_from_file(OWN_MOUNT_TABLE);
    if (!table)
        return detach_if_at(mount, made_at);
    struct libmnt_iter *cursor = mnt_new_iter(MNT_ITER_FORWARD);
    const char *path = NULL;
    bool carries_others = false;
    for (struct libmnt_fs *each; mnt_table_next_fs(table, cursor, &each) == 0;) {
        if ((uint64_t)mnt_fs_get_id(each) == mount.id && mnt_fs_get_devno(each) == mount.volume)
            path = mnt_fs_get_target(each);
        carries_others |= (uint64_t)mnt_fs_get_parent_id(each) == mount.id;
    }
    int err = 0;
    if (path)
        err = carries_others ? -EBUSY : detach_if_at(mount, path);
    mnt_free_iter(cursor);
    mnt_unref_table(table);
    return err;
}
