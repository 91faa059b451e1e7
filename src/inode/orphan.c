#include "inode/orphan.h"

#include "base/checksum.h"

/* The list is chained through the deletion time. With no `inode`, sets its head. */
static int set_link(struct handle *handle, struct volume *volume, struct inode *inode,
                    uint32_t next_ino)
{
    if (inode)
        return inode_set_deletion_time(handle, inode, next_ino);
    volume->super->s_last_orphan = next_ino;
    superblock_seal(&volume->geometry, volume->super);
    journal_dirty(handle, volume->super_buffer);
    return 0;
}

int orphan_add(struct handle *handle, struct inode *inode)
{
    struct volume *volume = inode->volume;
    int err = 0;
    lock_exclusive(&volume->super_lock, RANK_ORPHANS);
    if (!inode->is_orphan && !inode_is_ghost(inode) &&
        !(err = set_link(handle, volume, inode, volume->super->s_last_orphan))) {
        set_link(handle, volume, NULL, inode->ino);
        TAILQ_INSERT_HEAD(&inode->table->orphans, inode, orphan_link);
        inode->is_orphan = true;
    }
    unlock(&volume->super_lock, RANK_ORPHANS);
    return err;
}

static void leave_list(struct inode *inode)
{
    TAILQ_REMOVE(&inode->table->orphans, inode, orphan_link);
    inode->is_orphan = false;
}

int orphan_remove(struct handle *handle, struct inode *inode)
{
    if (!inode->is_orphan)
        return 0;
    struct volume *volume = inode->volume;
    lock_exclusive(&volume->super_lock, RANK_ORPHANS);
    struct inode *next = TAILQ_NEXT(inode, orphan_link);
    int err =
        set_link(handle, volume, TAILQ_PREV(inode, orphan_list, orphan_link), next ? next->ino : 0);
    if (!err)
        err = set_link(handle, volume, inode, 0);
    if (!err)
        leave_list(inode);
    unlock(&volume->super_lock, RANK_ORPHANS);
    return err;
}

/* The abort keeps the inode on the list on disk: a neighbour's removal would cut it out. */
void orphan_abandon(struct inode *inode)
{
    if (!inode->is_orphan)
        return;
    journal_abort(inode->volume->journal, "an orphan could not be cleaned up");
    lock_exclusive(&inode->volume->super_lock, RANK_ORPHANS);
    leave_list(inode);
    unlock(&inode->volume->super_lock, RANK_ORPHANS);
}

bool orphans_exist(struct inode_table *table)
{
    lock_shared(&table->volume->super_lock, RANK_ORPHANS);
    bool exist = !TAILQ_EMPTY(&table->orphans);
    unlock(&table->volume->super_lock, RANK_ORPHANS);
    return exist;
}

static int get_orphan(struct inode_table *table, uint32_t ino, struct inode **inode)
{
    int err = inode_get(table, ino, INODE_ORPHANED, inode);
    if (err || !(*inode)->is_orphan)
        return err;
    inode_put(*inode);
    return volume_damaged(table->volume, "it names an inode twice", "the orphan list");
}

static int load_list(struct inode_table *table)
{
    for (uint32_t ino = table->volume->super->s_last_orphan; ino != 0;) {
        struct inode *inode;
        int err = get_orphan(table, ino, &inode);
        if (err)
            return err;
        TAILQ_INSERT_TAIL(&table->orphans, inode, orphan_link);
        inode->is_orphan = true;

        struct inode_slot slot;
        err = inode_slot_open(inode, &slot);
        if (err)
            return err;
        ino = ((struct ext2_inode *)slot.bytes)->i_dtime;
        inode_slot_close(NULL, inode, &slot);
    }
    return 0;
}

static struct ext4_orphan_block_tail *tail_of(const struct inode *file, uint8_t *block)
{
    return (struct ext4_orphan_block_tail *)(block + file->volume->geometry.block_bytes) - 1;
}

static uint32_t block_checksum(const struct inode *file, uint64_t pblk, uint8_t *block)
{
    return crc32c(crc32c(file->map.seed, &pblk, sizeof(pblk)), block,
                  (uint8_t *)tail_of(file, block) - block);
}

static const char *verify_block(const void *context, uint64_t pblk, uint8_t *block)
{
    const struct inode *file = context;
    const struct ext4_orphan_block_tail *tail = tail_of(file, block);
    if (tail->ob_magic != EXT4_ORPHAN_BLOCK_MAGIC)
        return "bad magic number";
    bool is_sound = !file->volume->geometry.has_checksums ||
                    tail->ob_checksum == block_checksum(file, pblk, block);
    return is_sound ? NULL : BAD_CHECKSUM;
}

static int move_to_list(struct inode *file, struct page *buffer, uint32_t *entry)
{
    struct inode *inode;
    int err = get_orphan(file->table, *entry, &inode);
    if (err)
        return err;
    struct handle handle;
    err = journal_start(file->volume->journal, ORPHAN_CREDITS + 1, &handle);
    if (!err) {
        *entry = 0;
        if (file->volume->geometry.has_checksums)
            tail_of(file, buffer->data)->ob_checksum =
                block_checksum(file, buffer->index, buffer->data);
        journal_dirty(&handle, buffer);
        err = journal_stop(&handle, orphan_add(&handle, inode));
    }
    if (err)
        inode_put(inode);
    return err;
}

static int empty_block(struct inode *file, uint32_t lblk)
{
    struct extent run;
    int err = map_lookup(&file->map, lblk, &run);
    if (err)
        return err;
    if (run.state != EXTENT_WRITTEN)
        return inode_damaged(file, "the orphan file has a hole");
    struct buffer_type type = {
        .kind = buffer_kind(KIND_ORPHAN_FILE, file->ino), .verify = verify_block, .context = file};
    struct page *buffer;
    err = volume_read(file->volume, run.pblk, &type, &buffer);
    if (err)
        return err;
    uint32_t *end = (uint32_t *)tail_of(file, buffer->data);
    for (uint32_t *entry = (uint32_t *)buffer->data; !err && entry < end; entry++)
        if (*entry != 0)
            err = move_to_list(file, buffer, entry);
    page_put(file->volume->cache, buffer);
    return err;
}

int orphans_load(struct inode_table *table)
{
    struct volume *volume = table->volume;
    int err = load_list(table);
    if (err || !(volume->super->s_feature_compat & EXT4_FEATURE_COMPAT_ORPHAN_FILE) ||
        !(volume->super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT))
        return err;

    struct inode *file;
    err = inode_get(table, volume->super->s_orphan_file_inum, INODE_OF_VOLUME, &file);
    if (err)
        return err;
    if (!S_ISREG(file->type))
        err = inode_damaged(file, "the orphan file is not a regular file");
    for (uint32_t lblk = 0; !err && lblk < file->size >> volume->geometry.block_shift; lblk++)
        err = empty_block(file, lblk);
    inode_put(file);
    return err;
}

void orphans_unload(struct inode_table *table)
{
    while (!TAILQ_EMPTY(&table->orphans))
        leave_list(TAILQ_FIRST(&table->orphans));
}
