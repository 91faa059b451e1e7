#include "fuse/mount_flags.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <unistd.h>

struct listing {
    uint64_t wanted_id;
    bool is_found;
    bool is_shared;
    struct mount_flags flags;
};

static bool has_option(struct libmnt_fs *mount, const char *name)
{
    return mnt_fs_get_option(mount, name, NULL, NULL) == 0;
}

static bool note_mount(struct libmnt_fs *mount, void *context)
{
    struct listing *listing = context;
    unsigned long propagation = 0;
    mnt_fs_get_propagation(mount, &propagation);
    listing->is_found = true;
    listing->is_shared = propagation & MS_SHARED;
    listing->flags = (struct mount_flags){
        .atime = has_option(mount, "relatime") ? ATIME_RELATIVE : ATIME_STRICT,
        .skips_directory_atime = has_option(mount, "nodiratime"),
        .syncs_directories = has_option(mount, "sync") || has_option(mount, "dirsync"),
    };
    if (has_option(mount, "noatime"))
        listing->flags.atime = ATIME_NEVER;
    return (uint64_t)mnt_fs_get_id(mount) == listing->wanted_id;
}

static struct listing look_up(struct mount_identity mount)
{
    struct listing listing = {.wanted_id = mount.id};
    if (mount.volume)
        mount_table_search(OWN_MOUNT_TABLE, mount.volume, note_mount, &listing);
    return listing;
}

void mount_flags_read(struct mount_identity mount, struct mount_flags *flags)
{
    struct listing listing = look_up(mount);
    if (listing.is_found)
        *flags = listing.flags;
}

static int set_attributes(const char *mountpoint, struct mount_attr attributes)
{
    return mount_setattr(AT_FDCWD, mountpoint, 0, &attributes, sizeof(attributes)) ? -errno : 0;
}

/* A mount is copied to other namespaces as it is attached, and later flags do not follow it. */
static int attach_again(const char *mountpoint, struct mount_identity *mount)
{
    int clone = open_tree(AT_FDCWD, mountpoint, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (clone < 0)
        return -errno;
    int err = mount_detach(*mount, mountpoint);
    if (!err && move_mount(clone, "", AT_FDCWD, mountpoint, MOVE_MOUNT_F_EMPTY_PATH) != 0)
        err = -errno;
    if (!err)
        *mount = mount_identify(clone, "");
    close(clone);
    return err;
}

static int forbid_symlinks(const char *mountpoint, struct mount_identity *mount)
{
    int err = set_attributes(mountpoint, (struct mount_attr){.attr_set = MOUNT_ATTR_NOSYMFOLLOW});
    if (!err && look_up(*mount).is_shared)
        err = attach_again(mountpoint, mount);
    if (err)
        log_line("the option nosymfollow cannot be honoured: %s; it takes root, a user namespace, "
                 "or libfuse 3.17",
                 strerror(-err));
    return err;
}

/* Only so that the mount table tells the truth, which takes a right that we may lack. */
static void show_atime(const char *mountpoint, const struct fs_config *config)
{
    struct mount_attr attributes = {0};
    if (config->atime == ATIME_STRICT)
        attributes =
            (struct mount_attr){.attr_set = MOUNT_ATTR_STRICTATIME, .attr_clr = MOUNT_ATTR__ATIME};
    if (config->skips_directory_atime)
        attributes.attr_set |= MOUNT_ATTR_NODIRATIME;
    if (attributes.attr_set)
        set_attributes(mountpoint, attributes);
}

int mount_flags_set(const struct options *options, struct mount_identity *mount)
{
    if (!mount->volume && options->forbids_symlinks)
        return log_failure(-EOPNOTSUPP,
                           "the option nosymfollow cannot be honoured: whoever made the mount on "
                           "%s must set it",
                           options->mountpoint);
    if (mount->volume)
        show_atime(options->mountpoint, &options->fs);
    bool is_left_to_us = options->forbids_symlinks && !libfuse_knows_nosymfollow();
    return is_left_to_us ? forbid_symlinks(options->mountpoint, mount) : 0;
}
