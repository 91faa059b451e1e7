/* Finding inodes by number, and their lifetime. */
#include "inode/orphan.h"

/* A steady stream of deletions must not hold up a writer for ever. */
#define DELETION_PATIENCE_NS (5 * NS_PER_S)

enum {
    FIRST_BUCKET_COUNT = 1024
};

void inode_table_init(struct inode_table *table, struct volume *volume)
{
    *table = (struct inode_table){
        .volume = volume,
        .buckets = must_zalloc(FIRST_BUCKET_COUNT * sizeof(*table->buckets)),
        .bucket_count = FIRST_BUCKET_COUNT,
        .next_generation = random_u32(),
    };
    TAILQ_INIT(&table->orphans);
}

void inode_table_destroy(struct inode_table *table)
{
    DEBUG_ASSERT(table->count == 0);
    free(table->buckets);
    table->buckets = NULL;
    table->bucket_count = 0;
}

static struct inode_bucket *bucket_of(struct inode_table *table, uint32_t ino)
{
    return &table->buckets[(ino * UINT64_C(0x9e3779b97f4a7c15) >> 32) & (table->bucket_count - 1)];
}

static void grow(struct inode_table *table)
{
    struct inode_bucket *old = table->buckets;
    size_t old_count = table->bucket_count;
    table->bucket_count *= 4;
    table->buckets = must_zalloc(table->bucket_count * sizeof(*old));
    for (size_t i = 0; i < old_count; i++) {
        struct inode *next;
        for (struct inode *inode = LIST_FIRST(&old[i]); inode; inode = next) {
            next = LIST_NEXT(inode, hash_link);
            LIST_INSERT_HEAD(bucket_of(table, inode->ino), inode, hash_link);
        }
    }
    free(old);
}

static struct inode *find_locked(struct inode_table *table, uint32_t ino)
{
    struct inode *inode;
    LIST_FOREACH (inode, bucket_of(table, ino), hash_link)
        if (inode->ino == ino)
            break;
    return inode;
}

static struct inode *add_locked(struct inode_table *table, uint32_t ino)
{
    struct inode *inode = must_alloc(sizeof(*inode));
    *inode = (struct inode){
        .table = table,
        .volume = table->volume,
        .ino = ino,
        .state = INODE_LOADING,
        .references = 1,
        .sync_tid = table->evicted_tid,
        .datasync_tid = table->evicted_tid,
        .flush_ticket = table->evicted_flush_ticket,
        .map = {.volume = table->volume, .ino = ino},
    };
    inode->map.root = (extent_node *)inode->record.root;
    inode->map.block_count = &inode->record.blocks;
    if (++table->count > table->bucket_count)
        grow(table);
    LIST_INSERT_HEAD(bucket_of(table, ino), inode, hash_link);
    return inode;
}

void inode_unhash(struct inode *inode)
{
    struct inode_table *table = inode->table;
    pthread_mutex_lock(&table->mutex);
    if (inode->state != INODE_UNHASHED) {
        inode->state = INODE_UNHASHED;
        LIST_REMOVE(inode, hash_link);
        table->count--;
        table->evicted_tid = max_u64(table->evicted_tid, inode->sync_tid);
        table->evicted_flush_ticket = max_u64(table->evicted_flush_ticket, inode->flush_ticket);
        waitq_wake_all(&table->changed);
    }
    pthread_mutex_unlock(&table->mutex);
}

static int end_loading(struct inode *inode, int err, struct inode **loaded)
{
    if (err) {
        inode_unhash(inode);
        free(inode);
        return err;
    }
    struct inode_table *table = inode->table;
    pthread_mutex_lock(&table->mutex);
    inode->state = INODE_LIVE;
    waitq_wake_all(&table->changed);
    pthread_mutex_unlock(&table->mutex);
    *loaded = inode;
    return 0;
}

static int bad_number(struct inode_table *table, uint32_t ino, const char *problem)
{
    return volume_damaged(table->volume, problem, "a reference to inode %" PRIu32, ino);
}

int inode_get(struct inode_table *table, uint32_t ino, enum inode_access access,
              struct inode **inode)
{
    const struct geometry *geometry = &table->volume->geometry;
    bool is_reserved = ino < geometry->first_user_ino && ino != EXT2_ROOT_INO;
    if (ino == 0 || ino > geometry->inode_count || (is_reserved && access != INODE_OF_VOLUME))
        return bad_number(table, ino, "no file can have that number");

    pthread_mutex_lock(&table->mutex);
    struct inode *found;
    while ((found = find_locked(table, ino)) && found->state != INODE_LIVE)
        waitq_wait(&table->changed, &table->mutex, "an inode to come or go");
    bool is_new = !found;
    if (is_new)
        found = add_locked(table, ino);
    else
        found->references++;
    pthread_mutex_unlock(&table->mutex);

    if (is_new)
        return end_loading(found, inode_load(found, access), inode);
    *inode = found;
    return 0;
}

static int create_granted(struct handle *handle, struct inode_table *table,
                          const struct inode_grant *grant, const struct inode_record *record,
                          uint32_t generation, struct inode **inode)
{
    pthread_mutex_lock(&table->mutex);
    struct inode *created = find_locked(table, grant->ino) ? NULL : add_locked(table, grant->ino);
    pthread_mutex_unlock(&table->mutex);
    if (!created)
        return bad_number(table, grant->ino, "the bitmap shows it as free");

    created->record = *record;
    created->record.generation = generation;
    created->flush_ticket = 0;
    return end_loading(created, inode_format(handle, created, grant->is_block_unused), inode);
}

int inode_create(struct handle *handle, struct inode_table *table, uint32_t parent_ino,
                 const struct inode_record *record, struct inode **inode)
{
    struct inode_grant grant;
    int err =
        inode_number_allocate(handle, table->volume, parent_ino, S_ISDIR(record->mode), &grant);
    return err ? err
               : create_granted(handle, table, &grant, record, table->next_generation++, inode);
}

int inode_create_as(struct handle *handle, struct inode_table *table, uint32_t ino,
                    const struct inode_record *record, struct inode **inode)
{
    struct inode_grant grant;
    int err = inode_number_claim(handle, table->volume, ino, S_ISDIR(record->mode), &grant);
    if (!err)
        err = inode_clear_skipped(handle, table->volume, &grant);
    return err ? err : create_granted(handle, table, &grant, record, record->generation, inode);
}

void inode_hold(struct inode *inode)
{
    inode->references++;
}

/* True for the last reference; the inode is then marked as leaving. */
static bool drop_reference(struct inode *inode)
{
    uint64_t seen = inode->references;
    while (seen > 1)
        if (atomic_compare_exchange_weak(&inode->references, &seen, seen - 1))
            return false;
    struct inode_table *table = inode->table;
    pthread_mutex_lock(&table->mutex);
    bool is_last = --inode->references == 0;
    if (is_last) {
        inode->state = INODE_LEAVING;
        table->deletions += inode->record.links == 0;
    }
    pthread_mutex_unlock(&table->mutex);
    return is_last;
}

void inode_put(struct inode *inode)
{
    if (!inode || !drop_reference(inode))
        return;
    struct inode_table *table = inode->table;
    struct cache *cache = inode->volume->cache;
    /* Until then nobody may load it again and read the disk, nor may its blocks be freed. */
    pages_wait_writeback(cache, &inode->pages, 0, LBLK_END);
    struct reservation reserved = pages_drop(cache, &inode->pages, 0, LBLK_END);
    ASSERT(reserved.tree_blocks == 0);
    map_unload(&inode->map);

    /* If this fails the inode stays an orphan on disk, for the next mount or e2fsck. */
    bool is_unlinked = inode->record.links == 0;
    if (is_unlinked && inode->volume->journal)
        inode_delete(inode);
    orphan_abandon(inode);
    inode_unhash(inode);
    free(inode);
    if (is_unlinked) {
        pthread_mutex_lock(&table->mutex);
        table->deletions--;
        waitq_wake_all(&table->changed);
        pthread_mutex_unlock(&table->mutex);
    }
}

bool inode_table_wait_for_deletions(struct inode_table *table)
{
    pthread_mutex_lock(&table->mutex);
    bool had_any = table->deletions > 0;
    uint64_t deadline_ns = monotonic_ns() + DELETION_PATIENCE_NS;
    while (table->deletions > 0 && monotonic_ns() < deadline_ns)
        waitq_wait_until(&table->changed, &table->mutex, "deletions", deadline_ns);
    pthread_mutex_unlock(&table->mutex);
    return had_any;
}

struct inode **inode_table_snapshot(struct inode_table *table, size_t *count)
{
    pthread_mutex_lock(&table->mutex);
    struct inode **inodes = must_alloc(table->count * sizeof(*inodes));
    *count = 0;
    for (size_t i = 0; i < table->bucket_count; i++) {
        struct inode *inode;
        LIST_FOREACH (inode, &table->buckets[i], hash_link) {
            if (inode->state == INODE_LIVE) {
                inode->references++;
                inodes[(*count)++] = inode;
            }
        }
    }
    pthread_mutex_unlock(&table->mutex);
    return inodes;
}
