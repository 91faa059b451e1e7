#include "owners/owner_guard.h"

#include "base/log.h"
#include "format/acl.h"

#include <linux/xattr.h>
#include <sys/mman.h>

int owner_guard_init(struct owner_guard *guard, const struct owners *owners, struct fs *fs)
{
    guard->owners = owners;
    if (!owners_hide_anything(owners))
        return 0;
    /* Not in the inodes, which the kernel may have us forget at any time. Only used pages cost. */
    struct statvfs volume;
    fs_statfs(fs, &volume);
    guard->notes_bytes = (volume.f_files + 1) * sizeof(*guard->notes);
    void *notes = mmap(NULL, guard->notes_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (notes == MAP_FAILED)
        return log_failure(-errno, "no memory to keep track of owners: %s", strerror(errno));
    guard->notes = notes;
    return 0;
}

void owner_guard_destroy(struct owner_guard *guard)
{
    if (guard->notes)
        munmap(guard->notes, guard->notes_bytes);
}

struct ownership ownership_of(const struct owner_guard *guard, struct inode *inode)
{
    struct stat status;
    fs_getattr(inode, &status);
    struct ownership ownership = {
        .type = fs_inode_type(inode),
        .stored = {status.st_uid, status.st_gid, status.st_mode & ALLPERMS}};
    for (enum field field = 0; field < FIELD_COUNT; field++)
        ownership.notes[field] = guard->notes[fs_inode_number(inode)][field];
    return ownership;
}

void ownership_store_notes(struct owner_guard *guard, const struct inode *inode,
                           const struct ownership *ownership)
{
    for (enum field field = 0; field < FIELD_COUNT; field++)
        guard->notes[fs_inode_number(inode)][field] = ownership->notes[field];
}

void owner_guard_show(struct owner_guard *guard, struct stat *attributes)
{
    if (!guard->notes)
        return;
    mode_t mode = owners_shown(guard->owners, FIELD_MODE, attributes->st_mode & ALLPERMS);
    uint32_t *ids[] = {[FIELD_USER] = &attributes->st_uid, [FIELD_GROUP] = &attributes->st_gid};
    for (enum field field = 0; field < ID_FIELD_COUNT; field++) {
        uint32_t shown = owners_shown(guard->owners, field, *ids[field]);
        if (mode & setid_bit_of(field)) {
            guard->notes[attributes->st_ino][field] |= NOTE_CERTAIN;
            if (shown != *ids[field])
                guard->has_shown_setid[S_ISDIR(attributes->st_mode)][field] = true;
        }
        *ids[field] = shown;
    }
    attributes->st_mode = (attributes->st_mode & S_IFMT) | mode;
}

static int refuse_setid(void)
{
    if (log_allowed())
        log_line("refused a set-id bit, since this mount does not show every true owner; set it "
                 "outside a user namespace, and without uid= or gid=");
    return -EPERM;
}

int owner_guard_check_create(struct owner_guard *guard, mode_t mode)
{
    for (enum field field = 0; field < ID_FIELD_COUNT; field++)
        if ((mode & setid_bit_of(field)) && guard->has_shown_setid[S_ISDIR(mode)][field])
            return refuse_setid();
    return 0;
}

void owner_guard_note_created(struct owner_guard *guard, const struct inode *inode)
{
    for (enum field field = 0; guard->notes && field < FIELD_COUNT; field++)
        guard->notes[fs_inode_number(inode)][field] = NOTE_MADE | NOTE_PROVISIONAL;
}

/* False if the stored id stays although another was asked for. */
static bool change_id(const struct owners *owners, struct ownership *file, enum field field,
                      uint32_t wanted)
{
    uint8_t *notes = &file->notes[field];
    bool gives_new_file_away = (*notes & NOTE_PROVISIONAL) &&
                               (owners->has_new_owner || (owners->fakes_root && wanted == 0));
    if (wanted != owners_stand_in(owners, field)) {
        *notes = (*notes & NOTE_MADE) | NOTE_CERTAIN;
    } else if (wanted == file->stored[field]) {
        return true;
    } else if (wanted != owners_shown(owners, field, file->stored[field]) || gives_new_file_away) {
        *notes &= NOTE_MADE | NOTE_PROVISIONAL;
    } else {
        *notes |= NOTE_DOUBTFUL;
        return false;
    }
    file->stored[field] = wanted;
    return true;
}

static bool may_gain_setid(const struct owner_guard *guard, const struct ownership *file,
                           enum field field)
{
    if (file->notes[field] & (NOTE_CERTAIN | NOTE_DOUBTFUL))
        return file->notes[field] & NOTE_CERTAIN;
    /* The bit may have been copied from a file that showed the same id as this one does. */
    return !guard->has_shown_setid[S_ISDIR(file->type)][field] ||
           owners_shown(guard->owners, field, file->stored[field]) !=
               owners_stand_in(guard->owners, field);
}

static mode_t refused_setid_bits(const struct owner_guard *guard, struct ownership *file,
                                 mode_t wanted)
{
    mode_t refused = 0;
    for (enum field field = 0; field < ID_FIELD_COUNT; field++) {
        mode_t gained = wanted & ~file->stored[FIELD_MODE] & setid_bit_of(field);
        file->notes[field] &= ~NOTE_REFUSED_SETID;
        if (gained && !may_gain_setid(guard, file, field)) {
            file->notes[field] |= NOTE_REFUSED_SETID;
            refused |= gained;
        }
    }
    return refused;
}

static bool is_shown_mode(const struct owners *owners, mode_t mode)
{
    return owners->umask != AS_STORED && mode == owners_stand_in(owners, FIELD_MODE);
}

/* `chmod g+w` sends all the bits that were shown, and one more. */
static int choose_mode(const struct owners *owners, struct ownership *file, mode_t wanted)
{
    if (owners->umask == AS_STORED)
        return 0;
    mode_t only_shown = owners_stand_in(owners, FIELD_MODE) & ~file->stored[FIELD_MODE];
    file->notes[FIELD_MODE] &= ~NOTE_PROVISIONAL;
    if (!(wanted & only_shown) || (file->notes[FIELD_MODE] & NOTE_MADE))
        return 0;
    if (log_allowed())
        log_line("refused mode %04o for a file of mode %04o, since umask= only shows some of "
                 "those bits; mount without it",
                 wanted, file->stored[FIELD_MODE]);
    return -EPERM;
}

/* A program that has the file open for writing is only putting back what it saw. */
static void report_kept_owner(struct owner_guard *guard, const struct inode *inode)
{
    if (!fs_inode_has_writers(inode) && !atomic_exchange(&guard->has_logged_chown, true))
        log_line("a chown to the owner that this mount shows leaves the true one; to change that, "
                 "mount outside a user namespace, and without uid= or gid=");
}

int owner_guard_setattr(struct owner_guard *guard, struct fs *fs, const struct caller *caller,
                        struct inode *inode, unsigned which, const struct stat *wanted)
{
    if (!guard->notes || !(which & (SET_UID | SET_GID | SET_MODE)))
        return fs_setattr(fs, caller, inode, which, wanted);
    const struct owners *owners = guard->owners;
    struct ownership file = ownership_of(guard, inode);
    bool keeps_user = (which & SET_UID) && !change_id(owners, &file, FIELD_USER, wanted->st_uid);
    bool keeps_group = (which & SET_GID) && !change_id(owners, &file, FIELD_GROUP, wanted->st_gid);
    mode_t mode = wanted->st_mode & ALLPERMS;
    if ((which & SET_MODE) && is_shown_mode(owners, mode)) {
        which &= ~SET_MODE;
        /* Programs often make a temporary file private first, and copy the mode last. */
        if (file.notes[FIELD_MODE] & NOTE_MADE)
            file.notes[FIELD_MODE] |= NOTE_PROVISIONAL;
    }
    int err = which & SET_MODE ? choose_mode(owners, &file, mode) : 0;
    mode_t refused = which & SET_MODE ? refused_setid_bits(guard, &file, mode) : 0;

    struct stat allowed = *wanted;
    allowed.st_uid = file.stored[FIELD_USER];
    allowed.st_gid = file.stored[FIELD_GROUP];
    allowed.st_mode &= ~refused;
    if (!err)
        err = fs_setattr(fs, caller, inode, which, &allowed);
    if (err)
        return err;
    ownership_store_notes(guard, inode, &file);
    if (keeps_user || keeps_group)
        report_kept_owner(guard, inode);
    return refused ? refuse_setid() : 0;
}

int owner_guard_setxattr(struct owner_guard *guard, struct fs *fs, const struct caller *caller,
                         struct inode *inode, const char *name, const void *value, size_t bytes,
                         int flags)
{
    bool sets_hidden_mode = value && guard->owners->umask != AS_STORED &&
                            strcmp(name, XATTR_NAME_POSIX_ACL_ACCESS) == 0;
    struct acl *acl = sets_hidden_mode ? acl_parse(value, bytes, ACL_FORM_XATTR) : NULL;
    if (!acl)
        return fs_setxattr(fs, caller, inode, name, value, bytes, flags);
    mode_t mode = acl_permissions(acl);
    bool repeats_shown_mode = acl_is_just_a_mode(acl) && is_shown_mode(guard->owners, mode);
    free(acl);
    /* That is how cp and sed copy the mode of a file without an ACL. */
    if (repeats_shown_mode)
        return fs_setxattr(fs, caller, inode, name, NULL, 0, 0);
    struct ownership file = ownership_of(guard, inode);
    int err = choose_mode(guard->owners, &file, mode);
    if (!err)
        err = fs_setxattr(fs, caller, inode, name, value, bytes, flags);
    if (!err)
        ownership_store_notes(guard, inode, &file);
    return err;
}
