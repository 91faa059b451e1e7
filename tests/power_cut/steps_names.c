/* Steps that make, move and remove names. */
#include "actor.h"
#include "hooks.h"
#include "inode/inline.h"

#include <stdio.h>

static void choose_name(struct actor *actor, struct slot *slot)
{
    slot->directory = below(actor, DIRECTORIES);
    snprintf(slot->name, sizeof(slot->name), "f%u", actor->workload->names_made++);
}

static bool goes_nameless(struct actor *actor)
{
    return below(actor, 100) < actor->workload->nameless_percent;
}

static int link_file(struct actor *actor, struct slot *slot, bool was_only_appended_to)
{
    struct fs *fs = actor->workload->fs;
    struct event event = {
        .kind = EVENT_NAMED, .began_at = now(actor), .carries_contents = was_only_appended_to};
    struct fs_entry entry;
    if (actor->workload->makes_orphans && !inode_is_inline(slot->inode) && below(actor, 2) == 0)
        hooks_split_transactions(slot->inode);
    int err = fs_link(fs, &ROOT, slot->inode, directory_of(actor, slot), slot->name, &entry);
    hooks_stop_splitting();
    if (err)
        return err;
    slot->naming = NAMED;
    record(actor, slot, event);
    fs_forget(fs, entry.inode, 1);
    return 0;
}

static int fill_and_link(struct actor *actor, struct slot *slot)
{
    int err = 0;
    for (unsigned appends = 1 + below(actor, 6); !err && appends > 0; appends--)
        err = append(actor, slot);
    return err ? err : link_file(actor, slot, true);
}

int create_file(struct actor *actor, struct slot *slot)
{
    choose_name(actor, slot);
    slot->naming = goes_nameless(actor) ? TEMPORARY : NAMED;
    struct new_node node = {.name = slot->naming == NAMED ? slot->name : NULL,
                            .mode = S_IFREG | 0644};
    struct event event = {.kind = EVENT_NAMED, .began_at = now(actor)};
    struct fs_entry entry;
    int err = fs_create(actor->workload->fs, &ROOT, directory_of(actor, slot), &node, &entry);
    if (err || (err = slot_open(actor, slot, &entry)))
        return err;
    if (slot->naming == TEMPORARY)
        return below(actor, 2) ? fill_and_link(actor, slot) : 0;
    record(actor, slot, event);
    return 0;
}

/* For a file without a name, so this deletes it. */
static int close_file(struct actor *actor, struct slot *slot)
{
    int err = read_back(actor, slot);
    maybe_split_transactions(actor, slot);
    fs_close(actor->workload->fs, slot->file);
    fs_forget(actor->workload->fs, slot->inode, 1);
    hooks_stop_splitting();
    slot->history = NULL;
    return err;
}

static int finish_removal(struct actor *actor, struct slot *slot)
{
    slot->naming = UNLINKED;
    int err = 0;
    if (below(actor, 100) < actor->sync_percent) {
        struct event event = {.kind = EVENT_NAMES_SYNCED, .began_at = now(actor)};
        err = fs_fsync_directory(actor->workload->fs, directory_of(actor, slot));
        record(actor, slot, event);
    }
    return err || goes_nameless(actor) ? err : close_file(actor, slot);
}

/* Call hooks_stop_splitting() after the removal. */
static int prepare_removal(struct actor *actor, struct slot *slot)
{
    /* e2fsck 1.47.0 leaks the xattr block of an inline orphan, be it ours or the kernel's. */
    int err = inode_is_inline(slot->inode) ? remove_xattr(actor, slot) : 0;
    if (actor->workload->makes_orphans && below(actor, 3) == 0)
        hooks_split_transactions(slot->inode);
    return err;
}

int remove_file(struct actor *actor, struct slot *slot)
{
    if (slot->naming != NAMED)
        return close_file(actor, slot);
    int err = prepare_removal(actor, slot);
    struct event event = {.kind = EVENT_REMOVED, .began_at = now(actor)};
    if (!err)
        err = fs_unlink(actor->workload->fs, directory_of(actor, slot), slot->name);
    hooks_stop_splitting();
    if (err)
        return err;
    record(actor, slot, event);
    return finish_removal(actor, slot);
}

int rename_file(struct actor *actor, struct slot *slot)
{
    if (slot->naming != NAMED)
        return slot->naming == TEMPORARY ? link_file(actor, slot, false) : close_file(actor, slot);
    struct slot *victim = &actor->slots[below(actor, FILES_PER_ACTOR)];
    bool replaces = victim != slot && victim->history && victim->naming == NAMED && below(actor, 2);
    struct slot place = *victim;
    if (!replaces)
        choose_name(actor, &place);
    int err = replaces ? prepare_removal(actor, victim) : 0;
    uint64_t began_at = now(actor);
    struct rename rename = {directory_of(actor, slot), slot->name, directory_of(actor, &place),
                            place.name, 0};
    if (!err)
        err = fs_rename(actor->workload->fs, &ROOT, &rename);
    hooks_stop_splitting();
    if (err)
        return err;
    slot->directory = place.directory;
    memcpy(slot->name, place.name, sizeof(slot->name));
    record(actor, slot, (struct event){.kind = EVENT_NAMED, .began_at = began_at});
    if (!replaces)
        return 0;
    record(actor, victim,
           (struct event){.kind = EVENT_REMOVED, .began_at = began_at, .is_replacement = true});
    return finish_removal(actor, victim);
}

/* Directory and symlink blocks that are logged, then freed: what revoke records are for. */
int churn_metadata(struct actor *actor, struct slot *slot)
{
    struct fs *fs = actor->workload->fs;
    char name[16];
    char long_name[200];
    snprintf(name, sizeof(name), "tmp%u", actor->workload->names_made++);
    struct fs_entry folder;
    int err = fs_create(fs, &ROOT, directory_of(actor, slot),
                        &(struct new_node){.name = name, .mode = S_IFDIR | 0755}, &folder);
    if (err)
        return err;
    unsigned made = 0;
    for (unsigned wanted = below(actor, 24); made < wanted; made++) {
        snprintf(long_name, sizeof(long_name), "%0190u", made);
        struct fs_entry link;
        struct new_node node = {.name = long_name, .mode = S_IFLNK, .target = long_name};
        if (fs_create(fs, &ROOT, folder.inode, &node, &link) != 0)
            break;
        fs_forget(fs, link.inode, 1);
    }
    err = fs_fsync_directory(fs, folder.inode);
    while (!err && made-- > 0) {
        snprintf(long_name, sizeof(long_name), "%0190u", made);
        err = fs_unlink(fs, folder.inode, long_name);
    }
    fs_forget(fs, actor->removed_folder, 1);
    actor->removed_folder = goes_nameless(actor) ? folder.inode : NULL;
    if (!actor->removed_folder)
        fs_forget(fs, folder.inode, 1);
    return err ? err : fs_rmdir(fs, directory_of(actor, slot), name);
}
