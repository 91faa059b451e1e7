/*
 * Opening and closing. There is no FLUSH handler: the kernel then stops sending it. ENOSYS does the
 * same for OPENDIR and OPEN, and for their RELEASEs, for the rest of the mount.
 */
#include "fuse/handlers.h"

#include <fcntl.h>

static struct fs_file *handle_of(const struct fuse_file_info *info)
{
    return (struct fs_file *)(uintptr_t)info->fh;
}

struct fs_file *file_of(const struct fuse_file_info *info)
{
    if (info->fh)
        return handle_of(info);
    struct request *request = current_request();
    if (!request->borrowed_file)
        request->borrowed_file =
            fs_borrow_file(request->endpoint->server->fs, request->inode, info->flags);
    return request->borrowed_file;
}

static int open_file(fuse_req_t req, struct inode *inode, struct fuse_file_info *info)
{
    struct server *server = server_of(req);
    struct fs_file *file = NULL;
    int err = fs_open(server->fs, inode, info->flags, &file);
    if (err)
        return err;
    struct caller caller = caller_of(req);
    struct fs_caching caching = fs_begin_caching(server->fs, &caller, file, info->flags);
    info->fh = (uintptr_t)file;
    info->keep_cache = caching.keeps_pages;
    info->direct_io = caching.is_uncached;
    if (caching.has_new_attributes)
        attributes_invalidate(server, inode);
    return 0;
}

static void close_file(struct server *server, struct inode *inode,
                       const struct fuse_file_info *info)
{
    if (!info->fh)
        return;
    if (fs_end_caching(server->fs, handle_of(info)))
        attributes_invalidate(server, inode);
    fs_close(server->fs, handle_of(info));
}

static void handle_open(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    struct server *server = server_of(req);
    struct inode *inode = inode_of(req, node);
    enum fs_opens need = server->options->opens == OPENS_AUTO
                             ? fs_judge_opens(server->fs, server->mount.volume != 0)
                             : FS_OPENS_NEEDED;
    if (need != FS_OPENS_NEEDED)
        server->has_unseen_opens = true;
    if (need == FS_OPENS_NEEDLESS)
        server->skips_opens = true;
    int err = server->skips_opens ? -ENOSYS : 0;
    /* While it is undecided a file gets no handle, since its RELEASE might never come. */
    info->keep_cache = true;
    if (!err && (need == FS_OPENS_NEEDED || (info->flags & O_ACCMODE) != O_RDONLY))
        err = open_file(req, inode, info);
    if (err)
        fuse_reply_err(req, -err);
    else if (fuse_reply_open(req, info) != 0)
        close_file(server, inode, info);
}

static void handle_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
                          struct fuse_file_info *info)
{
    struct server *server = server_of(req);
    struct fs *fs = server->fs;
    struct caller caller = caller_of(req);
    struct new_node node = {
        .name = current_request()->is_tmpfile ? NULL : name,
        .mode = S_IFREG | (mode & ALLPERMS),
    };
    struct fs_entry entry = {0};
    int err = replacement_create(server, &caller, inode_of(req, parent), &node, &entry);
    if (node.name)
        note_change(req, parent);
    if (!err && !server->skips_opens)
        err = open_file(req, entry.inode, info);
    if (err) {
        fuse_reply_err(req, -err);
    } else {
        struct fuse_entry_param parameters = entry_parameters(req, &entry);
        if (fuse_reply_create(req, &parameters, info) == 0)
            return;
        close_file(server, entry.inode, info);
    }
    fs_forget(fs, entry.inode, 1);
}

static void handle_release(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    close_file(server_of(req), inode_of(req, node), info);
    fuse_reply_err(req, 0);
}

static void handle_opendir(fuse_req_t req, fuse_ino_t node UNUSED, struct fuse_file_info *info)
{
    struct server *server = server_of(req);
    /* A cached listing moves no access time. */
    if (server->can_skip_opendir && server->options->fs.atime != ATIME_STRICT)
        server->caches_listings = true;
    if (server->caches_listings)
        fuse_reply_err(req, ENOSYS);
    else
        fuse_reply_open(req, info);
}

void add_open_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->open = handle_open;
    handlers->create = handle_create;
    handlers->release = handle_release;
    handlers->opendir = handle_opendir;
}
