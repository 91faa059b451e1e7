/* Requests on an inode's attributes, plain and extended. */
#include "fuse/handlers.h"

static void handle_getattr(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info UNUSED)
{
    struct stat attributes = attributes_show(server_of(req), inode_of(req, node));
    fuse_reply_attr(req, &attributes, server_of(req)->options->attr_timeout_s);
}

static void handle_setattr(fuse_req_t req, fuse_ino_t node, struct stat *wanted, int valid,
                           struct fuse_file_info *info)
{
    static const struct {
        int theirs;
        enum attribute ours;
    } fields[] = {
        {FUSE_SET_ATTR_MODE, SET_MODE},   {FUSE_SET_ATTR_UID, SET_UID},
        {FUSE_SET_ATTR_GID, SET_GID},     {FUSE_SET_ATTR_SIZE, SET_SIZE},
        {FUSE_SET_ATTR_ATIME, SET_ATIME}, {FUSE_SET_ATTR_MTIME, SET_MTIME},
        {FUSE_SET_ATTR_CTIME, SET_CTIME},
    };
    unsigned which = 0;
    for (size_t i = 0; i < ARRAY_LEN(fields); i++)
        which |= valid & fields[i].theirs ? fields[i].ours : 0;
    if (valid & FUSE_SET_ATTR_ATIME_NOW)
        wanted->st_atim.tv_nsec = UTIME_NOW;
    if (valid & FUSE_SET_ATTR_MTIME_NOW)
        wanted->st_mtim.tv_nsec = UTIME_NOW;

    struct caller caller = caller_of(req);
    int err = owner_guard_setattr(&server_of(req)->owner_guard, fs_of(req), &caller,
                                  inode_of(req, node), which, wanted);
    /* The next listing is due to move the access time. */
    listing_invalidate(server_of(req), inode_of(req, node));
    if (err) {
        /* A size may have been set all the same, or a mode without its set-id bits. */
        refresh_attributes(req, node);
        fuse_reply_err(req, -err);
    } else {
        handle_getattr(req, node, info);
    }
}

/* With no room at all, the caller asks only for the size. */
static void reply_value(fuse_req_t req, int err, const void *value, size_t bytes, size_t room)
{
    if (err)
        fuse_reply_err(req, -err);
    else if (room == 0)
        fuse_reply_xattr(req, bytes);
    else if (bytes > room)
        fuse_reply_err(req, ERANGE);
    else
        fuse_reply_buf(req, value, bytes);
}

static void handle_getxattr(fuse_req_t req, fuse_ino_t node, const char *name, size_t room)
{
    uint8_t *value = NULL;
    size_t bytes = 0;
    int err = fs_getxattr(inode_of(req, node), name, &value, &bytes);
    reply_value(req, err, value, bytes, room);
    free(value);
}

static void handle_listxattr(fuse_req_t req, fuse_ino_t node, size_t room)
{
    struct caller caller = caller_of(req);
    char *names;
    size_t bytes;
    int err = fs_listxattr(&caller, inode_of(req, node), &names, &bytes);
    reply_value(req, err, names, bytes, room);
    free(names);
}

static void handle_setxattr(fuse_req_t req, fuse_ino_t node, const char *name, const char *value,
                            size_t bytes, int flags)
{
    struct caller caller = caller_of(req);
    int err = owner_guard_setxattr(&server_of(req)->owner_guard, fs_of(req), &caller,
                                   inode_of(req, node), name, value, bytes, flags);
    /* Under fakeroot the kernel does not know that an ACL sets the mode. */
    if (caller.acts_as_root)
        refresh_attributes(req, node);
    else
        note_change(req, node);
    fuse_reply_err(req, -err);
}

static void handle_removexattr(fuse_req_t req, fuse_ino_t node, const char *name)
{
    handle_setxattr(req, node, name, NULL, 0, 0);
}

void add_attribute_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->getattr = handle_getattr;
    handlers->setattr = handle_setattr;
    handlers->getxattr = handle_getxattr;
    handlers->listxattr = handle_listxattr;
    handlers->setxattr = handle_setxattr;
    handlers->removexattr = handle_removexattr;
}
