#include "fuse/replacement.h"

#include "fuse/attribute_cache.h"

#include <stdio.h>

/* A file that is about to get a name, and what it was before it inherited anything. */
struct heir {
    struct inode *inode;
    struct ownership before;
    bool has_inherited;
};

static struct vacancy *vacancy_of_thread(struct vacancies *vacancies)
{
    for (unsigned i = 0; i < MAX_VACANCIES; i++)
        if (vacancies->all[i].dir_ino && vacancies->all[i].thread == current_request()->thread)
            return &vacancies->all[i];
    return NULL;
}

static void note_vacancy(struct server *server, const struct inode *dir, const char *name,
                         const struct ownership *former)
{
    /* A temporary file has nothing to pass on. */
    if (former->notes[FIELD_USER] & former->notes[FIELD_GROUP] & former->notes[FIELD_MODE] &
        NOTE_PROVISIONAL)
        return;
    struct vacancies *vacancies = &server->vacancies;
    pthread_mutex_lock(&vacancies->mutex);
    struct vacancy *vacancy = vacancy_of_thread(vacancies);
    if (!vacancy)
        vacancy = &vacancies->all[vacancies->next++ % MAX_VACANCIES];
    *vacancy = (struct vacancy){
        .thread = current_request()->thread, .dir_ino = fs_inode_number(dir), .former = *former};
    snprintf(vacancy->name, sizeof(vacancy->name), "%s", name);
    pthread_mutex_unlock(&vacancies->mutex);
}

/* The type of the result is 0 if this thread did not give that name up. */
static struct ownership take_vacancy(struct server *server, const struct inode *dir,
                                     const char *name)
{
    struct ownership former = {0};
    pthread_mutex_lock(&server->vacancies.mutex);
    struct vacancy *vacancy = vacancy_of_thread(&server->vacancies);
    if (vacancy && vacancy->dir_ino == fs_inode_number(dir) && strcmp(vacancy->name, name) == 0) {
        former = vacancy->former;
        vacancy->dir_ino = 0;
    }
    pthread_mutex_unlock(&server->vacancies.mutex);
    return former;
}

static bool can_inherit(const struct owners *owners, const struct ownership *file,
                        const struct ownership *former, enum field field)
{
    return (file->notes[field] & NOTE_PROVISIONAL) &&
           owners_shown(owners, field, file->stored[field]) ==
               owners_shown(owners, field, former->stored[field]);
}

static struct ownership inherited(const struct owners *owners, struct ownership file,
                                  const struct ownership *former)
{
    uint32_t *mode = &file.stored[FIELD_MODE];
    mode_t fitting_bits = ALLPERMS;
    for (enum field field = 0; field < ID_FIELD_COUNT; field++) {
        mode_t setid_bit = setid_bit_of(field);
        /* A set-id bit that was allowed settles its id. */
        if (can_inherit(owners, &file, former, field) && !(*mode & setid_bit)) {
            if (file.notes[field] & NOTE_REFUSED_SETID)
                *mode |= former->stored[FIELD_MODE] & setid_bit;
            bool differs = file.stored[field] != former->stored[field];
            file.notes[field] = former->notes[field] | (differs ? NOTE_DOUBTFUL : 0);
            file.stored[field] = former->stored[field];
        }
        if (file.stored[field] != former->stored[field])
            fitting_bits &= ~setid_bit;
    }
    if (owners->umask != AS_STORED && can_inherit(owners, &file, former, FIELD_MODE)) {
        *mode = former->stored[FIELD_MODE] & fitting_bits;
        file.notes[FIELD_MODE] = former->notes[FIELD_MODE];
    }
    return file;
}

static int set_ownership(struct server *server, const struct caller *caller, struct inode *inode,
                         const struct ownership *wanted)
{
    struct ownership present = ownership_of(&server->owner_guard, inode);
    int err = 0;
    if (memcmp(present.stored, wanted->stored, sizeof(present.stored)) != 0) {
        struct stat fields = {.st_uid = wanted->stored[FIELD_USER],
                              .st_gid = wanted->stored[FIELD_GROUP],
                              .st_mode = wanted->stored[FIELD_MODE]};
        unsigned which = SET_UID | SET_GID | SET_MODE | KEEP_PRIVILEGES;
        err = fs_setattr(server->fs, caller, inode, which, &fields);
        attributes_invalidate(server, inode);
    }
    if (!err)
        ownership_store_notes(&server->owner_guard, inode, wanted);
    return err;
}

/* Before the name changes, so that no crash leaves it with the wrong owner. */
static int inherit(struct server *server, const struct caller *caller, struct heir *heir,
                   const struct ownership *former)
{
    if (heir->before.type != former->type)
        return 0;
    struct ownership after = inherited(&server->options->owners, heir->before, former);
    int err = set_ownership(server, caller, heir->inode, &after);
    heir->has_inherited = !err;
    return err;
}

static void disinherit(struct server *server, const struct caller *caller, const struct heir *heir)
{
    if (heir->has_inherited)
        set_ownership(server, caller, heir->inode, &heir->before);
}

static struct heir heir_of(struct server *server, struct inode *inode)
{
    return (struct heir){.inode = inode, .before = ownership_of(&server->owner_guard, inode)};
}

/* Its inode is NULL if the name is free, and else to be forgotten. */
static int find_holder(struct server *server, struct inode *dir, const char *name,
                       struct heir *holder)
{
    struct fs_entry entry;
    int err = fs_lookup(dir, name, &entry);
    *holder = err ? (struct heir){0} : heir_of(server, entry.inode);
    return err == -ENOENT ? 0 : err;
}

int replacement_create(struct server *server, const struct caller *caller, struct inode *dir,
                       const struct new_node *node, struct fs_entry *entry)
{
    int err = owner_guard_check_create(&server->owner_guard, node->mode);
    if (!err)
        err = fs_create(server->fs, caller, dir, node, entry);
    if (err || !server->owner_guard.notes)
        return err;
    owner_guard_note_created(&server->owner_guard, entry->inode);
    if (!node->name)
        return 0;
    struct ownership former = take_vacancy(server, dir, node->name);
    struct heir heir = heir_of(server, entry->inode);
    err = inherit(server, caller, &heir, &former);
    if (err) {
        fs_forget(server->fs, entry->inode, 1);
        entry->inode = NULL;
    }
    return err;
}

int replacement_link(struct server *server, const struct caller *caller, struct inode *inode,
                     struct inode *dir, const char *name, struct fs_entry *entry)
{
    if (!server->owner_guard.notes)
        return fs_link(server->fs, caller, inode, dir, name, entry);
    struct ownership former = take_vacancy(server, dir, name);
    struct heir heir = heir_of(server, inode);
    int err = inherit(server, caller, &heir, &former);
    if (!err)
        err = fs_link(server->fs, caller, inode, dir, name, entry);
    if (err)
        disinherit(server, caller, &heir);
    return err;
}

int replacement_unlink(struct server *server, struct inode *dir, const char *name)
{
    if (!server->owner_guard.notes)
        return fs_unlink(server->fs, dir, name);
    struct heir holder;
    int err = find_holder(server, dir, name, &holder);
    fs_forget(server->fs, holder.inode, 1);
    if (!err)
        err = fs_unlink(server->fs, dir, name);
    if (!err)
        note_vacancy(server, dir, name, &holder.before);
    return err;
}

static int rename_heirs(struct server *server, const struct caller *caller,
                        const struct rename *rename, struct heir *from, struct heir *to)
{
    bool exchanges = rename->flags & RENAME_EXCHANGE;
    struct ownership former =
        to->inode ? to->before : take_vacancy(server, rename->to_dir, rename->to_name);
    int err = inherit(server, caller, from, &former);
    if (!err && exchanges && to->inode)
        err = inherit(server, caller, to, &from->before);
    if (!err)
        err = fs_rename(server->fs, caller, rename);
    if (err) {
        disinherit(server, caller, from);
        disinherit(server, caller, to);
    } else if (!exchanges) {
        note_vacancy(server, rename->from_dir, rename->from_name, &from->before);
    }
    return err;
}

int replacement_rename(struct server *server, const struct caller *caller,
                       const struct rename *rename)
{
    if (!server->owner_guard.notes)
        return fs_rename(server->fs, caller, rename);
    struct heir from;
    struct heir to = {0};
    int err = find_holder(server, rename->from_dir, rename->from_name, &from);
    if (!err)
        err = find_holder(server, rename->to_dir, rename->to_name, &to);
    if (!err)
        err = from.inode ? rename_heirs(server, caller, rename, &from, &to) : -ENOENT;
    fs_forget(server->fs, from.inode, 1);
    fs_forget(server->fs, to.inode, 1);
    return err;
}
