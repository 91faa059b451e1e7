/* Moving an inode between memory and its slot in the inode table. */
#include "inode/quota.h"

#define OVERFLOW_ID 65534

int inode_damaged(struct inode *inode, const char *problem)
{
    return volume_damaged(inode->volume, problem, "inode %" PRIu32, inode->ino);
}

struct timespec inode_now(const struct inode *inode)
{
    return inode_time_clamp(inode->record.extra_bytes, volume_clock(inode->volume));
}

void inode_touch_contents(struct inode *inode)
{
    inode->record.mtime = inode->record.ctime = inode_now(inode);
}

/* The orphan list writes to slots whose inodes it has not locked, hence a mutex of their own. */
static pthread_mutex_t *slot_mutex(struct inode *inode)
{
    return &inode->table->slot_mutexes[inode->ino % SLOT_MUTEXES];
}

static bool synthesise_zeros(const void *context, uint8_t *block)
{
    memset(block, 0, ((const struct geometry *)context)->block_bytes);
    return true;
}

static uint64_t offset_in_table(const struct geometry *geometry, uint32_t ino)
{
    return (uint64_t)((ino - 1) % geometry->inodes_per_group) * geometry->inode_bytes;
}

static int get_table_block(struct volume *volume, uint32_t ino, bool is_unused,
                           struct page **buffer)
{
    const struct geometry *geometry = &volume->geometry;
    uint32_t group = group_of_inode(geometry, ino);
    struct buffer_type type = {
        .kind = buffer_kind(KIND_INODE_TABLE, group),
        .synthesise = is_unused ? synthesise_zeros : NULL,
        .context = geometry,
    };
    uint64_t index = offset_in_table(geometry, ino) >> geometry->block_shift;
    return volume_read(volume, volume->groups[group].record.inode_table + index, &type, buffer);
}

/* The files of one directory are mostly neighbours. What was never used may hold anything. */
static void fetch_neighbours(struct volume *volume, uint32_t ino)
{
    const struct geometry *geometry = &volume->geometry;
    uint32_t group = group_of_inode(geometry, ino);
    uint64_t table = volume->groups[group].record.inode_table;
    uint64_t index = offset_in_table(geometry, ino) >> geometry->block_shift;
    if (buffer_is_cached(volume->cache, table + index))
        return;
    struct group_record record = group_snapshot(volume, group);
    uint64_t used_blocks =
        div_round_up((uint64_t)group_inodes_ever_used(geometry, &record) * geometry->inode_bytes,
                     geometry->block_bytes);
    uint64_t pblks[MAX_BUFFERS_AHEAD];
    size_t most = buffers_worth_fetching(volume->cache);
    size_t count = 0;
    for (uint64_t next = index - index % most; count < most && next < used_blocks; next++)
        pblks[count++] = table + next;
    buffers_fetch(volume->cache, pblks, count,
                  &(struct buffer_type){.kind = buffer_kind(KIND_INODE_TABLE, group)});
}

static int open_slot(struct inode *inode, bool is_block_unused, struct inode_slot *slot)
{
    const struct geometry *geometry = &inode->volume->geometry;
    int err = get_table_block(inode->volume, inode->ino, is_block_unused, &slot->buffer);
    if (err)
        return err;
    slot->bytes =
        slot->buffer->data + offset_in_table(geometry, inode->ino) % geometry->block_bytes;
    pthread_mutex_lock(slot_mutex(inode));
    return 0;
}

/* e2fsck reads every slot up to the last that was used, and a lazy table holds anything. */
int inode_clear_skipped(struct handle *handle, struct volume *volume,
                        const struct inode_grant *grant)
{
    const struct geometry *geometry = &volume->geometry;
    if (group_snapshot(volume, group_of_inode(geometry, grant->ino)).flags & EXT2_BG_INODE_ZEROED)
        return 0;
    unsigned credits = handle->credits + 1;
    for (uint32_t ino = grant->ino - grant->skipped; ino < grant->ino; ino++) {
        if (offset_in_table(geometry, ino) % geometry->block_bytes != 0)
            continue;
        struct page *buffer;
        int err = journal_renew(handle, credits);
        if (!err)
            err = get_table_block(volume, ino, true, &buffer);
        if (err)
            return err;
        journal_dirty(handle, buffer);
        page_put(volume->cache, buffer);
    }
    return 0;
}

int inode_slot_open(struct inode *inode, struct inode_slot *slot)
{
    return open_slot(inode, false, slot);
}

void inode_slot_close(struct handle *handle, struct inode *inode, struct inode_slot *slot)
{
    if (handle)
        inode_slot_seal(&inode->volume->geometry, inode->ino, slot->bytes);
    pthread_mutex_unlock(slot_mutex(inode));
    if (handle)
        journal_dirty(handle, slot->buffer);
    page_put(inode->volume->cache, slot->buffer);
}

void inode_start_map(struct inode *inode)
{
    bool has_extents = inode->volume->geometry.has_extents;
    inode->record.flags &= ~(EXT4_EXTENTS_FL | EXT4_INLINE_DATA_FL);
    inode->record.flags |= has_extents ? EXT4_EXTENTS_FL : 0;
    map_reset(&inode->map, has_extents ? MAP_EXTENTS : MAP_INDIRECT);
}

static bool is_short_link(const struct inode *inode)
{
    const struct geometry *geometry = &inode->volume->geometry;
    uint64_t xattr_blocks = inode->record.xattr_pblk ? 1U << geometry->cluster_shift : 0;
    /* Values in inodes of their own count among its blocks too. */
    return S_ISLNK(inode->type) && inode->size < INODE_ROOT_BYTES &&
           (inode->record.blocks <= xattr_blocks || geometry->has_xattr_inodes);
}

static void derive_from_record(struct inode *inode)
{
    const struct inode_record *record = &inode->record;
    inode->type = record->mode & S_IFMT;
    inode->size = record->disk_size;
    inode->map.seed = inode_checksum_seed(&inode->volume->geometry, inode->ino, record->generation);
    bool has_contents = S_ISREG(inode->type) || S_ISDIR(inode->type) || S_ISLNK(inode->type);
    if (!has_contents || is_short_link(inode) || (record->flags & EXT4_INLINE_DATA_FL))
        inode->map.kind = MAP_NONE;
    else
        inode->map.kind = record->flags & EXT4_EXTENTS_FL ? MAP_EXTENTS : MAP_INDIRECT;
}

static const char *verify_record(const struct inode *inode)
{
    const struct inode_record *record = &inode->record;
    if (record->xattr_pblk && !blocks_are_ordinary(inode->volume, record->xattr_pblk, 1))
        return "bad xattr block number";
    if (S_ISDIR(inode->type) && inode->map.kind != MAP_NONE &&
        inode->size % inode->volume->geometry.block_bytes != 0)
        return "bad directory size";
    return map_verify_root(&inode->map);
}

static const char *verify_loaded(const struct inode *inode, enum inode_access access)
{
    const struct inode_record *record = &inode->record;
    if (record->links == 0 && access != INODE_ORPHANED)
        return "it is in use, but has no links";
    if (!(record->flags & EXT4_EA_INODE_FL) != (access != INODE_OF_XATTR) &&
        access != INODE_ORPHANED)
        return "it is used both as a file and as an xattr's value";
    return verify_record(inode);
}

/* Under nouid32, as in Linux: high halves are not read, and a larger id is stored as nobody's. */
static void ignore_high_ids(const struct inode *inode, struct inode_record *record)
{
    if (inode->table->has_16bit_ids) {
        record->uid &= UINT16_MAX;
        record->gid &= UINT16_MAX;
    }
}

uint32_t inode_storable_id(const struct inode_table *table, uint32_t id)
{
    return table->has_16bit_ids && id > UINT16_MAX ? OVERFLOW_ID : id;
}

static void encode_record(const struct inode *inode, struct inode_record record, uint8_t *slot)
{
    record.uid = inode_storable_id(inode->table, record.uid);
    record.gid = inode_storable_id(inode->table, record.gid);
    inode_record_encode(&inode->volume->geometry, &record, slot);
}

int inode_load(struct inode *inode, enum inode_access access)
{
    const struct geometry *geometry = &inode->volume->geometry;
    if (access == INODE_BY_NAME)
        fetch_neighbours(inode->volume, inode->ino);
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    const char *problem = inode_slot_verify(geometry, inode->ino, slot.bytes);
    if (!problem)
        problem = inode_record_decode(geometry, slot.bytes, &inode->record);
    inode_slot_close(NULL, inode, &slot);
    if (problem)
        return inode_damaged(inode, problem);

    ignore_high_ids(inode, &inode->record);
    derive_from_record(inode);
    if (access == INODE_BY_HANDLE &&
        (inode->record.links == 0 || has_flags(inode, EXT4_EA_INODE_FL)))
        return -ESTALE;
    problem = verify_loaded(inode, access);
    return problem ? inode_damaged(inode, problem) : quota_find_payers(inode);
}

/* Only for the quota. The mode is 0 if the inode has never been stored. */
static struct inode_record counted_record(const struct inode *inode, const uint8_t *slot)
{
    struct inode_record record = {0};
    if (inode->table->quota)
        inode_record_decode(&inode->volume->geometry, slot, &record);
    ignore_high_ids(inode, &record);
    return record;
}

int inode_read_slot(struct inode *inode, struct inode_record *record)
{
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    *record = counted_record(inode, slot.bytes);
    inode_slot_close(NULL, inode, &slot);
    return 0;
}

bool inode_differs_from_slot(struct inode *inode)
{
    struct inode_slot slot;
    if (inode_is_ghost(inode) || inode_slot_open(inode, &slot) != 0)
        return false;
    struct inode_record found;
    const char *problem = inode_record_decode(&inode->volume->geometry, slot.bytes, &found);
    inode_slot_close(NULL, inode, &slot);
    ignore_high_ids(inode, &found);
    const struct inode_record *ours = &inode->record;
    return problem || (found.mode & S_IFMT) != inode->type ||
           found.generation != ours->generation || found.links != ours->links ||
           found.uid != inode_storable_id(inode->table, ours->uid) ||
           found.gid != inode_storable_id(inode->table, ours->gid) ||
           found.disk_size != ours->disk_size || found.xattr_pblk != ours->xattr_pblk ||
           memcmp(found.root, ours->root, sizeof(found.root)) != 0;
}

int inode_format(struct handle *handle, struct inode *inode, bool is_block_unused)
{
    struct inode_slot slot;
    int err = open_slot(inode, is_block_unused, &slot);
    if (err)
        return err;
    inode_slot_clear(&inode->volume->geometry, slot.bytes, inode->record.ctime);
    inode->record.extra_bytes = inode->volume->geometry.wanted_extra_bytes;
    inode->record.birth = inode_slot_birth(&inode->volume->geometry, slot.bytes);
    inode_slot_close(handle, inode, &slot);
    derive_from_record(inode);
    if (inode->map.kind != MAP_NONE)
        inode_start_map(inode);
    inode->lacks_capability = true;
    inode->datasync_tid = handle->tid;
    return 0;
}

int inode_set_deletion_time(struct handle *handle, struct inode *inode, uint32_t value)
{
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    ((struct ext2_inode *)slot.bytes)->i_dtime = value;
    inode_slot_close(handle, inode, &slot);
    return 0;
}

int inode_mark_deleted(struct handle *handle, struct inode *inode)
{
    const struct geometry *geometry = &inode->volume->geometry;
    struct inode_record emptied = inode->record;
    emptied.disk_size = emptied.blocks = emptied.xattr_pblk = 0;
    if (inode->map.kind != MAP_NONE)
        memset(emptied.root, 0, sizeof(emptied.root));
    if (inode->map.kind == MAP_EXTENTS)
        extent_node_init((extent_node *)emptied.root, INODE_ROOT_BYTES, 0);
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err)
        return err;
    struct inode_record before = counted_record(inode, slot.bytes);
    encode_record(inode, emptied, slot.bytes);
    /* A smaller value would look like a link in the orphan list. */
    ((struct ext2_inode *)slot.bytes)->i_dtime =
        max_u64((uint32_t)volume_clock(inode->volume).tv_sec, geometry->inode_count);
    inode_slot_close(handle, inode, &slot);
    return quota_follow_slot(handle, inode, &before, &(struct inode_record){0});
}

/* What inode_load() would refuse. Its table's block cannot be verified whole: slots may be unused.
 */
static const char *verify_stored(const struct inode *inode, const uint8_t *slot)
{
    struct inode_record stored;
    const char *problem = inode_record_decode(&inode->volume->geometry, slot, &stored);
    /* A replay builds an inode in steps, and verifies it when it loads the volume again. */
    return problem || inode->volume->is_replaying ? problem : verify_record(inode);
}

int inode_store(struct handle *handle, struct inode *inode)
{
    ASSERT_INODE_LOCKED(inode);
    if (inode_is_ghost(inode)) {
        inode->has_stale_times = false;
        return 0;
    }
    struct inode_slot slot;
    int err = inode_slot_open(inode, &slot);
    if (err) {
        handle->has_changes = true; /* in memory, where the disk can no longer follow */
        return err;
    }
    const struct ext2_inode *old = (const void *)slot.bytes;
    bool matters_to_data = inode->map.has_changed || old->i_links_count != inode->record.links ||
                           join_halves(old->i_size, old->i_size_high) != inode->record.disk_size;
    struct inode_record before = counted_record(inode, slot.bytes);
    encode_record(inode, inode->record, slot.bytes);
    const char *problem = verify_stored(inode, slot.bytes);
    inode_slot_close(handle, inode, &slot);
    /* The handle has changes, so this aborts the journal. */
    if (problem)
        return inode_damaged(inode, problem);
    volume_need_file_size(handle, inode->volume, inode->record.disk_size);

    /* A size may rely on zeros that were written in place, and an fsync on any such write. */
    handle->flush_ticket = max_u64(handle->flush_ticket, inode->flush_ticket);
    handle->exposes_data |= matters_to_data;
    inode->map.has_changed = false;
    inode->has_stale_times = false;
    inode->sync_tid = handle->tid;
    if (matters_to_data)
        inode->datasync_tid = handle->tid;
    return quota_follow_slot(handle, inode, &before, &inode->record);
}

int inode_store_and_stop(struct handle *handle, struct inode *inode, int result)
{
    int err = handle->has_changes || !result ? inode_store(handle, inode) : 0;
    return journal_stop(handle, err ? err : result);
}

int inode_renew(struct handle *handle, struct inode *inode, unsigned credits)
{
    credits += INODE_STORE_CREDITS;
    int err = handle->credits < credits ? inode_store(handle, inode) : 0;
    return err ? err : journal_renew(handle, credits);
}
