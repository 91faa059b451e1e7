/* ioctls: those of aiosctl, the fast lane, lsattr, chattr and fstrim. */
#include "fuse/handlers.h"
#include "options/control.h"

#include <linux/fs.h>
#include <unistd.h>

#define CACHED_WRITES_QUIET_NS (20 * NS_PER_MS)
#define CACHED_WRITES_PATIENCE_NS (10 * NS_PER_S)

static void reply_filled(fuse_req_t req, int err, const void *reply, size_t bytes)
{
    if (err)
        fuse_reply_err(req, -err);
    else
        fuse_reply_ioctl(req, 0, reply, bytes);
}

static void reply_stats(fuse_req_t req, bool as_json)
{
    struct control_text reply;
    stats_format(server_of(req), as_json, reply.text, sizeof(reply.text));
    fuse_reply_ioctl(req, 0, reply.text, strlen(reply.text) + 1);
}

/* Before Linux 6.16 the syncfs() that came before this request has only queued its pages. */
static void wait_for_cached_writes(const struct server *server)
{
    uint64_t deadline_ns = monotonic_ns() + CACHED_WRITES_PATIENCE_NS;
    while (fs_client_may_hold_writes(server->fs) && monotonic_ns() < deadline_ns) {
        uint64_t ended = server->cached_writes_ended;
        fiber_sleep(CACHED_WRITES_QUIET_NS);
        if (server->cached_writes_begun == ended)
            return;
    }
}

static void reply_synced(fuse_req_t req)
{
    struct stat space = {0};
    stat("/proc/self/ns/pid", &space);
    wait_for_cached_writes(server_of(req));
    struct control_daemon reply = {space.st_ino, getpid(), -server_rest(server_of(req))};
    if (fs_has_lost_data(fs_of(req)))
        reply.sync_error = EIO;
    fuse_reply_ioctl(req, 0, &reply, sizeof(reply));
}

static void reply_outcome_file(fuse_req_t req)
{
    int fd = server_of(req)->outcome_fd;
    struct stat status = {0};
    char pid[16] = "";
    bool exists = fstat(fd, &status) == 0 && readlink("/proc/self", pid, sizeof(pid) - 1) > 0;
    struct control_outcome_file reply = {status.st_ino, (int32_t)strtol(pid, NULL, 10), fd};
    reply_filled(req, exists ? 0 : -ENOENT, &reply, sizeof(reply));
}

static void reply_why_read_only(fuse_req_t req)
{
    struct reason reason = remount_outcome(server_of(req));
    fuse_reply_ioctl(req, 0, reason.text, strlen(reason.text) + 1);
}

static bool is_from_our_master(fuse_req_t req)
{
    uid_t uid = fuse_req_ctx(req)->uid;
    return uid == 0 || uid == getuid();
}

static void trim(fuse_req_t req, struct fstrim_range range)
{
    uint64_t trimmed = 0;
    int err = is_from_our_master(req)
                  ? fs_trim(fs_of(req), range.start, range.len, range.minlen, &trimmed)
                  : -EPERM;
    range.len = trimmed;
    reply_filled(req, err, &range, sizeof(range));
}

static void remount(fuse_req_t req, struct control_remount message)
{
    if (!is_from_our_master(req)) {
        fuse_reply_err(req, EPERM);
        return;
    }
    message.text[sizeof(message.text) - 1] = '\0';
    struct reason refusal = reconfigure_options(server_of(req), message.text, message.only_checks);
    memcpy(message.text, refusal.text, sizeof(refusal.text));
    fuse_reply_ioctl(req, 0, &message, sizeof(message));
}

static void handle_control(fuse_req_t req, unsigned command)
{
    if (!is_from_our_master(req))
        fuse_reply_err(req, EPERM);
    else if (command == CONTROL_SYNC)
        reply_synced(req);
    else if (command == CONTROL_OUTCOME_FILE)
        reply_outcome_file(req);
    else if (command == CONTROL_WHY_READ_ONLY)
        reply_why_read_only(req);
    else
        reply_stats(req, command == CONTROL_STATS_JSON);
}

static void issue_ticket(fuse_req_t req, struct fs_file *file)
{
    struct lane_ticket ticket;
    int err = publisher_issue(server_of(req)->publisher, fs_of(req), file, &ticket);
    reply_filled(req, err, &ticket, sizeof(ticket));
}

/* The same flags under the numbers of FS_IOC_FSGETXATTR. */
static const struct {
    uint32_t flag;
    uint32_t extended;
} EXTENDED_FLAGS[] = {
    {FS_IMMUTABLE_FL, FS_XFLAG_IMMUTABLE}, {FS_APPEND_FL, FS_XFLAG_APPEND},
    {FS_SYNC_FL, FS_XFLAG_SYNC},           {FS_NOATIME_FL, FS_XFLAG_NOATIME},
    {FS_NODUMP_FL, FS_XFLAG_NODUMP},       {FS_PROJINHERIT_FL, FS_XFLAG_PROJINHERIT},
};

static void reply_extended(fuse_req_t req, struct inode *inode)
{
    uint32_t flags = fs_get_flags(inode);
    struct fsxattr reply = {.fsx_projid = fs_get_project(inode)};
    for (size_t i = 0; i < ARRAY_LEN(EXTENDED_FLAGS); i++)
        reply.fsx_xflags |= flags & EXTENDED_FLAGS[i].flag ? EXTENDED_FLAGS[i].extended : 0;
    fuse_reply_ioctl(req, 0, &reply, sizeof(reply));
}

static void set_flags(fuse_req_t req, fuse_ino_t node, uint32_t flags)
{
    struct caller caller = caller_of(req);
    int err = fs_set_flags(fs_of(req), &caller, inode_of(req, node), flags);
    refresh_attributes(req, node);
    reply_filled(req, err, NULL, 0);
}

static void set_extended(fuse_req_t req, fuse_ino_t node, const struct fsxattr *wanted)
{
    uint32_t flags = fs_get_flags(inode_of(req, node));
    uint32_t unknown = wanted->fsx_xflags;
    for (size_t i = 0; i < ARRAY_LEN(EXTENDED_FLAGS); i++) {
        flags &= ~EXTENDED_FLAGS[i].flag;
        flags |= unknown & EXTENDED_FLAGS[i].extended ? EXTENDED_FLAGS[i].flag : 0;
        unknown &= ~EXTENDED_FLAGS[i].extended;
    }
    struct caller caller = caller_of(req);
    int err = unknown
                  ? -EOPNOTSUPP
                  : fs_set_project(fs_of(req), &caller, inode_of(req, node), wanted->fsx_projid);
    if (err)
        fuse_reply_err(req, -err);
    else
        set_flags(req, node, flags);
}

/* Several are declared with a long and used with an int, so all of those get four bytes. */
static void handle_ioctl(fuse_req_t req, fuse_ino_t node, unsigned command, void *argument UNUSED,
                         struct fuse_file_info *info, unsigned flags UNUSED, const void *input,
                         size_t input_bytes, size_t output_bytes UNUSED)
{
    struct inode *inode = inode_of(req, node);
    if (command == CONTROL_SYNC || command == CONTROL_OUTCOME_FILE ||
        command == CONTROL_WHY_READ_ONLY || command == CONTROL_STATS_TEXT ||
        command == CONTROL_STATS_JSON)
        handle_control(req, command);
    else if (command == CONTROL_REMOUNT && input_bytes >= sizeof(struct control_remount))
        remount(req, *(const struct control_remount *)input);
    else if (command == LANE_GET_TICKET && S_ISREG(fs_inode_type(inode)))
        issue_ticket(req, file_of(info));
    else if (command == FS_IOC_GETFLAGS)
        fuse_reply_ioctl(req, 0, &(uint32_t){fs_get_flags(inode)}, sizeof(uint32_t));
    else if (command == FS_IOC_GETVERSION)
        fuse_reply_ioctl(req, 0, &(uint32_t){fs_inode_generation(inode)}, sizeof(uint32_t));
    else if (command == FS_IOC_FSGETXATTR)
        reply_extended(req, inode);
    else if (command == FS_IOC_SETFLAGS && input_bytes >= sizeof(uint32_t))
        set_flags(req, node, *(const uint32_t *)input);
    else if (command == FS_IOC_FSSETXATTR && input_bytes >= sizeof(struct fsxattr))
        set_extended(req, node, input);
    else if (command == FITRIM && input_bytes >= sizeof(struct fstrim_range))
        trim(req, *(const struct fstrim_range *)input);
    else
        fuse_reply_err(req, ENOTTY);
}

void add_ioctl_handlers(struct fuse_lowlevel_ops *handlers)
{
    handlers->ioctl = handle_ioctl;
}
