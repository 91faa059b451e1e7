/*
 * Keeps an owner or a mode that was only shown (owners.h) off the disk. Programs copy what stat
 * tells them, and nothing marks such a request, so these rules stand in for their intent:
 *
 * 1. A chown or chmod to what the file already shows leaves the stored value. Under fakeroot a new
 *    file can still be given to root, and under new_owner to anyone.
 * 2. A new file that takes the place of another takes its stored owner too (fuse/replacement.h).
 * 3. A set-id bit is refused where it would go with another id than its setter may have meant.
 *
 * The kernel locks an inode for each request that changes it, so what is read here stays true.
 */
#pragma once

#include "fs/fs.h"
#include "owners/owners.h"

/* What is known of an inode's user, group or mode since the mount. */
enum field_note {
    NOTE_MADE = 1 << 0,        /* this mount made the inode */
    NOTE_PROVISIONAL = 1 << 1, /* and nobody has chosen the field since */
    NOTE_CERTAIN = 1 << 2,     /* the id was chosen, or has had its set-id bit */
    NOTE_DOUBTFUL = 1 << 3,    /* the id is not the one that a program asked for */
    NOTE_REFUSED_SETID = 1 << 4,
};

/* An inode's fields as they are stored, and the notes on each. */
struct ownership {
    mode_t type;
    uint32_t stored[FIELD_COUNT];
    uint8_t notes[FIELD_COUNT];
};

struct owner_guard {
    const struct owners *owners;
    atomic_uchar (*notes)[FIELD_COUNT]; /* by inode number; NULL if the mount hides nothing */
    size_t notes_bytes;
    /* A set-id bit has been shown beside a stand-in: on a file, and on a directory. */
    atomic_bool has_shown_setid[2][ID_FIELD_COUNT];
    atomic_bool has_logged_chown;
};

int owner_guard_init(struct owner_guard *guard, const struct owners *owners, struct fs *fs);
void owner_guard_destroy(struct owner_guard *guard);

/* Turns stored attributes into shown ones. */
void owner_guard_show(struct owner_guard *guard, struct stat *attributes);
int owner_guard_check_create(struct owner_guard *guard, mode_t mode);
void owner_guard_note_created(struct owner_guard *guard, const struct inode *inode);
/* As fs_setattr(). A refused set-id bit gives -EPERM, though the rest of the mode is set. */
int owner_guard_setattr(struct owner_guard *guard, struct fs *fs, const struct caller *caller,
                        struct inode *inode, unsigned which, const struct stat *wanted);
/* As fs_setxattr(), which can set the mode through an ACL. */
int owner_guard_setxattr(struct owner_guard *guard, struct fs *fs, const struct caller *caller,
                         struct inode *inode, const char *name, const void *value, size_t bytes,
                         int flags);

/* These need a guard that has notes. */
struct ownership ownership_of(const struct owner_guard *guard, struct inode *inode);
void ownership_store_notes(struct owner_guard *guard, const struct inode *inode,
                           const struct ownership *ownership);
