/* Steps on an open file's data and attributes, whether it has a name or not. */
#include "actor.h"
#include "hooks.h"
#include "inode/inline.h"
#include "oracle.h"

#include <fcntl.h>

static int write_data(struct actor *actor, struct slot *slot, uint64_t offset, const uint8_t *data,
                      uint64_t bytes, int flags)
{
    bytes = min_u64(bytes, MAX_FILE_BYTES - min_u64(offset, MAX_FILE_BYTES));
    struct event event = {
        .kind = EVENT_WRITTEN,
        .began_at = now(actor),
        .offset = offset,
        .data = data,
    };
    ssize_t written =
        fs_write(actor->workload->fs, &ROOT, slot->file, offset, event.data, bytes, flags);
    if (written <= 0)
        return (int)written;
    event.bytes = written;
    slot->size = max_u64(slot->size, offset + written);
    record(actor, slot, event);
    return 0;
}

static int write_at(struct actor *actor, struct slot *slot, uint64_t offset, uint64_t bytes)
{
    uint64_t skip = below(actor, MAX_FILE_BYTES);
    if (below(actor, 5) != 0)
        return write_data(actor, slot, offset, noise + skip, bytes, 0);
    /* Only whole blocks go to the drive in place. */
    uint64_t unit = below(actor, 3) ? BLOCK : 1;
    return write_data(actor, slot, offset / unit * unit, noise + skip / unit * unit,
                      round_up(bytes, unit), O_DIRECT);
}

/* A block that, in the log, would pass for one of the log's own. */
int write_magic(struct actor *actor, struct slot *slot)
{
    uint64_t offset = below(actor, slot->size + 1) / BLOCK * BLOCK;
    return write_data(actor, slot, offset, noise, 4 + below(actor, BLOCK), 0);
}

int append(struct actor *actor, struct slot *slot)
{
    return write_at(actor, slot, slot->size, 1 + below(actor, 6 * KIB));
}

int overwrite(struct actor *actor, struct slot *slot)
{
    return write_at(actor, slot, below(actor, slot->size + 1), 1 + below(actor, 12 * KIB));
}

int write_in_bulk(struct actor *actor, struct slot *slot)
{
    return write_at(actor, slot, below(actor, MAX_FILE_BYTES / 2),
                    below(actor, MAX_FILE_BYTES / 2));
}

/* Enough extents for a tree, whose blocks are later freed and reused. */
int scatter(struct actor *actor, struct slot *slot)
{
    int err = 0;
    for (unsigned i = 0; !err && i < 12; i++)
        err = write_at(actor, slot, below(actor, MAX_FILE_BYTES), 1 + below(actor, KIB));
    return err;
}

/* Growing or punching an inline file takes a block, and without one changes nothing. */
static bool stayed_inline(const struct slot *slot, int err)
{
    return err == -ENOSPC && inode_is_inline(slot->inode);
}

int resize(struct actor *actor, struct slot *slot)
{
    uint64_t size = below(actor, 3) ? below(actor, min_u64(slot->size * 2 + 1, MAX_FILE_BYTES)) : 0;
    struct event event = {.kind = EVENT_TRUNCATED, .began_at = now(actor), .offset = size};
    maybe_split_transactions(actor, slot);
    int err = fs_setattr(actor->workload->fs, &ROOT, slot->inode, SET_SIZE,
                         &(struct stat){.st_size = size});
    hooks_stop_splitting();
    if (size > slot->size && stayed_inline(slot, err))
        return err;
    slot->size = size;
    record(actor, slot, event);
    return err == -ENOSPC ? -EPROTO : err;
}

int reshape(struct actor *actor, struct slot *slot)
{
    static const int modes[] = {0, FALLOC_FL_PUNCH_HOLE, FALLOC_FL_ZERO_RANGE};
    int mode = modes[below(actor, ARRAY_LEN(modes))];
    struct event event = {
        .kind = EVENT_ZEROED,
        .began_at = now(actor),
        .offset = below(actor, min_u64(slot->size + 1, MAX_FILE_BYTES - 48 * KIB)),
        .bytes = 1 + below(actor, 48 * KIB),
    };
    struct fs *fs = actor->workload->fs;
    int err =
        fs_fallocate(fs, &ROOT, slot->file, mode | FALLOC_FL_KEEP_SIZE, event.offset, event.bytes);
    if (mode == 0)
        return err == -EOPNOTSUPP ? 0 : err;
    /* It may have zeroed a part; make that all, so that the history stays exact. */
    if (err == -ENOSPC || err == -EOPNOTSUPP)
        err = fs_fallocate(fs, &ROOT, slot->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                           event.offset, event.bytes);
    if (stayed_inline(slot, err))
        return err;
    record(actor, slot, event);
    return err == -ENOSPC ? -EPROTO : err;
}

/* No crash shows what a file without a name holds, so it is checked while it lives. */
int read_back(struct actor *actor, struct slot *slot)
{
    struct fs *fs = actor->workload->fs;
    if (below(actor, 4) == 0)
        evict_everything(fs);
    uint8_t *contents = must_alloc(MAX_FILE_BYTES);
    ssize_t size = read_into(fs, slot->file, 0, MAX_FILE_BYTES, contents);
    struct found_file found = {.path = "an open file", .contents = contents, .size = size};
    if (size < 0 || !contents_are_current(slot->history, &found))
        actor->workload->history->has_bad_read = true;
    free(contents);
    return 0;
}

int sync_file(struct actor *actor, struct slot *slot)
{
    bool data_only = below(actor, 2);
    uint64_t began_at = now(actor);
    int err = fs_fsync(actor->workload->fs, slot->file, data_only);
    if (slot->naming != NAMED)
        return err;
    record(actor, slot, (struct event){.kind = EVENT_DATA_SYNCED, .began_at = began_at});
    if (!data_only)
        record(actor, slot, (struct event){.kind = EVENT_NAMES_SYNCED, .began_at = began_at});
    return err;
}

int change_mode(struct actor *actor, struct slot *slot)
{
    struct event event = {.kind = EVENT_MODE_SET, .began_at = now(actor)};
    slot->permissions = below(actor, ACCESSPERMS + 1);
    int err = fs_setattr(actor->workload->fs, &ROOT, slot->inode, SET_MODE,
                         &(struct stat){.st_mode = S_IFREG | slot->permissions});
    record(actor, slot, event);
    return err == -ENOSPC ? -EPROTO : err;
}

static int set_xattr(struct actor *actor, struct slot *slot, const uint8_t *value)
{
    struct event event = {.kind = EVENT_XATTR_SET, .began_at = now(actor), .data = value};
    int err =
        fs_setxattr(actor->workload->fs, &ROOT, slot->inode, XATTR_NAME, value, xattr_bytes, 0);
    if (err)
        return err;
    slot->has_xattr = value != NULL;
    record(actor, slot, event);
    return 0;
}

int remove_xattr(struct actor *actor, struct slot *slot)
{
    return slot->has_xattr ? set_xattr(actor, slot, NULL) : 0;
}

int toggle_xattr(struct actor *actor, struct slot *slot)
{
    /* See prepare_removal(). */
    bool is_inline_orphan = slot->naming != NAMED && inode_is_inline(slot->inode);
    if (is_inline_orphan || below(actor, 2))
        return remove_xattr(actor, slot);
    return set_xattr(actor, slot, noise + below(actor, MAX_FILE_BYTES));
}
