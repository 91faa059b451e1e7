/* The inodes of a fast-commit replay. Each is held to the end: a nameless one may get a name. */
#include "inode/inline.h"
#include "recovery/internal.h"

/* These flags say how this inode's contents are laid out, which is the replay's own choice. */
#define LAYOUT_FLAGS (EXT4_EXTENTS_FL | EXT4_INLINE_DATA_FL | EXT2_INDEX_FL)

static int compare_files(const struct replayed_inode *a, const struct replayed_inode *b)
{
    return compare_u64(a->ino, b->ino);
}

RB_DEFINE(replayed_inodes, replayed_inode, node, compare_files)

/* Takes over the reference to `inode`, which may be NULL. */
static struct replayed_inode *add_file(struct replay *replay, uint32_t ino, struct inode *inode)
{
    struct replayed_inode *file = must_alloc(sizeof(*file));
    *file = (struct replayed_inode){
        .ino = ino,
        .inode = inode,
        .born_at = replay->records,
        .size_before = inode ? inode->size : 0,
    };
    RB_INSERT(replayed_inodes, &replay->files, file);
    return file;
}

int replayed_inode_get(struct replay *replay, uint32_t ino, struct replayed_inode **file)
{
    const struct geometry *geometry = &replay->volume->geometry;
    *file = RB_FIND(replayed_inodes, &replay->files, &(struct replayed_inode){.ino = ino});
    if (*file)
        return 0;
    if (ino > geometry->inode_count || inode_is_reserved(geometry, ino))
        return replay_refuse(replay, "no file can have one of the inode numbers");

    bool is_used;
    struct inode *inode = NULL;
    int err = inode_number_is_used(replay->volume, ino, &is_used);
    if (!err && is_used)
        err = inode_get(replay->inodes, ino, INODE_ORPHANED, &inode);
    if (!err)
        *file = add_file(replay, ino, inode);
    return err;
}

int replay_load_orphans(struct replay *replay)
{
    struct inode_table *table = replay->inodes;
    int err = orphans_load(table);
    struct inode *orphan;
    TAILQ_FOREACH (orphan, &table->orphans, orphan_link)
        add_file(replay, orphan->ino, orphan);
    return err;
}

void replay_drop_nameless(struct replay *replay)
{
    struct replayed_inode *file;
    RB_FOREACH (file, replayed_inodes, &replay->files) {
        if (file->inode && file->inode->record.links == 0) {
            inode_put(file->inode);
            file->inode = NULL;
        }
    }
}

void replay_release_inodes(struct replay *replay)
{
    replay_drop_nameless(replay);
    /* The orphans that are left have a truncation to finish, which the mount does. */
    orphans_unload(replay->inodes);
    struct replayed_inode *file;
    struct replayed_inode *next;
    RB_FOREACH_SAFE (file, replayed_inodes, &replay->files, next) {
        RB_REMOVE(replayed_inodes, &replay->files, file);
        inode_put(file->inode);
        free(file);
    }
}

/* What a record says of an inode. */
struct description {
    struct inode_record record;
    uint8_t *slot; /* whole: zeros stand for what the record leaves out */
};

static const char *decode(const struct geometry *geometry, const struct fast_commit_record *source,
                          struct description *description)
{
    if (source->slot_bytes > geometry->inode_bytes)
        return "an inode is too long";
    memcpy(description->slot, source->slot, source->slot_bytes);
    inode_slot_seal(geometry, source->ino, description->slot);
    const char *problem = inode_slot_verify(geometry, source->ino, description->slot);
    if (!problem)
        problem = inode_record_decode(geometry, description->slot, &description->record);
    if (!problem && (description->record.flags & EXT4_EA_INODE_FL))
        problem = "an inode holds an xattr's value";
    return problem;
}

/* The birth time and any inline data are past the base fields. */
static int copy_rest_of_slot(struct handle *handle, struct inode *inode,
                             const struct description *description)
{
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    /* The project changes when the inode is stored, so that the quota follows. */
    struct ext2_inode_large *raw = (void *)slot.bytes;
    bool has_project =
        inode->volume->geometry.has_projects && inode_record_has_project(&description->record);
    uint32_t project = has_project && inode_record_has_project(&inode->record) ? raw->i_projid : 0;
    memcpy(slot.bytes + EXT2_GOOD_OLD_INODE_SIZE, description->slot + EXT2_GOOD_OLD_INODE_SIZE,
           inode->volume->geometry.inode_bytes - EXT2_GOOD_OLD_INODE_SIZE);
    if (has_project)
        raw->i_projid = project;
    inode->record.extra_bytes = description->record.extra_bytes;
    inode_slot_close(handle, inode, &slot);
    return 0;
}

static int fill_new(struct handle *handle, struct inode *inode,
                    const struct description *description)
{
    int err = copy_rest_of_slot(handle, inode, description);
    /* Its names come one by one, and they need a block. */
    if (!err && S_ISDIR(inode->type) && inode_is_inline(inode))
        err = inline_end(handle, inode, SPACE_PROMISED, NULL);
    return node_finish(handle, inode, false, err);
}

static int create(struct replay *replay, struct replayed_inode *file,
                  const struct description *description)
{
    inode_put(file->inode);
    file->inode = NULL;
    file->born_at = replay->commit_start;

    struct inode_record record = description->record;
    record.links = 0;
    record.blocks = record.xattr_pblk = 0;
    record.flags &= ~EXT2_INDEX_FL;
    if (S_ISDIR(record.mode))
        record.disk_size = 0;
    struct handle handle;
    int err =
        journal_start(replay->volume->journal, INODE_CREATE_CREDITS + INLINE_END_CREDITS, &handle);
    if (err)
        return err;
    err = inode_create_as(&handle, replay->inodes, file->ino, &record, &file->inode);
    return journal_stop(&handle, err ? err : fill_new(&handle, file->inode, description));
}

static int make_inline(struct handle *handle, struct inode *inode,
                       const struct description *description)
{
    int err = 0;
    for (uint32_t next = 0; !err && next < LBLK_END && inode->map.kind != MAP_NONE;)
        err = inode_free_blocks(handle, inode, &next, LBLK_END);
    if (err)
        return err;
    map_reset(&inode->map, MAP_NONE);
    memcpy(inode->record.root, description->record.root, INODE_ROOT_BYTES);
    inode->record.flags = description->record.flags;
    return copy_rest_of_slot(handle, inode, description);
}

static int update(struct inode *inode, const struct description *description)
{
    const struct inode_record *wanted = &description->record;
    struct inode_record *record = &inode->record;
    if (wanted->extra_bytes > record->extra_bytes)
        inode_expand(inode, SPACE_PROMISED);
    struct handle handle;
    int err = journal_start(inode->volume->journal, INLINE_END_CREDITS + QUOTA_CREDITS, &handle);
    if (err)
        return err;
    if (S_ISREG(inode->type)) {
        if (wanted->flags & EXT4_INLINE_DATA_FL)
            err = make_inline(&handle, inode, description);
        else if (inode_is_inline(inode))
            err = inline_end(&handle, inode, SPACE_PROMISED, NULL);
        inode->size = record->disk_size = wanted->disk_size;
    }
    record->mode = wanted->mode;
    record->uid = wanted->uid;
    record->gid = wanted->gid;
    record->project = inode_record_has_project(record) ? wanted->project : 0;
    record->flags = (record->flags & LAYOUT_FLAGS) | (wanted->flags & ~LAYOUT_FLAGS);
    record->atime = inode_time_clamp(record->extra_bytes, wanted->atime);
    record->mtime = inode_time_clamp(record->extra_bytes, wanted->mtime);
    record->ctime = inode_time_clamp(record->extra_bytes, wanted->ctime);
    return inode_store_and_stop(&handle, inode, err);
}

static int apply_description(struct replay *replay, struct replayed_inode *file,
                             const struct description *description)
{
    struct inode *inode = file->inode;
    int err = quota_prepare(replay->inodes, &description->record);
    if (err)
        return err;
    bool has_new_generation = !inode || inode->record.generation != description->record.generation;
    if (has_new_generation && (!inode || inode->record.links == 0))
        return create(replay, file, description);
    /* Only without checksums can a program give a file another generation. */
    if (inode->type != (description->record.mode & S_IFMT) ||
        (has_new_generation && replay->volume->geometry.has_checksums))
        return replay_refuse(replay, "a new inode has the number of one in use");
    inode->record.generation = description->record.generation;
    return update(inode, description);
}

int replayed_inode_describe(struct replay *replay, struct replayed_inode *file)
{
    const struct geometry *geometry = &replay->volume->geometry;
    struct description description = {.slot = must_zalloc(geometry->inode_bytes)};
    const char *problem = decode(geometry, file->description, &description);
    int err =
        problem ? replay_refuse(replay, problem) : apply_description(replay, file, &description);
    free(description.slot);
    file->description = NULL;
    return err;
}
