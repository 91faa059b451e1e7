/* stat, chmod, chown, truncate and times. */
#include "fs/internal.h"

#define RELATIME_MAX_AGE_S (24 * 60 * 60)

void fs_getattr(struct inode *inode, struct stat *attributes)
{
    const struct inode_record *record = &inode->record;
    uint32_t block_bytes = inode->volume->geometry.block_bytes;
    inode_lock_shared(inode);
    if (as_node(inode)->times_good_until_ns != 0)
        as_node(inode)->times_good_until_ns = 0;
    *attributes = (struct stat){
        .st_ino = inode->ino,
        .st_mode = record->mode,
        .st_nlink = record->links,
        .st_uid = record->uid,
        .st_gid = record->gid,
        .st_rdev = S_ISCHR(inode->type) || S_ISBLK(inode->type) ? inode_record_device(record) : 0,
        .st_size = inode->size,
        .st_blksize = block_bytes,
        .st_atim = record->atime,
        .st_mtim = record->mtime,
        .st_ctim = record->ctime,
    };
    /* Delayed first: a block on its way from one count to the other must not be missed. */
    uint64_t blocks = as_file(inode)->delayed_blocks;
    attributes->st_blocks = (blocks + map_block_count(&inode->map)) * (block_bytes / S_BLKSIZE);
    /* Programs take a file without blocks for one hole. */
    if (has_flags(inode, EXT4_INLINE_DATA_FL))
        attributes->st_blocks += div_round_up(inode->size, S_BLKSIZE);
    if (attributes->st_blocks == 0 && client_may_hide_data(inode))
        attributes->st_blocks = block_bytes / S_BLKSIZE;
    inode_unlock(inode);
}

struct timespec fs_birth_time(struct inode *inode)
{
    inode_lock_shared(inode);
    struct timespec birth = inode->record.birth;
    inode_unlock(inode);
    return birth;
}

static bool is_before(struct timespec a, struct timespec b)
{
    return a.tv_sec < b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec < b.tv_nsec);
}

static bool atime_is_due(const struct fs *fs, const struct inode *inode)
{
    const struct inode_record *record = &inode->record;
    if (has_flags(inode, EXT2_NOATIME_FL))
        return false;
    return fs->config.atime == ATIME_STRICT || !is_before(record->mtime, record->atime) ||
           !is_before(record->ctime, record->atime) ||
           time(NULL) - record->atime.tv_sec >= RELATIME_MAX_AGE_S;
}

void fs_pause_access_times(struct fs *fs, bool are_paused)
{
    fs->are_access_times_paused = are_paused;
}

bool atime_would_move(struct fs *fs, struct inode *inode)
{
    /* Which reads reach us depends on the client's cache. */
    if (fs->config.is_reproducible || fs->config.atime == ATIME_NEVER ||
        fs->are_access_times_paused || fs_is_read_only(fs) ||
        (fs->config.skips_directory_atime && S_ISDIR(inode->type)))
        return false;
    inode_lock_shared(inode);
    bool is_due = atime_is_due(fs, inode);
    inode_unlock(inode);
    return is_due;
}

void touch_atime(struct fs *fs, struct inode *inode)
{
    if (!atime_would_move(fs, inode) || fs_wake(fs) != 0)
        return;
    inode_lock(inode);
    inode_expand(inode, SPACE_USER);
    inode->record.atime = inode_now(inode);
    inode->has_stale_times = true;
    flusher_queue(inode);
    inode_unlock(inode);
    fs_end_minor_change(fs);
}

static mode_t setid_bits_to_drop(const struct caller *caller, const struct inode *inode)
{
    mode_t mode = inode->record.mode;
    if (!caller->drops_setid || S_ISDIR(mode))
        return 0;
    bool drops_setgid = (mode & S_ISGID) &&
                        ((mode & S_IXGRP) ||
                         (!caller_is_root(caller) && !caller_in_group(caller, inode->record.gid)));
    return (mode & S_ISUID) | (drops_setgid ? S_ISGID : 0);
}

bool may_have_privileges(const struct caller *caller, const struct inode *inode)
{
    return !inode->lacks_capability || setid_bits_to_drop(caller, inode);
}

int drop_privileges(struct fs *fs, const struct caller *caller, struct inode *inode)
{
    struct xattr_key capability = {XATTR_SPACE_SECURITY, name_of("capability")};
    if (!inode->lacks_capability) {
        uint8_t *value = NULL;
        size_t bytes;
        int err = xattr_get(inode, capability, &value, &bytes);
        free(value);
        if (err && err != -ENODATA)
            return err;
        inode->lacks_capability = err == -ENODATA;
    }
    mode_t dropped = setid_bits_to_drop(caller, inode);
    if (inode->lacks_capability && !dropped)
        return 0;

    struct handle handle;
    int err = journal_start(fs->journal, xattr_credits(inode, 0), &handle);
    if (err)
        return err;
    if (!inode->lacks_capability)
        err = xattr_apply(&handle, inode,
                          &(struct xattr_change){.key = capability, .space_class = SPACE_POOL});
    if (!err && dropped) {
        inode->record.mode &= ~dropped;
        as_node(inode)->has_lost_setid = true;
    }
    return inode_store_and_stop(&handle, inode, err);
}

static void set_time(const struct inode *inode, struct timespec *field, struct timespec wanted,
                     struct timespec now)
{
    *field =
        wanted.tv_nsec == UTIME_NOW ? now : inode_time_clamp(inode->record.extra_bytes, wanted);
}

int transfer_quota(struct fs *fs, const struct caller *caller, struct inode *inode,
                   const struct inode_record *wanted)
{
    return quota_transfer(inode, wanted, as_file(inode)->delayed_blocks,
                          caller_space_class(fs, caller));
}

static int bill_new_owner(struct fs *fs, const struct caller *caller, struct inode *inode,
                          unsigned which, const struct stat *wanted)
{
    struct inode_record owned = inode->record;
    owned.uid = which & SET_UID ? wanted->st_uid : owned.uid;
    owned.gid = which & SET_GID ? wanted->st_gid : owned.gid;
    return transfer_quota(fs, caller, inode, &owned);
}

static int set_fields(struct fs *fs, const struct caller *caller, struct inode *inode,
                      unsigned which, const struct stat *wanted)
{
    struct inode_record *record = &inode->record;
    inode_expand(inode, caller_space_class(fs, caller));
    struct handle handle;
    int err = journal_start(fs->journal, xattr_credits(inode, 0) + QUOTA_CREDITS, &handle);
    if (err)
        return err;
    if (which & SET_MODE)
        err = inode_acl_chmod(&handle, inode, wanted->st_mode, caller_space_class(fs, caller));
    if (err)
        return inode_store_and_stop(&handle, inode, err);

    struct timespec now = inode_now(inode);
    /* A kernel that owns the times sends them with a size, unless it left them as they were. */
    bool moves_times = !(which & SET_SIZE) || !fs->config.client_owns_times;
    if (moves_times)
        record->ctime = now;
    if (which & SET_UID)
        record->uid = wanted->st_uid;
    if (which & SET_GID)
        record->gid = wanted->st_gid;
    if (moves_times && (which & SET_SIZE))
        record->mtime = now;
    if (which & SET_ATIME)
        set_time(inode, &record->atime, wanted->st_atim, now);
    if (which & SET_MTIME)
        set_time(inode, &record->mtime, wanted->st_mtim, now);
    if (which & SET_CTIME)
        set_time(inode, &record->ctime, wanted->st_ctim, now);
    return inode_store_and_stop(&handle, inode, 0);
}

static int check_setattr(const struct inode *inode, unsigned which, const struct stat *wanted)
{
    /* An append-only file may be touched; a kernel that owns the times also sends its ctime. */
    bool backdates = ((which & SET_ATIME) && wanted->st_atim.tv_nsec != UTIME_NOW) ||
                     ((which & SET_MTIME) && wanted->st_mtim.tv_nsec != UTIME_NOW);
    bool alters =
        (which & (SET_MODE | SET_UID | SET_GID | SET_SIZE)) || (backdates && !(which & SET_CTIME));
    if (has_flags(inode, EXT2_IMMUTABLE_FL) || (has_flags(inode, EXT2_APPEND_FL) && alters))
        return -EPERM;
    if (!(which & SET_SIZE))
        return 0;
    if (S_ISDIR(inode->type))
        return -EISDIR;
    if (has_flags(inode, EXT4_ENCRYPT_FL))
        return -ENOKEY;
    if (file_has_verity(inode))
        return -EPERM;
    return S_ISREG(inode->type) && wanted->st_size >= 0 ? 0 : -EINVAL;
}

static int change_attributes(struct fs *fs, const struct caller *caller, struct inode *inode,
                             unsigned which, const struct stat *wanted)
{
    int err = check_setattr(inode, which, wanted);
    if (!err && (which & (SET_UID | SET_GID | SET_SIZE)) && !(which & KEEP_PRIVILEGES) &&
        !S_ISDIR(inode->type))
        err = drop_privileges(fs, caller, inode);
    if (!err && (which & SET_SIZE))
        err = file_truncate(inode, wanted->st_size);
    bool changes_owner = which & (SET_UID | SET_GID);
    if (!err && changes_owner)
        err = bill_new_owner(fs, caller, inode, which, wanted);
    if (err)
        return err;
    err = set_fields(fs, caller, inode, which, wanted);
    if (err && changes_owner)
        quota_transfer(inode, &inode->record, as_file(inode)->delayed_blocks, SPACE_PROMISED);
    return err;
}

/* On success the inode takes over `sums`. */
static int try_setattr(struct fs *fs, const struct caller *caller, struct inode *inode,
                       unsigned which, const struct stat *wanted, struct page_sums *sums)
{
    struct range_lock lock;
    if (which & SET_SIZE) {
        fs->rest.long_changes++;
        range_lock_whole(&lock, inode);
        bypass_withdraw(fs, inode);
    }
    inode_lock(inode);
    int err = change_attributes(fs, caller, inode, which, wanted);
    if (!err && sums)
        page_sums_replace(inode, sums);
    inode_unlock(inode);
    if (which & SET_SIZE) {
        range_unlock(&lock);
        fs->rest.long_changes--;
    }
    return err;
}

int fs_setattr(struct fs *fs, const struct caller *caller, struct inode *inode, unsigned which,
               const struct stat *wanted)
{
    /* A kernel that owns the times writes its pages back first. */
    bool dates_contents = (which & SET_MTIME) && wanted->st_mtim.tv_nsec != UTIME_NOW &&
                          !fs->config.client_owns_times;
    struct page_sums *sums =
        dates_contents ? page_sums_take(fs, caller, inode, SUMS_FOR_MTIME) : NULL;
    if (fs_is_read_only(fs) || fs_wake(fs) != 0) {
        free(sums);
        return -EROFS;
    }
    unsigned tries = 0;
    int err;
    do
        err = try_setattr(fs, caller, inode, which, wanted, sums);
    while (fs_should_retry(fs, err, &tries));
    if (err)
        free(sums);
    return fs_end_change(fs, err);
}
