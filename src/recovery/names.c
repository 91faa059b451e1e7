/*
 * The names of a fast-commit replay. Link counts follow the names, whatever an inode's record says.
 *
 * A record that does not fit is passed over, as Linux does: it may repeat what the last whole
 * transaction did, or be about a file or directory that came and went unrecorded.
 */
#include "base/counters.h"
#include "recovery/internal.h"

#define LINK_CREDITS                                                                               \
    (DIR_ADD_CREDITS + CONTENTS_ADD_CREDITS + ORPHAN_CREDITS + 2 * INODE_STORE_CREDITS)

static int link_and_count(struct handle *handle, struct inode *dir, struct name name,
                          struct inode *inode)
{
    bool is_directory = S_ISDIR(inode->type);
    int err =
        is_directory && inode->size == 0 ? dir_format(handle, inode, dir->ino, SPACE_PROMISED) : 0;
    if (!err)
        err = dir_add(handle, dir, name, inode, SPACE_PROMISED);
    if (!err && inode->record.links == 0)
        err = orphan_remove(handle, inode);
    if (err)
        return err;
    inode->record.links += is_directory ? 2 : 1;
    count_subdirectory(dir, is_directory);
    inode_touch_contents(dir);
    return inode_store(handle, inode);
}

static int add_name(struct inode *dir, const struct fast_commit_record *record,
                    struct replayed_inode *file)
{
    struct inode *inode = file->inode;
    /* Linux moves a directory only in a whole transaction. */
    if (S_ISDIR(inode->type) && (record->tag != FAST_CREATE || inode->record.links > 0))
        return 0;
    uint32_t present;
    int err = dir_lookup(dir, record->name, &present);
    if (!err && present == inode->ino)
        file->found_name = record;
    if (err != -ENOENT)
        return err;
    struct handle handle;
    /* A rename is a link and then an unlink, so there may be one too many for a moment. */
    err = inode->record.links <= EXT2_LINK_MAX ? dir_prepare_change(dir, SPACE_PROMISED) : -EMLINK;
    if (!err)
        err = journal_start(dir->volume->journal, LINK_CREDITS, &handle);
    if (err)
        return err;
    return inode_store_and_stop(&handle, dir, link_and_count(&handle, dir, record->name, inode));
}

static int unlink_and_count(struct dir_spot *spot, struct inode *inode)
{
    if (inode->record.links == 0)
        return inode_damaged(inode, "it has a name, but no links");
    int err = S_ISDIR(inode->type) ? dir_check_empty(inode) : 0;
    return err ? err : remove_link(spot, inode);
}

static int remove_name(struct inode *dir, struct name name, struct inode *inode)
{
    struct dir_spot spot;
    int err = dir_find(dir, name, &spot);
    if (!err && spot.entry->inode == inode->ino)
        err = unlink_and_count(&spot, inode);
    dir_spot_release(&spot);
    return err == -ENOENT || err == -ENOTEMPTY ? 0 : err;
}

static bool has_name(const struct replayed_inode *file)
{
    return file->inode && file->inode->record.links > 0;
}

static bool can_hold_names(const struct replayed_inode *file)
{
    return has_name(file) && S_ISDIR(file->inode->type);
}

/* Linux replays in place. If it was cut short, a name may be there that no link count includes. */
static int check_found_name(struct replay *replay, struct replayed_inode *file)
{
    const struct fast_commit_record *record = file->found_name;
    if (!record || has_name(file))
        return 0;
    file->found_name = NULL;
    struct replayed_inode *parent;
    int err = replayed_inode_get(replay, record->parent_ino, &parent);
    if (err || !can_hold_names(parent))
        return err;
    uint32_t present;
    err = dir_lookup(parent->inode, record->name, &present);
    if (!err && present == file->ino)
        return replay_refuse(replay, "Linux has partly replayed them");
    return err == -ENOENT ? 0 : err;
}

static int apply_name(struct replay *replay, const struct fast_commit_record *record)
{
    struct replayed_inode *file;
    struct replayed_inode *parent;
    int err = replayed_inode_get(replay, record->ino, &file);
    /* An O_TMPFILE's inode is recorded only after its name. */
    if (!err && record->tag == FAST_LINK && !has_name(file) && file->description)
        err = replayed_inode_describe(replay, file);
    if (!err)
        err = replayed_inode_get(replay, record->parent_ino, &parent);
    if (err || !file->inode || !can_hold_names(parent))
        return err;
    if (record->tag == FAST_UNLINK)
        err = remove_name(parent->inode, record->name, file->inode);
    else
        err = add_name(parent->inode, record, file);
    return err ? err : check_found_name(replay, file);
}

static int note_description(struct replay *replay, const struct fast_commit_record *record,
                            struct replayed_inode **file)
{
    int err = replayed_inode_get(replay, record->ino, file);
    if (!err)
        (*file)->description = record;
    return err;
}

static int apply_commit(struct replay *replay, const struct fast_commit_record *end)
{
    const struct fast_commit_record *record;
    struct replayed_inode *file;
    int err = 0;
    for (record = replay->commit_start; !err && record < end; record++)
        if (record->tag == FAST_INODE)
            err = note_description(replay, record, &file);
    for (record = replay->commit_start; !err && record < end; record++) {
        if (record->name.length > 0)
            err = apply_name(replay, record);
        else if (record->tag == FAST_INODE && !(err = note_description(replay, record, &file)))
            err = replayed_inode_describe(replay, file);
    }
    return err;
}

int replay_names(struct replay *replay)
{
    int err = 0;
    replay->commit_start = replay->records;
    for (size_t i = 0; !err && i < replay->count; i++) {
        if (replay->records[i].tag == FAST_TAIL) {
            err = apply_commit(replay, &replay->records[i]);
            replay->commit_start = &replay->records[i + 1];
            COUNT(replayed_fast_commits, !err);
        }
    }
    return err;
}
