/* Requests on directories and the names in them. */
#include "format/dir_leaf.h"
#include "fuse/handlers.h"

#include <stdio.h>

/* The kernel asks for "." and ".." only on behalf of a file handle. */
static void look_up_dots(fuse_req_t req, fuse_ino_t node, bool wants_parent)
{
    struct fs_entry entry;
    int err = -ESTALE;
    if (wants_parent)
        err = fs_lookup_parent(inode_of(req, node), &entry);
    else if (node != EXT2_ROOT_INO)
        err = fs_lookup_number(fs_of(req), node == FUSE_ROOT_ID ? EXT2_ROOT_INO : node, &entry);
    reply_entry(req, err, &entry);
}

static void handle_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    if (name_is_dots(name_of(name))) {
        look_up_dots(req, parent, name[1] == '.');
        return;
    }
    struct fs_entry entry;
    int err = fs_lookup(inode_of(req, parent), name, &entry);
    /* Node 0 lets the kernel remember that the name is absent. */
    if (err == -ENOENT && fs_names_can_be_cached(fs_of(req)))
        fuse_reply_entry(req, &(struct fuse_entry_param){
                                  .entry_timeout = server_of(req)->options->negative_timeout_s});
    else
        reply_entry(req, err, &entry);
}

static void handle_forget_multi(fuse_req_t req, size_t count, struct fuse_forget_data *nodes)
{
    for (size_t i = 0; i < count; i++)
        if (nodes[i].ino != FUSE_ROOT_ID)
            fs_forget(fs_of(req), inode_of(req, nodes[i].ino), nodes[i].nlookup);
    fuse_reply_none(req);
}

static void handle_forget(fuse_req_t req, fuse_ino_t node, uint64_t lookups)
{
    handle_forget_multi(req, 1, &(struct fuse_forget_data){node, lookups});
}

static void make_node(fuse_req_t req, fuse_ino_t parent, const struct new_node *node)
{
    struct caller caller = caller_of(req);
    struct fs_entry entry;
    int err = replacement_create(server_of(req), &caller, inode_of(req, parent), node, &entry);
    note_change(req, parent);
    reply_entry(req, err, &entry);
}

static void handle_mknod(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
                         dev_t device)
{
    make_node(req, parent, &(struct new_node){.name = name, .mode = mode, .device = device});
}

static void handle_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode)
{
    make_node(req, parent, &(struct new_node){.name = name, .mode = S_IFDIR | (mode & ALLPERMS)});
}

static void handle_symlink(fuse_req_t req, const char *target, fuse_ino_t parent, const char *name)
{
    make_node(req, parent, &(struct new_node){.name = name, .mode = S_IFLNK, .target = target});
}

static void handle_link(fuse_req_t req, fuse_ino_t node, fuse_ino_t parent, const char *name)
{
    if (!inode_of(req, node)) {
        fuse_reply_err(req, ESTALE);
        return;
    }
    struct caller caller = caller_of(req);
    struct fs_entry entry;
    int err = replacement_link(server_of(req), &caller, inode_of(req, node), inode_of(req, parent),
                               name, &entry);
    note_change(req, parent);
    reply_entry(req, err, &entry);
}

static void handle_unlink(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    int err = replacement_unlink(server_of(req), inode_of(req, parent), name);
    note_change(req, parent);
    fuse_reply_err(req, -err);
}

static void handle_rmdir(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    int err = fs_rmdir(fs_of(req), inode_of(req, parent), name);
    note_change(req, parent);
    fuse_reply_err(req, -err);
}

/* The kernel holds the directory's lock, so the name still leads to what was moved there. */
static void note_arrival(fuse_req_t req, struct inode *dir, const char *name, bool is_new_parent)
{
    struct fs_entry entry;
    if (fs_lookup(dir, name, &entry) != 0)
        return;
    attributes_changed(server_of(req), entry.inode);
    if (is_new_parent)
        listing_invalidate(server_of(req), entry.inode);
    fs_forget(fs_of(req), entry.inode, 1);
}

static void handle_rename(fuse_req_t req, fuse_ino_t parent, const char *name,
                          fuse_ino_t new_parent, const char *new_name, unsigned flags)
{
    struct caller caller = caller_of(req);
    struct rename rename = {inode_of(req, parent), name, inode_of(req, new_parent), new_name,
                            flags};
    if (!rename.to_dir) {
        fuse_reply_err(req, ESTALE);
        return;
    }
    int err = replacement_rename(server_of(req), &caller, &rename);
    note_change(req, parent);
    note_change(req, new_parent);
    if (!err)
        note_arrival(req, rename.to_dir, new_name, parent != new_parent);
    if (!err && (flags & RENAME_EXCHANGE))
        note_arrival(req, rename.from_dir, name, parent != new_parent);
    fuse_reply_err(req, -err);
}

static void handle_readlink(fuse_req_t req, fuse_ino_t node)
{
    char *target = NULL;
    int err = fs_readlink(fs_of(req), inode_of(req, node), &target);
    if (err)
        fuse_reply_err(req, -err);
    else
        fuse_reply_readlink(req, target);
    free(target);
}

struct dir_reply {
    fuse_req_t req;
    struct listing_reply listing;
    bool with_attributes;
    char *buffer;
    size_t used;
    size_t capacity;
    struct inode **looked_up; /* to be forgotten if the reply never arrives */
    size_t looked_up_count;
    size_t looked_up_capacity;
};

/*
 * An inode that cannot be read is still listed; the error is for whoever looks it up. Past the
 * limit on inodes, one that nobody has asked for would only displace another.
 */
static void look_up_item(struct dir_reply *reply, const struct dir_item *item,
                         struct fuse_entry_param *parameters)
{
    struct fs_entry entry;
    if (name_is_dots(item->name) || fs_has_too_many_inodes(fs_of(reply->req)) ||
        fs_readdir_entry(reply->listing.dir, item, &entry) != 0)
        return;
    *parameters = entry_parameters(reply->req, &entry);
    reply->looked_up = grow_array(reply->looked_up, &reply->looked_up_capacity,
                                  reply->looked_up_count + 1, sizeof(*reply->looked_up));
    reply->looked_up[reply->looked_up_count++] = entry.inode;
}

static bool add_item(void *context, const struct dir_item *item)
{
    struct dir_reply *reply = context;
    char name[EXT2_NAME_LEN + 1];
    *(char *)mempcpy(name, item->name.text, item->name.length) = '\0';
    struct fuse_entry_param parameters = {.attr = {.st_ino = item->ino, .st_mode = item->type}};
    char *at = reply->buffer + reply->used;
    size_t room = reply->capacity - reply->used;
    off_t next = (off_t)item->next_cookie;

    size_t needed = reply->with_attributes
                        ? fuse_add_direntry_plus(reply->req, NULL, 0, name, NULL, 0)
                        : fuse_add_direntry(reply->req, at, room, name, &parameters.attr, next);
    if (needed > room)
        return false;
    if (reply->with_attributes) {
        look_up_item(reply, item, &parameters);
        fuse_add_direntry_plus(reply->req, at, room, name, &parameters, next);
    }
    reply->used += needed;
    listing_add_entry(&reply->listing, item);
    return true;
}

static void list_directory(fuse_req_t req, fuse_ino_t node, size_t bytes, off_t cookie,
                           bool with_attributes)
{
    struct fs *fs = fs_of(req);
    struct dir_reply reply = {
        .req = req,
        .listing = listing_begin_reply(inode_of(req, node), cookie),
        .with_attributes = with_attributes,
        .buffer = must_alloc(bytes),
        .capacity = bytes,
    };
    int err = fs_readdir(fs, reply.listing.dir, cookie, add_item, &reply);
    listing_end_reply(server_of(req), &reply.listing, !err && reply.used == 0);
    fs_expect_listings(fs, reply.looked_up, reply.looked_up_count);
    /* What came before an error is sent, and the next request meets the error again. */
    if (err && reply.used == 0)
        fuse_reply_err(req, -err);
    else if (fuse_reply_buf(req, reply.buffer, reply.used) != 0)
        for (size_t i = 0; i < reply.looked_up_count; i++)
            fs_forget(fs, reply.looked_up[i], 1);
    free(reply.looked_up);
    free(reply.buffer);
}

static void handle_readdir(fuse_req_t req, fuse_ino_t node, size_t bytes, off_t cookie,
                           struct fuse_file_info *info UNUSED)
{
    list_directory(req, node, bytes, cookie, false);
}

static void handle_readdirplus(fuse_req_t req, fuse_ino_t node, size_t bytes, off_t cookie,
                               struct fuse_file_info *info UNUSED)
{
    list_directory(req, node, bytes, cookie, true);
}

void add_name_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->lookup = handle_lookup;
    handlers->forget = handle_forget;
    handlers->forget_multi = handle_forget_multi;
    handlers->mknod = handle_mknod;
    handlers->mkdir = handle_mkdir;
    handlers->symlink = handle_symlink;
    handlers->link = handle_link;
    handlers->unlink = handle_unlink;
    handlers->rmdir = handle_rmdir;
    handlers->rename = handle_rename;
    handlers->readlink = handle_readlink;
    handlers->readdir = handle_readdir;
    handlers->readdirplus = handle_readdirplus;
}
