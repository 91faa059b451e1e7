#include "actor.h"

#include "hooks.h"

#include <fcntl.h>
#include <stdio.h>

int slot_open(struct actor *actor, struct slot *slot, const struct fs_entry *entry)
{
    struct stat attributes;
    fs_getattr(entry->inode, &attributes);
    slot->history =
        history_add_file(actor->workload->history, attributes.st_ino, entry->generation);
    slot->inode = entry->inode;
    slot->size = attributes.st_size;
    slot->permissions = attributes.st_mode & ALLPERMS;
    slot->has_xattr = false;
    return fs_open(actor->workload->fs, slot->inode, O_RDWR, &slot->file);
}

void record(struct actor *actor, struct slot *slot, struct event event)
{
    event.ended_at = now(actor);
    event.permissions = slot->permissions;
    snprintf(event.path, sizeof(event.path), "d%u/%s", slot->directory, slot->name);
    history_add_event(slot->history, &event);
}

void maybe_split_transactions(struct actor *actor, const struct slot *slot)
{
    /* e2fsck 1.47.0 drops the xattr block of a file whose truncation it finishes. */
    if (!slot->has_xattr && below(actor, 3) == 0)
        hooks_split_transactions(slot->inode);
}
