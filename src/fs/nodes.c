/* Reaching inodes by name, and letting go of them. */
#include "fs/internal.h"

/* One inode may be in memory for so much of cache_size. The inode itself takes about 700 bytes. */
#define CACHE_BYTES_PER_INODE KIB

bool caller_is_root(const struct caller *caller)
{
    return caller->uid == 0 || caller->acts_as_root;
}

bool caller_in_group(const struct caller *caller, gid_t gid)
{
    return caller->gid == gid || (caller->has_group && caller->has_group(caller, gid));
}

enum space_class caller_space_class(const struct fs *fs, const struct caller *caller)
{
    gid_t group = fs->config.reserved_gid;
    if (caller->is_unprivileged)
        return SPACE_USER;
    if (caller_is_root(caller))
        return SPACE_ROOT;
    bool is_privileged = fs->config.shares_reserved_blocks ||
                         caller->uid == fs->config.reserved_uid ||
                         (group != 0 && caller_in_group(caller, group));
    return is_privileged ? SPACE_RESERVED : SPACE_USER;
}

static int check_name(const struct inode *dir, const char *name)
{
    if (!S_ISDIR(dir->type))
        return -ENOTDIR;
    if (!name)
        return 0;
    if (strlen(name) > EXT2_NAME_LEN)
        return -ENAMETOOLONG;
    return !*name || strchr(name, '/') || name_is_dots(name_of(name)) ? -EINVAL : 0;
}

int check_directory_change(const struct fs *fs, const struct inode *dir, const char *name)
{
    int err = check_name(dir, name);
    return !err && fs_is_read_only(fs) ? -EROFS : err;
}

void use_inode(struct inode *inode)
{
    inode_hold(inode);
    as_node(inode)->users++;
}

int child_get(struct inode *dir, uint32_t ino, struct inode **child)
{
    if (ino == dir->ino || ino == EXT2_ROOT_INO) {
        inode_damaged(dir, "a name in it leads to itself or to the root");
        return -EUCLEAN;
    }
    int err = inode_get(dir->table, ino, INODE_BY_NAME, child);
    if (!err) {
        as_node(*child)->users++;
        as_node(*child)->found_in = dir->ino;
    }
    return err;
}

int parent_get(struct inode *dir, struct inode **parent)
{
    uint32_t ino;
    inode_lock_shared(dir);
    int err = dir->record.links > 0 ? dir_lookup(dir, name_of(".."), &ino) : -ENOENT;
    if (!err)
        err = inode_get(dir->table, ino, INODE_BY_NAME, parent);
    inode_unlock(dir);
    return err;
}

void fill_entry(struct inode *inode, struct fs_entry *entry)
{
    entry->inode = inode;
    entry->generation = inode->record.generation;
}

int fs_lookup(struct inode *dir, const char *name, struct fs_entry *entry)
{
    int err = check_name(dir, name);
    if (err)
        return err;
    uint32_t ino;
    struct inode *child;
    inode_lock_shared(dir);
    err = dir_lookup(dir, name_of(name), &ino);
    if (!err)
        err = child_get(dir, ino, &child);
    inode_unlock(dir);
    if (!err)
        fill_entry(child, entry);
    return err;
}

void fs_forget(struct fs *fs, struct inode *inode, uint64_t uses)
{
    if (!inode || uses == 0)
        return;
    bool is_dead = false;
    bool is_last = atomic_fetch_sub(&as_node(inode)->users, uses) == uses;
    if (is_last && as_node(inode)->has_unseen_opens)
        end_unseen_opens(fs, inode);
    if (is_last && fs->volume.journal) {
        inode_lock(inode);
        is_dead = inode->record.links == 0 && as_node(inode)->users == 0;
        /* A temporary file's data need never reach the device. */
        if (is_dead)
            flusher_discard(inode);
        inode_unlock(inode);
    }
    inode->references -= uses - 1;
    inode_put(inode);
    if (is_dead)
        fs_note_change(fs);
}

bool fs_names_can_be_cached(const struct fs *fs)
{
    return !fs->volume.geometry.has_casefold;
}

struct inode *fs_inode_by_number(struct fs *fs, uint64_t ino)
{
    return ino <= UINT32_MAX ? inode_peek(&fs->files.inodes, ino) : NULL;
}

uint32_t fs_inode_number(const struct inode *inode)
{
    return inode->ino;
}

mode_t fs_inode_type(const struct inode *inode)
{
    return inode->type;
}

uint32_t fs_inode_generation(const struct inode *inode)
{
    return inode->record.generation;
}

bool fs_inode_has_writers(const struct inode *inode)
{
    return as_file(inode)->writers > 0;
}

bool fs_take_lost_setid(struct inode *inode)
{
    atomic_bool *has_lost = &as_node(inode)->has_lost_setid;
    return *has_lost && atomic_exchange(has_lost, false);
}

_Atomic uint64_t *fs_client_listing(struct inode *inode)
{
    return &as_node(inode)->client_listing;
}

_Atomic uint32_t *fs_client_tag(struct inode *inode)
{
    return &as_node(inode)->client_tag;
}

size_t fs_inodes_in_memory(const struct fs *fs)
{
    return fs->files.inodes.count;
}

bool fs_has_too_many_inodes(const struct fs *fs)
{
    return fs->files.inodes.count > fs->config.cache.bytes / CACHE_BYTES_PER_INODE;
}

static void add_if_unused(struct inode *inode, void *context)
{
    struct unused_inodes *found = context;
    const struct node *node = as_node(inode);
    struct span cached = node->client_cache.pages;
    uint64_t cached_bytes = (uint64_t)(cached.end - cached.first)
                            << inode->volume->geometry.block_shift;
    if (node->users == 0 || node->opens > 0 || cached_bytes > found->most_cached_bytes)
        return;
    found->numbers =
        grow_array(found->numbers, &found->capacity, found->count + 1, sizeof(*found->numbers));
    found->numbers[found->count++] = inode->ino;
}

void fs_list_unused_inodes(struct fs *fs, unsigned part, struct unused_inodes *found)
{
    _Static_assert((int)FS_INODE_PARTS == (int)INODE_SHARDS, "a part is a shard");
    inode_table_visit(&fs->files.inodes, part, add_if_unused, found);
}

int fs_readdir(struct fs *fs, struct inode *dir, uint64_t cookie, dir_visitor *visit, void *context)
{
    if (!S_ISDIR(dir->type))
        return -ENOTDIR;
    as_node(dir)->is_listed = true;
    touch_atime(fs, dir);
    inode_lock_shared(dir);
    int err =
        dir->record.links > 0 ? dir_list(dir, &fs->bookmarks, cookie, visit, context) : -ENOENT;
    inode_unlock(dir);
    return err;
}

int fs_readdir_entry(struct inode *dir, const struct dir_item *item, struct fs_entry *entry)
{
    struct inode *child;
    int err = child_get(dir, item->ino, &child);
    if (!err)
        fill_entry(child, entry);
    return err;
}

int fs_readlink(struct fs *fs, struct inode *inode, char **target)
{
    if (!S_ISLNK(inode->type))
        return -EINVAL;
    touch_atime(fs, inode);
    inode_lock_shared(inode);
    int err = symlink_read(inode, target);
    inode_unlock(inode);
    return err;
}
