/*
 * A value inode has no times. Its access time is the value's checksum, and its change time and
 * version are the halves of the reference count. The table's `values.lock` guards those.
 */
#include "inode/xattr_values.h"

#include "base/checksum.h"
#include "inode/contents.h"
#include "inode/orphan.h"
#include "inode/quota.h"

static uint32_t checksum_of(const struct inode *owner, const uint8_t *value, size_t bytes)
{
    return crc32c(owner->volume->geometry.checksum_seed, value, bytes);
}

static _Atomic uint32_t *recent_slot(const struct inode *holder, uint32_t checksum)
{
    return &holder->table->values.recent[checksum % RECENT_VALUES];
}

/* Lustre's older form names its one owner instead of counting, and is charged to nobody. */
static bool is_lustres(const struct inode *holder, const struct inode *owner)
{
    return (uint32_t)holder->record.mtime.tv_sec == owner->ino &&
           holder->record.generation == owner->record.generation;
}

/* The last reference of an inode without links would start a handle. */
static void put_holder(struct inode *holder)
{
    struct xattr_values *values = &holder->table->values;
    if (holder->record.links > 0) {
        inode_put(holder);
        return;
    }
    pthread_mutex_lock(&values->mutex);
    values->dead =
        grow_array(values->dead, &values->dead_capacity, values->dead_count + 1, sizeof(holder));
    values->dead[values->dead_count++] = holder;
    pthread_mutex_unlock(&values->mutex);
}

void xattr_values_reap(struct inode_table *table)
{
    struct xattr_values *values = &table->values;
    while (values->dead_count > 0) {
        pthread_mutex_lock(&values->mutex);
        struct inode *holder = values->dead_count > 0 ? values->dead[--values->dead_count] : NULL;
        pthread_mutex_unlock(&values->mutex);
        inode_put(holder);
    }
}

static int get_holder(struct inode *owner, const struct xattr *xattr, struct inode **holder)
{
    int err = inode_get(owner->table, xattr->value_ino, INODE_OF_XATTR, holder);
    if (err)
        return err;
    if (has_flags(*holder, EXT4_EA_INODE_FL) && S_ISREG((*holder)->type) &&
        (*holder)->size == xattr->value_bytes && (*holder)->record.links > 0)
        return 0;
    put_holder(*holder);
    return inode_damaged(owner, "bad xattr value");
}

static int copy_blocks(struct inode *holder, uint8_t *value)
{
    struct cache *cache = holder->volume->cache;
    struct buffer_type type = {.kind = buffer_kind(KIND_XATTR_VALUE, holder->ino)};
    for (size_t at = 0; at < holder->size; at += cache->page_bytes) {
        struct page *buffer;
        int err = contents_read(holder, at / cache->page_bytes, &type, &buffer);
        if (err)
            return err;
        memcpy(value + at, buffer->data, min_u64(holder->size - at, cache->page_bytes));
        page_put(cache, buffer);
    }
    return 0;
}

int xattr_value_read(struct inode *owner, const struct xattr *xattr, uint8_t *value)
{
    struct inode *holder;
    lock_shared(&owner->table->values.lock, RANK_XATTR_VALUES);
    int err = get_holder(owner, xattr, &holder);
    if (!err) {
        err = copy_blocks(holder, value);
        if (!err && !is_lustres(holder, owner)) {
            uint32_t checksum = checksum_of(owner, value, xattr->value_bytes);
            if (checksum == (uint32_t)holder->record.atime.tv_sec)
                *recent_slot(holder, checksum) = holder->ino;
            else
                err = inode_damaged(holder, BAD_CHECKSUM);
        }
        put_holder(holder);
    }
    unlock(&owner->table->values.lock, RANK_XATTR_VALUES);
    return err;
}

static int make_orphan(struct handle *handle, struct inode *holder)
{
    uint32_t ino = holder->ino;
    atomic_compare_exchange_strong(recent_slot(holder, holder->record.atime.tv_sec), &ino, 0);
    holder->record.links = 0;
    int err = inode_store(handle, holder);
    return err ? err : orphan_add(handle, holder);
}

static int add_references(struct handle *handle, struct inode *owner, struct inode *holder,
                          int change)
{
    struct inode_slot slot;
    int err = inode_slot_open(holder, &slot);
    if (err)
        return err;
    uint32_t *low_half = &((struct ext2_inode *)slot.bytes)->osd1.linux1.l_i_version;
    uint64_t count = join_halves(*low_half, holder->record.ctime.tv_sec);
    if (is_lustres(holder, owner))
        count = 1;
    if (count == 0 && holder->record.links > 0) {
        inode_slot_close(NULL, holder, &slot);
        return inode_damaged(holder, "it holds an xattr's value, but counts no references");
    }
    count += change;
    *low_half = count;
    inode_slot_close(handle, holder, &slot);
    holder->record.ctime.tv_sec = (int32_t)(count >> 32);
    holder->record.links = 1;
    return count > 0 ? inode_store(handle, holder) : make_orphan(handle, holder);
}

static int write_blocks(struct handle *handle, struct inode *holder, const uint8_t *value,
                        enum space_class space_class)
{
    struct cache *cache = holder->volume->cache;
    for (size_t at = 0; at < holder->size; at += cache->page_bytes) {
        struct page *buffer;
        int err = contents_add(handle, holder, at / cache->page_bytes, KIND_XATTR_VALUE,
                               space_class, &buffer);
        if (err)
            return err;
        memcpy(buffer->data, value + at, min_u64(holder->size - at, cache->page_bytes));
        journal_dirty(handle, buffer);
        page_put(cache, buffer);
    }
    return 0;
}

/* It has no links yet. Put `*holder` whatever the result, unless it is NULL. */
static int create_holder(struct handle *handle, struct inode *owner, const struct xattr *xattr,
                         uint32_t checksum, enum space_class space_class, struct inode **holder)
{
    struct inode_record record = {
        .mode = S_IFREG | S_IRUSR | S_IWUSR,
        .uid = owner->record.uid,
        .gid = owner->record.gid,
        .flags = EXT4_EA_INODE_FL,
        .disk_size = xattr->value_bytes,
        .atime.tv_sec = (int32_t)checksum,
    };
    int err = inode_create(handle, owner->table, owner->ino, &record, holder);
    if (err)
        return err;
    (*holder)->is_being_made = false;
    err = write_blocks(handle, *holder, xattr->value, space_class);
    int orphan_err = err ? make_orphan(handle, *holder) : 0;
    return orphan_err ? orphan_err : err;
}

/* Sharing only saves space, so a failure is no more than a miss. */
static struct inode *find_equal(struct inode *owner, const struct xattr *xattr, uint32_t checksum)
{
    uint32_t ino = *recent_slot(owner, checksum);
    struct inode *holder;
    /* Whether an equal value is still there depends on when its owner was forgotten. */
    if (!ino || owner->volume->quarantine ||
        inode_get(owner->table, ino, INODE_OF_XATTR, &holder) != 0)
        return NULL;
    uint8_t *value = must_alloc(xattr->value_bytes);
    bool is_equal = (uint32_t)holder->record.atime.tv_sec == checksum &&
                    holder->size == xattr->value_bytes && copy_blocks(holder, value) == 0 &&
                    memcmp(value, xattr->value, xattr->value_bytes) == 0;
    free(value);
    if (!is_equal)
        put_holder(holder);
    return is_equal ? holder : NULL;
}

unsigned xattr_value_store_credits(const struct geometry *geometry, size_t bytes)
{
    uint64_t blocks = div_round_up(bytes, geometry->block_bytes);
    uint64_t allocation = min_u64(blocks * BLOCK_ALLOC_CREDITS,
                                  (uint64_t)geometry->group_count + geometry->descriptor_blocks);
    return INODE_CREATE_CREDITS + MAP_STEP_CREDITS + blocks + allocation;
}

static uint64_t charged_blocks(const struct inode *owner, const struct xattr *xattr)
{
    const struct geometry *geometry = &owner->volume->geometry;
    return round_up(div_round_up(xattr->value_bytes, geometry->block_bytes),
                    blocks_per_cluster(geometry));
}

static int store_shared(struct handle *handle, struct inode *owner, struct xattr *xattr,
                        enum space_class space_class)
{
    uint32_t checksum = checksum_of(owner, xattr->value, xattr->value_bytes);
    lock_exclusive(&owner->table->values.lock, RANK_XATTR_VALUES);
    struct inode *holder = find_equal(owner, xattr, checksum);
    int err = holder ? 0 : create_holder(handle, owner, xattr, checksum, space_class, &holder);
    if (!err)
        err = add_references(handle, owner, holder, 1);
    if (!err) {
        *recent_slot(holder, checksum) = xattr->value_ino = holder->ino;
        xattr->entry_hash = xattr_entry_hash(xattr->key.name, checksum);
    }
    if (holder)
        put_holder(holder);
    unlock(&owner->table->values.lock, RANK_XATTR_VALUES);
    return err;
}

int xattr_value_store(struct handle *handle, struct inode *owner, struct xattr *xattr,
                      enum space_class space_class)
{
    struct quota_usage charge = {charged_blocks(owner, xattr), 1};
    int err = quota_take(owner->map.payers, charge, space_class);
    if (err)
        return err;
    err = store_shared(handle, owner, xattr, space_class);
    if (!err)
        map_charge(&owner->map, (int64_t)charge.blocks);
    quota_give_back(owner->map.payers, (struct quota_usage){charge.blocks, err != 0});
    return err ? err : quota_count_value(handle, owner, 1);
}

int xattr_value_add_references(struct handle *handle, struct inode *owner,
                               const struct xattr *xattr, int change)
{
    struct inode *holder;
    lock_exclusive(&owner->table->values.lock, RANK_XATTR_VALUES);
    int err = get_holder(owner, xattr, &holder);
    if (!err) {
        err = is_lustres(holder, owner) ? 0 : add_references(handle, owner, holder, change);
        put_holder(holder);
    }
    unlock(&owner->table->values.lock, RANK_XATTR_VALUES);
    return err;
}

int xattr_value_uncharge(struct handle *handle, struct inode *owner, const struct xattr *xattr)
{
    map_charge(&owner->map, -(int64_t)charged_blocks(owner, xattr));
    quota_give_back(owner->map.payers, (struct quota_usage){.inodes = 1});
    return quota_count_value(handle, owner, -1);
}

int xattr_value_remove(struct handle *handle, struct inode *owner, const struct xattr *xattr)
{
    struct inode *holder;
    bool is_charged = false;
    lock_exclusive(&owner->table->values.lock, RANK_XATTR_VALUES);
    int err = get_holder(owner, xattr, &holder);
    if (!err) {
        is_charged = !is_lustres(holder, owner);
        err = add_references(handle, owner, holder, -1);
        put_holder(holder);
    }
    unlock(&owner->table->values.lock, RANK_XATTR_VALUES);
    return err || !is_charged ? err : xattr_value_uncharge(handle, owner, xattr);
}
