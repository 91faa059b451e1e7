/* The handlers that libfuse calls: each turns a request into a call of fs.h, and replies. */
#pragma once

#include "fuse/attribute_cache.h"
#include "fuse/listing_cache.h"

void add_name_handlers(struct fuse_lowlevel_ops *handlers);
void add_attribute_handlers(struct fuse_lowlevel_ops *handlers);
void add_open_handlers(struct fuse_lowlevel_ops *handlers);
void add_file_handlers(struct fuse_lowlevel_ops *handlers);
void add_ioctl_handlers(struct fuse_lowlevel_ops *handlers);
void add_volume_handlers(struct fuse_lowlevel_ops *handlers);

static inline struct server *server_of(fuse_req_t req)
{
    return fuse_req_userdata(req);
}

static inline struct fs *fs_of(fuse_req_t req)
{
    return server_of(req)->fs;
}

/* Never NULL for the node that the request is addressed to: server_dispatch() has checked that. */
static inline struct inode *inode_of(fuse_req_t req, fuse_ino_t node)
{
    const struct request *request = current_request();
    return node == request->node && request->inode ? request->inode
                                                   : server_inode(server_of(req), node);
}

/* The kernel must have locked the node. */
static inline void note_change(fuse_req_t req, fuse_ino_t node)
{
    attributes_changed(server_of(req), inode_of(req, node));
    listing_invalidate(server_of(req), inode_of(req, node));
}

static inline void refresh_attributes(fuse_req_t req, fuse_ino_t node)
{
    attributes_invalidate(server_of(req), inode_of(req, node));
}

/* The open file that the request is for. */
struct fs_file *file_of(const struct fuse_file_info *info);
struct caller caller_of(fuse_req_t req);
struct fuse_entry_param entry_parameters(fuse_req_t req, const struct fs_entry *entry);
/* `entry` is used only if `err` is 0. */
void reply_entry(fuse_req_t req, int err, const struct fs_entry *entry);
/* Tells the kernel if set-id bits were cleared. */
void refresh_mode(fuse_req_t req, struct inode *inode);
