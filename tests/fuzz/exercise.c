#include "exercise.h"
#include "format/dir_leaf.h"

#include <limits.h>

#include "base/log.h"

#include <fcntl.h>

/* A damaged tree can be endless, so a walk has limits. */
enum {
    MAX_VISITS = 96,
    NAMES_VISITED = 28,
    LONG_NAMES_VISITED = 4,
    LISTING_BATCH = 150,
    LONG_NAME_BYTES = 250,
};

struct user {
    struct fs *fs;
    const struct trial *trial;
    struct outcome *outcome;
    uint64_t block; /* in bytes */
};

static const struct caller ROOT = {0};
static const uint8_t DATA[16 * KIB] = {1};

#define TRY(user, call) tally((user), (call), #call)

static bool tally(struct user *user, ssize_t result, const char *call)
{
    user->outcome->calls++;
    if (result < 0 && user->outcome->failures++ == 0)
        log_line("the first failure: %s: %s", call, strerror((int)-result));
    return result >= 0;
}

static void put(struct user *user, struct inode *inode)
{
    if (inode != fs_root(user->fs) && !(user->trial->options & KEEPS_INODES))
        fs_forget(user->fs, inode, 1);
}

/* "" is the root. NULL on failure. */
static struct inode *get(struct user *user, const char *path)
{
    struct inode *inode = fs_root(user->fs);
    while (inode && *path) {
        char name[NAME_MAX + 1] = "";
        size_t length = strcspn(path, "/");
        memcpy(name, path, length);
        path += length + (path[length] == '/');
        struct fs_entry entry;
        bool is_found = TRY(user, fs_lookup(inode, name, &entry));
        put(user, inode);
        inode = is_found ? entry.inode : NULL;
    }
    return inode;
}

static struct fs_file *open_path(struct user *user, const char *path)
{
    struct fs_file *file = NULL;
    struct inode *inode = get(user, path);
    if (inode)
        TRY(user, fs_open(user->fs, inode, O_RDWR, &file));
    put(user, inode);
    return file;
}

static void create_in(struct user *user, const char *dir_path, struct new_node node)
{
    struct fs_entry entry;
    struct inode *dir = get(user, dir_path);
    if (dir && TRY(user, fs_create(user->fs, &ROOT, dir, &node, &entry)))
        put(user, entry.inode);
    put(user, dir);
}

static void remove_from(struct user *user, const char *dir_path, const char *name, bool is_dir)
{
    struct inode *dir = get(user, dir_path);
    if (dir)
        TRY(user, (is_dir ? fs_rmdir : fs_unlink)(user->fs, dir, name));
    put(user, dir);
}

static void move(struct user *user, const char *from_dir, const char *from_name, const char *to_dir,
                 const char *to_name, unsigned flags)
{
    struct rename rename = {get(user, from_dir), from_name, get(user, to_dir), to_name, flags};
    if (rename.from_dir && rename.to_dir)
        TRY(user, fs_rename(user->fs, &ROOT, &rename));
    put(user, rename.from_dir);
    put(user, rename.to_dir);
}

static const char *long_name(char *name, unsigned number)
{
    snprintf(name, NAME_MAX + 1, "%03u%0*d", number % 1000, LONG_NAME_BYTES - 3, 0);
    return name;
}

static void touch_pieces(void *context UNUSED, const struct iovec *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (pieces[i].iov_len > 0)
            (void)((volatile uint8_t *)pieces[i].iov_base)[pieces[i].iov_len - 1];
}

static void read_file(struct user *user, struct inode *inode, uint64_t size)
{
    struct fs_file *file;
    if (!TRY(user, fs_open(user->fs, inode, O_RDONLY, &file)))
        return;
    const uint64_t offsets[] = {0, size / 2, size - min_u64(size, 5000)};
    for (size_t i = 0; i < ARRAY_LEN(offsets); i++) {
        TRY(user, fs_read(user->fs, file, offsets[i], 6 * user->block, touch_pieces, NULL));
        uint64_t offset = offsets[i];
        int err = fs_seek(user->fs, file, i == 1 ? SEEK_DATA : SEEK_HOLE, &offset);
        TRY(user, err == -ENXIO ? 0 : err);
    }
    fs_close(user->fs, file);
}

static void read_xattrs(struct user *user, struct inode *inode)
{
    char *names = NULL;
    size_t bytes;
    if (!TRY(user, fs_listxattr(&ROOT, inode, &names, &bytes)))
        bytes = 0;
    for (size_t at = 0; at < bytes; at += strlen(names + at) + 1) {
        uint8_t *value;
        size_t value_bytes;
        if (TRY(user, fs_getxattr(inode, names + at, &value, &value_bytes)))
            free(value);
    }
    free(names);
}

struct listing {
    char (*names)[NAME_MAX + 1];
    size_t count;
    size_t long_names;
    size_t in_batch;
    uint64_t cookie;
};

static bool note_name(void *context, const struct dir_item *item)
{
    struct listing *listing = context;
    ASSERT(item->name.length > 0 && item->name.length <= NAME_MAX);
    ASSERT(item->next_cookie <= INT64_MAX);
    listing->long_names += item->name.length == LONG_NAME_BYTES;
    if (listing->count < NAMES_VISITED && !name_is_dots(item->name) &&
        (item->name.length != LONG_NAME_BYTES || listing->long_names <= LONG_NAMES_VISITED))
        *(char *)mempcpy(listing->names[listing->count++], item->name.text, item->name.length) = 0;
    listing->cookie = item->next_cookie;
    return ++listing->in_batch < LISTING_BATCH;
}

/* Lists to the end, in batches as the kernel does, and keeps the first names. Free them. */
static struct listing list(struct user *user, struct inode *dir)
{
    struct listing listing = {.names = must_alloc(NAMES_VISITED * sizeof(*listing.names))};
    do
        listing.in_batch = 0;
    while (TRY(user, fs_readdir(user->fs, dir, listing.cookie, note_name, &listing)) &&
           listing.in_batch == LISTING_BATCH);
    return listing;
}

static void read_node(struct user *user, struct inode *inode, const struct stat *attributes)
{
    char *target;
    read_xattrs(user, inode);
    if (S_ISREG(attributes->st_mode))
        read_file(user, inode, attributes->st_size);
    if (S_ISLNK(attributes->st_mode) && TRY(user, fs_readlink(user->fs, inode, &target)))
        free(target);
}

/* Goes by what it finds, so it also reaches what damage has renamed or retyped. */
static void walk(struct user *user, bool removes)
{
    struct inode *dirs[MAX_VISITS + 1] = {fs_root(user->fs)};
    size_t visits = 0;
    for (size_t next = 0, count = 1; next < count; next++) {
        struct listing listing = list(user, dirs[next]);
        for (size_t i = 0; i < listing.count && visits < MAX_VISITS; i++, visits++) {
            struct fs_entry entry;
            if (!TRY(user, fs_lookup(dirs[next], listing.names[i], &entry)))
                continue;
            struct stat attributes;
            fs_getattr(entry.inode, &attributes);
            if (!removes)
                read_node(user, entry.inode, &attributes);
            if (S_ISDIR(attributes.st_mode)) {
                dirs[count++] = entry.inode;
                continue;
            }
            if (removes)
                TRY(user, fs_unlink(user->fs, dirs[next], listing.names[i]));
            put(user, entry.inode);
        }
        free(listing.names);
        put(user, dirs[next]);
    }
}

static void read_everything(struct user *user)
{
    struct statvfs report;
    fs_statfs(user->fs, &report);
    walk(user, false);
}

static void resize(struct user *user, const char *path, uint64_t size)
{
    struct inode *inode = get(user, path);
    if (inode)
        TRY(user, fs_setattr(user->fs, &ROOT, inode, SET_SIZE, &(struct stat){.st_size = size}));
    put(user, inode);
}

static const char *const FILES[] = {"file", "four", "six", "unwritten", "fragments"};

static void write_files(struct user *user)
{
    struct fs *fs = user->fs;
    for (size_t i = 0; i < ARRAY_LEN(FILES); i++) {
        struct fs_file *file = open_path(user, FILES[i]);
        if (!file)
            continue;
        TRY(user, fs_write(fs, &ROOT, file, 10, DATA, 4 * user->block, 0));
        TRY(user, fs_write(fs, &ROOT, file, 30 * user->block + 1, DATA, 10, O_DIRECT));
        TRY(user, fs_write(fs, &ROOT, file, 2000 * user->block, DATA, user->block, 0));
        if (i % 2 == 0)
            TRY(user, fs_fsync(fs, file, false));
        fs_close(fs, file);
    }
}

static void punch_and_allocate(struct user *user)
{
    const int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    struct fs *fs = user->fs;
    uint64_t block = user->block;
    for (size_t i = 0; i < ARRAY_LEN(FILES); i++) {
        struct fs_file *file = open_path(user, FILES[i]);
        if (!file)
            continue;
        TRY(user, fs_fallocate(fs, &ROOT, file, punch, block - 1, block + 2));
        TRY(user, fs_fallocate(fs, &ROOT, file, FALLOC_FL_ZERO_RANGE, 5 * block, block + 9));
        TRY(user, fs_fallocate(fs, &ROOT, file, 0, 7 * block, 6 * block));
        TRY(user, fs_fallocate(fs, &ROOT, file, punch, 12 * block, 20 * block));
        fs_close(fs, file);
    }
}

static void truncate_files(struct user *user)
{
    resize(user, "fragments", 1330 * user->block + 5);
    for (size_t i = 0; i + 1 < ARRAY_LEN(FILES); i++) {
        resize(user, FILES[i], 5 * user->block + 5);
        resize(user, FILES[i], 9 * user->block);
    }
}

static void change_xattrs(struct user *user)
{
    static const char *const paths[] = {"file", "sharer", "xattrs", "acl"};
    struct fs *fs = user->fs;
    for (size_t i = 0; i < ARRAY_LEN(paths); i++) {
        struct inode *inode = get(user, paths[i]);
        if (!inode)
            continue;
        TRY(user, fs_setxattr(fs, &ROOT, inode, "user.small", DATA, 5, 0));
        TRY(user, fs_setxattr(fs, &ROOT, inode, "user.big", DATA, 300, 0));
        TRY(user, fs_setattr(fs, &ROOT, inode, SET_MODE | SET_UID,
                             &(struct stat){.st_mode = 0750, .st_uid = 300 * i}));
        TRY(user, fs_setxattr(fs, &ROOT, inode, "user.big", NULL, 0, 0));
        /* Only under ea_inode is there room for it. */
        int err = fs_setxattr(fs, &ROOT, inode, "user.huge", DATA, 5000, 0);
        TRY(user, err == -ENOSPC ? 0 : err);
        put(user, inode);
    }
}

static void create_nodes(struct user *user)
{
    char target[NAME_MAX + 1];
    create_in(user, "", (struct new_node){.name = "new-dir", .mode = S_IFDIR | 0755});
    create_in(user, "new-dir", (struct new_node){.name = "new", .mode = S_IFREG | 0644});
    create_in(user, "acl", (struct new_node){.name = "new-dir", .mode = S_IFDIR | 0755});
    create_in(user, "acl", (struct new_node){.mode = S_IFREG | 0644});
    create_in(user, "a",
              (struct new_node){.name = "new", .mode = S_IFLNK, .target = long_name(target, 0)});
    struct fs_file *file = open_path(user, "new-dir/new");
    if (file) {
        TRY(user, fs_write(user->fs, &ROOT, file, 0, DATA, sizeof(DATA), O_SYNC));
        /* Enough to leave the first group with room. */
        TRY(user, fs_fallocate(user->fs, &ROOT, file, 0, 0, 400 * user->block));
        fs_close(user->fs, file);
    }
}

static void grow_directories(struct user *user)
{
    static const char *const paths[] = {"full", "hashed", "deep", "linear"};
    struct inode *inode = get(user, "linked");
    for (size_t i = 0; inode && i < ARRAY_LEN(paths); i++) {
        struct inode *dir = get(user, paths[i]);
        char name[NAME_MAX + 1];
        struct fs_entry entry;
        for (unsigned number = 900; dir && number < 904; number++)
            if (TRY(user, fs_link(user->fs, &ROOT, inode, dir, long_name(name, number), &entry)))
                put(user, entry.inode);
        if (dir)
            TRY(user, fs_fsync_directory(user->fs, dir));
        put(user, dir);
    }
    put(user, inode);
}

static void rename_nodes(struct user *user)
{
    char name[NAME_MAX + 1];
    move(user, "a/b", "c", "hashed", "c", 0);
    move(user, "", "hashed", "a/b", "hashed", 0);
    move(user, "a/b/hashed", "c", "", "empty", 0);
    move(user, "a/b", "hashed", "", "hashed", RENAME_NOREPLACE);
    move(user, "a", "b", "", "pipe", RENAME_EXCHANGE);
    move(user, "", "device", "a", "file", RENAME_WHITEOUT);
    move(user, "linear", long_name(name, 1), "deep", "moved", 0);
    remove_from(user, "", "empty", true);
    remove_from(user, "", "pipe", true);
    remove_from(user, "", "lost+found", true);
}

static void sync_volume(struct user *user)
{
    TRY(user, fs_sync(user->fs));
}

static void (*const STEPS[])(struct user *user) = {
    read_everything, write_files,      punch_and_allocate, truncate_files, change_xattrs,
    create_nodes,    grow_directories, rename_nodes,       sync_volume,
};

/* One more, for going straight to the removal. */
const unsigned EXERCISE_STEPS = ARRAY_LEN(STEPS) + 1;

void exercise(struct fs *fs, const struct trial *trial, struct outcome *outcome)
{
    struct statvfs report;
    fs_statfs(fs, &report);
    struct user user = {fs, trial, outcome, report.f_frsize};
    if (trial->options & READ_ONLY) {
        read_everything(&user);
        return;
    }
    for (size_t i = 0; trial->first_step < ARRAY_LEN(STEPS) && i < ARRAY_LEN(STEPS); i++)
        STEPS[(trial->first_step + i) % ARRAY_LEN(STEPS)](&user);
    walk(&user, true);
    /* Onto the blocks and inodes that have just been freed. */
    sync_volume(&user);
    create_in(&user, "", (struct new_node){.name = "last", .mode = S_IFDIR | 0755});
}
