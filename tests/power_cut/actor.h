/* One of the workload's fibers, its files, and the steps that it can take. */
#pragma once

#include "history.h"
#include "support/mounted.h"

enum {
    FILES_PER_ACTOR = 4
};

/* What is written. Never zero, so that data and holes cannot be mistaken for each other. */
extern uint8_t noise[2 * MAX_FILE_BYTES];

struct workload {
    struct fs *fs;
    struct test_device *drive;
    struct history *history;
    struct inode *directories[DIRECTORIES];
    unsigned names_made;
    unsigned nameless_percent; /* of files: kept open when removed, or made without a name */
    bool makes_orphans;        /* of some removed or linked files; no record stands beside one */
};

enum naming {
    NAMED,
    UNLINKED,
    TEMPORARY, /* as O_TMPFILE makes, so it may yet be linked */
};

/* An open file. */
struct slot {
    struct file_history *history; /* NULL if the slot is empty */
    struct inode *inode;
    struct fs_file *file;
    enum naming naming;
    unsigned directory;
    char name[16];
    uint64_t size;
    unsigned permissions;
    bool has_xattr;
};

struct actor {
    struct workload *workload;
    unsigned random_state;
    unsigned sync_percent;
    struct slot slots[FILES_PER_ACTOR];
    struct inode *removed_folder; /* still in use, or NULL */
    struct task task;
};

static inline unsigned below(struct actor *actor, unsigned limit)
{
    return rand_r(&actor->random_state) % limit;
}

static inline uint64_t now(struct actor *actor)
{
    return test_device_tick(actor->workload->drive);
}

static inline struct inode *directory_of(struct actor *actor, const struct slot *slot)
{
    return actor->workload->directories[slot->directory];
}

/* Fills the slot, and begins the file's history. */
int slot_open(struct actor *actor, struct slot *slot, const struct fs_entry *entry);
/* Adds an event that has just ended to the file's history. */
void record(struct actor *actor, struct slot *slot, struct event event);
/* Until hooks_stop_splitting(), the file's blocks may be freed over several transactions. */
void maybe_split_transactions(struct actor *actor, const struct slot *slot);

/* A step returns 0, -ENOSPC if that left the history exact, or an error that fails the run. */
typedef int step_fn(struct actor *actor, struct slot *slot);

/* In steps_contents.c. */
step_fn append, overwrite, write_magic, write_in_bulk, scatter, resize, reshape, read_back;
step_fn sync_file, change_mode, toggle_xattr, remove_xattr;
/* In steps_names.c. Only create_file() takes an empty slot. */
step_fn create_file, remove_file, rename_file, churn_metadata;
