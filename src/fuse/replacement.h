/*
 * Changes of names, as in fs.h, that give a new file the hidden owner and mode of the one whose
 * place it takes. Its maker sees no difference between the two, and so cannot do that itself.
 *
 * A file takes another's place by a rename over it, or by taking the name that the same thread has
 * just removed or renamed. The kernel holds the directories' locks throughout each call.
 */
#pragma once

#include "owners/owner_guard.h"

#include <limits.h>
#include <pthread.h>

enum {
    MAX_VACANCIES = 256
};

/* The last name that a thread gave up. */
struct vacancy {
    uint32_t thread;
    uint32_t dir_ino; /* 0 if there is none */
    char name[NAME_MAX + 1];
    struct ownership former;
};

struct vacancies {
    pthread_mutex_t mutex;
    unsigned next; /* to be reused */
    struct vacancy all[MAX_VACANCIES];
};

struct server;

int replacement_create(struct server *server, const struct caller *caller, struct inode *dir,
                       const struct new_node *node, struct fs_entry *entry);
int replacement_link(struct server *server, const struct caller *caller, struct inode *inode,
                     struct inode *dir, const char *name, struct fs_entry *entry);
int replacement_unlink(struct server *server, struct inode *dir, const char *name);
int replacement_rename(struct server *server, const struct caller *caller,
                       const struct rename *rename);
