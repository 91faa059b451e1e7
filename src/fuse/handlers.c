/* What the handlers share, and those that concern the whole volume. */
#include "fuse/handlers.h"

enum {
    MAX_BACKGROUND_REQUESTS = 64
};

static bool has_group(const struct caller *caller, gid_t gid)
{
    return broker_thread_has_group(fuse_req_ctx(caller->context)->pid, gid);
}

static ssize_t peek(const struct caller *caller, struct inode *inode, uint64_t offset, void *buffer,
                    size_t bytes)
{
    return peek_pages(server_of(caller->context), inode, offset, buffer, bytes);
}

struct caller caller_of(fuse_req_t req)
{
    const struct fuse_ctx *context = fuse_req_ctx(req);
    const struct owners *owners = &server_of(req)->options->owners;
    return (struct caller){
        .uid = owners->has_new_owner ? owners->new_uid : context->uid,
        .gid = owners->has_new_owner ? owners->new_gid : context->gid,
        .umask = context->umask,
        .acts_as_root = owners->fakes_root,
        .drops_setid = current_request()->drops_setid,
        .peek = peek,
        .has_group = has_group,
        .context = req,
    };
}

struct fuse_entry_param entry_parameters(fuse_req_t req, const struct fs_entry *entry)
{
    const struct options *options = server_of(req)->options;
    pruner_note_lookup(server_of(req));
    return (struct fuse_entry_param){
        .ino = node_id_of(entry->inode),
        /* The kernel made its root with 0, and would take another for a new file. */
        .generation = node_id_of(entry->inode) == FUSE_ROOT_ID ? 0 : entry->generation,
        .attr = attributes_show(server_of(req), entry->inode),
        .attr_timeout = options->attr_timeout_s,
        .entry_timeout = fs_names_can_be_cached(fs_of(req)) ? options->entry_timeout_s : 0,
    };
}

void reply_entry(fuse_req_t req, int err, const struct fs_entry *entry)
{
    struct fs *fs = fs_of(req);
    if (err) {
        fuse_reply_err(req, -err);
        return;
    }
    struct fuse_entry_param parameters = entry_parameters(req, entry);
    if (fuse_reply_entry(req, &parameters) != 0)
        fs_forget(fs, entry->inode, 1);
}

void refresh_mode(fuse_req_t req, struct inode *inode)
{
    if (fs_take_lost_setid(inode))
        attributes_invalidate(server_of(req), inode);
}

static void handle_init(void *context, struct fuse_conn_info *connection)
{
    struct server *server = context;
    const struct options *options = server->options;
    unsigned wanted = FUSE_CAP_ASYNC_READ | FUSE_CAP_ASYNC_DIO | FUSE_CAP_DONT_MASK |
                      FUSE_CAP_IOCTL_DIR | FUSE_CAP_READDIRPLUS | FUSE_CAP_CACHE_SYMLINKS |
                      FUSE_CAP_EXPORT_SUPPORT;
    /* With POSIX_ACL the kernel checks permissions, whatever the mount says. */
    if (!options->owners.fakes_root && !options->fs.ignores_acls)
        wanted |= FUSE_CAP_POSIX_ACL;
    if (options->fs.client_owns_times)
        wanted |= FUSE_CAP_WRITEBACK_CACHE;
    connection->want = wanted & connection->capable;
    connection->max_background = MAX_BACKGROUND_REQUESTS;
    connection->max_read = options->max_read;
    /* For the times that the kernel keeps itself, under writeback_cache. */
    connection->time_gran = server->stores_whole_seconds ? NS_PER_S : 1;
    unsigned offered_readahead = connection->max_readahead;
    fuse_apply_conn_info_opts(options->connection, connection);
    /* One request at a time for each operation, and only for the pages that it touches. */
    if (options->fs.is_reproducible) {
        connection->want &= ~(FUSE_CAP_ASYNC_READ | FUSE_CAP_ASYNC_DIO);
        connection->max_readahead = 0;
    }
    server->may_widen_readahead = connection->max_readahead == offered_readahead;
    server->can_skip_opendir = connection->capable & FUSE_CAP_NO_OPENDIR_SUPPORT;
    /* libfuse's splicing skips our transports. An atomic O_TRUNC precedes the kernel's checks. */
    connection->want &= ~(FUSE_CAP_ATOMIC_O_TRUNC | FUSE_CAP_SPLICE_READ | FUSE_CAP_SPLICE_WRITE |
                          FUSE_CAP_SPLICE_MOVE);
    connection->max_write = min_u64(connection->max_write, MAX_WRITE_BYTES);
    server->max_write_bytes = connection->max_write;
}

static void handle_statfs(fuse_req_t req, fuse_ino_t node UNUSED)
{
    struct statvfs report;
    fs_statfs(fs_of(req), &report);
    fuse_reply_statfs(req, &report);
}

void add_volume_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->init = handle_init;
    handlers->statfs = handle_statfs;
}
