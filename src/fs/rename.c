/*
 * Rename. Everyone else locks a directory and then only what lies below it. Locking two directories
 * in any other relation takes the rename lock, which also freezes the shape of the tree. After that
 * come the two parents, an ancestor first and else by number; then the two inodes, directories
 * first and else by number.
 */
#include "fs/internal.h"

#include <stdio.h>

/* Two names, two "..", four inodes and a new entry. */
#define RENAME_CREDITS (4 * DIR_EDIT_CREDITS + 4 * INODE_STORE_CREDITS + DIR_ADD_CREDITS)

struct side {
    struct inode *dir;
    struct name name;
    uint32_t way_to_other; /* if `dir` is above the other side's: its child on the way there */
    struct inode *inode;   /* NULL if the name is free */
    struct dir_spot spot;
    struct dir_spot parent_link; /* the inode's "..", if that has to change */
};

struct move {
    struct fs *fs;
    const struct caller *caller;
    unsigned flags;
    bool has_rename_lock;
    struct side from;
    struct side to;
    struct inode *whiteout;
    struct holdings replaced;
};

static bool holds_directory(const struct side *side)
{
    return side->inode && S_ISDIR(side->inode->type);
}

static int find_way_down(struct side *side, struct inode *below)
{
    inode_hold(below);
    uint32_t landmark = 0; /* moves at powers of two, which finds any loop */
    int err = 0;
    for (uint64_t steps = 1; below->ino != EXT2_ROOT_INO && !side->way_to_other; steps++) {
        struct inode *parent;
        if (below->ino == landmark || !S_ISDIR(below->type))
            err = inode_damaged(below, "\"..\" does not lead to the root");
        if (err || (err = parent_get(below, &parent)))
            break;
        if (parent == side->dir)
            side->way_to_other = below->ino;
        if (is_power_of_two(steps))
            landmark = below->ino;
        inode_put(below);
        below = parent;
    }
    inode_put(below);
    return err;
}

static void lock_pair(struct inode *first, struct inode *second, bool swap)
{
    inode_lock(swap ? second : first);
    if (first != second)
        inode_lock(swap ? first : second);
}

static int find_inode(struct side *side, bool may_be_absent)
{
    int err = dir_find(side->dir, side->name, &side->spot);
    if (err)
        return err == -ENOENT && may_be_absent ? 0 : err;
    return child_get(side->dir, side->spot.entry->inode, &side->inode);
}

static int find_parent_link(struct side *side)
{
    return dir_find(side->inode, name_of(".."), &side->parent_link);
}

/* What can be said before the inodes are locked, and must be, since it could break lock order. */
static int check_shape(const struct move *move)
{
    const struct side *from = &move->from;
    const struct side *to = &move->to;
    if (to->inode && (move->flags & RENAME_NOREPLACE))
        return -EEXIST;
    if (from->inode->ino == from->way_to_other)
        return -EINVAL;
    if (to->inode && to->inode->ino == to->way_to_other)
        return move->flags & RENAME_EXCHANGE ? -EINVAL : -ENOTEMPTY;
    if (from->inode == to->dir || to->inode == from->dir)
        return inode_damaged(from->dir, "\"..\" disagrees with the names above it");
    return 0;
}

static int check_move(struct move *move)
{
    struct side *from = &move->from;
    struct side *to = &move->to;
    bool exchanges = move->flags & RENAME_EXCHANGE;
    bool crosses = from->dir != to->dir;
    int balance = crosses ? holds_directory(from) - holds_directory(to) : 0;
    int err = check_can_remove(from->dir, from->inode);
    if (!err)
        err = check_can_add(to->dir, balance > 0);
    if (!err && exchanges)
        err = check_can_add(from->dir, balance < 0);
    if (!err && has_flags(from->dir, EXT4_ENCRYPT_FL))
        err = -ENOKEY;
    if (!err && to->inode)
        err = check_can_remove(to->dir, to->inode);
    if (!err && to->inode && !exchanges)
        err = check_victim_kind(to->inode, holds_directory(from));
    if (!err)
        err = check_project(to->dir, from->inode);
    if (!err && exchanges)
        err = check_project(from->dir, to->inode);
    if (!err && crosses && holds_directory(from))
        err = find_parent_link(from);
    if (!err && crosses && exchanges && holds_directory(to))
        err = find_parent_link(to);
    return err;
}

static int point_new_name(struct handle *handle, struct move *move)
{
    struct side *from = &move->from;
    struct side *to = &move->to;
    if (to->inode)
        return dir_repoint(handle, &to->spot, from->inode);
    int err =
        dir_add(handle, to->dir, to->name, from->inode, caller_space_class(move->fs, move->caller));
    if (err || from->dir != to->dir)
        return err;
    /* A split may have moved the old name. */
    dir_spot_release(&from->spot);
    err = dir_find(from->dir, from->name, &from->spot);
    return err == -ENOENT ? inode_damaged(from->dir, "its index does not match its names") : err;
}

static int settle_in(struct handle *handle, struct side *side, struct inode *new_dir)
{
    if (side->parent_link.buffer) {
        int err = dir_repoint(handle, &side->parent_link, new_dir);
        if (err)
            return err;
        count_subdirectory(side->dir, -1);
        count_subdirectory(new_dir, 1);
    }
    as_node(side->inode)->found_in = new_dir->ino;
    side->inode->record.ctime = inode_now(side->inode);
    return inode_store(handle, side->inode);
}

/* Only the new name can fail for lack of space, and it comes first. */
static int change_names(struct handle *handle, struct move *move)
{
    struct side *from = &move->from;
    struct side *to = &move->to;
    int err = point_new_name(handle, move);
    if (err)
        return err;
    struct inode *successor = move->flags & RENAME_EXCHANGE ? to->inode : move->whiteout;
    err = successor ? dir_repoint(handle, &from->spot, successor) : dir_remove(handle, &from->spot);
    if (err)
        return err;

    if (move->flags & RENAME_EXCHANGE) {
        err = settle_in(handle, to, from->dir);
    } else if (to->inode) {
        count_subdirectory(to->dir, -holds_directory(to));
        err = drop_link(handle, to->inode, &move->replaced);
    }
    inode_touch_contents(from->dir);
    inode_touch_contents(to->dir);
    return err ? err : settle_in(handle, from, to->dir);
}

static void expand_side(const struct move *move, const struct side *side)
{
    enum space_class space_class = caller_space_class(move->fs, move->caller);
    inode_expand(side->dir, space_class);
    if (side->inode)
        inode_expand(side->inode, space_class);
}

static int move_locked(struct move *move)
{
    struct fs *fs = move->fs;
    int err = check_move(move);
    if (!err && !move->to.inode)
        err = dir_prepare_change(move->to.dir, caller_space_class(fs, move->caller));
    /* Else a crash could leave an empty file in the place of the old one. */
    if (!err && move->to.inode)
        err = writeback_range_locked(move->from.inode, 0, LBLK_END);
    if (!err && (move->flags & RENAME_EXCHANGE))
        err = writeback_range_locked(move->to.inode, 0, LBLK_END);
    if (!err) {
        expand_side(move, &move->from);
        expand_side(move, &move->to);
    }
    if (!err && move->to.inode && !(move->flags & RENAME_EXCHANGE))
        survey_if_last_link(move->to.inode, &move->replaced);
    unsigned whiteout_credits = 0;
    if (!err && (move->flags & RENAME_WHITEOUT))
        err = node_prepare(fs, move->caller, move->from.dir, &whiteout_credits);
    struct handle handle;
    if (!err)
        err = journal_start(fs->journal, RENAME_CREDITS + move->replaced.credits + whiteout_credits,
                            &handle);
    if (err)
        return err;
    if (move->flags & RENAME_WHITEOUT)
        err = node_begin(fs, &handle, move->caller, move->from.dir,
                         &(struct new_node){.mode = S_IFCHR}, &move->whiteout);
    if (!err)
        err = change_names(&handle, move);
    err = node_finish(&handle, move->whiteout, !err, err);
    int store_err = handle.has_changes ? inode_store(&handle, move->to.dir) : 0;
    return inode_store_and_stop(&handle, move->from.dir, store_err ? store_err : err);
}

static int move_with_parents_locked(struct move *move)
{
    struct side *from = &move->from;
    struct side *to = &move->to;
    int err = find_inode(from, false);
    if (!err)
        err = find_inode(to, !(move->flags & RENAME_EXCHANGE));
    if (!err)
        err = check_shape(move);
    if (err || from->inode == to->inode)
        return err;
    if (holds_directory(from) && holds_directory(to) && !move->has_rename_lock)
        return -EAGAIN;

    struct inode *other = to->inode ? to->inode : from->inode;
    bool same_kind = holds_directory(from) == S_ISDIR(other->type);
    lock_pair(from->inode, other, same_kind ? other->ino < from->inode->ino : holds_directory(to));
    err = move_locked(move);
    inode_unlock(from->inode);
    if (to->inode)
        inode_unlock(to->inode);
    return err;
}

static void release_spots(struct side *side)
{
    dir_spot_release(&side->spot);
    dir_spot_release(&side->parent_link);
}

static int move_once(struct move *move)
{
    struct fs *fs = move->fs;
    struct side *from = &move->from;
    struct side *to = &move->to;
    bool crosses = from->dir != to->dir;
    int err = 0;
    if (move->has_rename_lock)
        lock_exclusive(&fs->rename_lock, RANK_RENAME);
    if (crosses) {
        err = find_way_down(from, to->dir);
        if (!err && !from->way_to_other)
            err = find_way_down(to, from->dir);
    }
    /* Without the walk's answer there is no safe order in which to lock the parents. */
    if (err) {
        unlock(&fs->rename_lock, RANK_RENAME);
        return err;
    }
    lock_pair(from->dir, to->dir,
              to->way_to_other || (!from->way_to_other && to->dir->ino < from->dir->ino));
    err = move_with_parents_locked(move);
    release_spots(from);
    release_spots(to);
    if (move->has_rename_lock)
        unlock(&fs->rename_lock, RANK_RENAME);
    if (crosses)
        err = end_directory_change(fs, from->dir, err);
    err = end_directory_change(fs, to->dir, err);

    fs_forget(fs, from->inode, 1);
    fs_forget(fs, to->inode, 1);
    inode_put(move->whiteout);
    holdings_free(&move->replaced);
    return err;
}

int fs_rename(struct fs *fs, const struct caller *caller, const struct rename *rename)
{
    unsigned flags = rename->flags;
    if ((flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE | RENAME_WHITEOUT)) ||
        ((flags & RENAME_EXCHANGE) && flags != RENAME_EXCHANGE))
        return -EINVAL;
    int err = check_directory_change(fs, rename->from_dir, rename->from_name);
    if (!err)
        err = check_directory_change(fs, rename->to_dir, rename->to_name);
    if (!err)
        err = fs_wake(fs);
    if (err)
        return err;
    bool needs_lock = rename->from_dir != rename->to_dir;
    unsigned tries = 0;
    do {
        struct move move = {
            .fs = fs,
            .caller = caller,
            .flags = flags,
            .has_rename_lock = needs_lock,
            .from = {.dir = rename->from_dir, .name = name_of(rename->from_name)},
            .to = {.dir = rename->to_dir, .name = name_of(rename->to_name)},
        };
        err = move_once(&move);
        needs_lock |= err == -EAGAIN;
    } while (err == -EAGAIN || fs_should_retry(fs, err, &tries));
    return fs_end_change(fs, err);
}
