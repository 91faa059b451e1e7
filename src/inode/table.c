/* Finding inodes by number, and their lifetime. */
#include "inode/ghost.h"
#include "inode/orphan.h"

/* A steady stream of deletions must not hold up a writer for ever. */
#define DELETION_PATIENCE_NS (5 * NS_PER_S)

enum {
    FIRST_BUCKET_BITS = 4
};

struct inode_shard {
    CACHE_ALIGNED pthread_mutex_t mutex;
    LIST_HEAD(inode_bucket, inode) * buckets;
    unsigned bucket_bits;
    size_t count;
    struct waitq changed;
    /*
     * The latest transaction id and flush ticket of any evicted inode. An inode that is loaded
     * again has lost its own ids and ticket, and takes these instead.
     */
    tid_t evicted_tid;
    uint64_t evicted_flush_ticket;
};

static size_t bucket_count(const struct inode_shard *shard)
{
    return (size_t)1 << shard->bucket_bits;
}

void inode_table_init(struct inode_table *table, struct volume *volume, size_t object_bytes)
{
    *table = (struct inode_table){
        .volume = volume,
        .object_bytes = object_bytes,
        .shards = must_zalloc_aligned(INODE_SHARDS * sizeof(*table->shards)),
        .next_generation = random_u32(),
    };
    TAILQ_INIT(&table->orphans);
    for (struct inode_shard *shard = table->shards; shard < table->shards + INODE_SHARDS; shard++) {
        shard->bucket_bits = FIRST_BUCKET_BITS;
        shard->buckets = must_zalloc(bucket_count(shard) * sizeof(*shard->buckets));
    }
}

void inode_table_destroy(struct inode_table *table)
{
    DEBUG_ASSERT(table->count == 0);
    for (unsigned i = 0; table->shards && i < INODE_SHARDS; i++)
        free(table->shards[i].buckets);
    free(table->shards);
    free(table->values.dead);
    table->values.dead = NULL;
    table->shards = NULL;
}

/* Returns with the shard's mutex held. */
static struct inode_shard *lock_shard_of(struct inode_table *table, uint32_t ino)
{
    struct inode_shard *shard = &table->shards[hash_to_bits(ino, INODE_SHARD_BITS)];
    pthread_mutex_lock(&shard->mutex);
    return shard;
}

static struct inode_bucket *bucket_of(struct inode_shard *shard, uint32_t ino)
{
    return &shard->buckets[hash_to_bits(ino, INODE_SHARD_BITS + shard->bucket_bits) %
                           bucket_count(shard)];
}

static void grow(struct inode_shard *shard)
{
    struct inode_bucket *old = shard->buckets;
    size_t old_count = bucket_count(shard);
    shard->bucket_bits++;
    shard->buckets = must_zalloc(bucket_count(shard) * sizeof(*old));
    for (size_t i = 0; i < old_count; i++) {
        struct inode *next;
        for (struct inode *inode = LIST_FIRST(&old[i]); inode; inode = next) {
            next = LIST_NEXT(inode, hash_link);
            LIST_INSERT_HEAD(bucket_of(shard, inode->ino), inode, hash_link);
        }
    }
    free(old);
}

static struct inode *find_locked(struct inode_shard *shard, uint32_t ino)
{
    struct inode *inode;
    LIST_FOREACH (inode, bucket_of(shard, ino), hash_link)
        if (inode->ino == ino)
            break;
    return inode;
}

static struct inode *add_locked(struct inode_table *table, struct inode_shard *shard, uint32_t ino)
{
    struct inode *inode = must_zalloc(table->object_bytes);
    *inode = (struct inode){
        .table = table,
        .volume = table->volume,
        .ino = ino,
        .state = INODE_LOADING,
        .references = 1,
        .sync_tid = shard->evicted_tid,
        .datasync_tid = shard->evicted_tid,
        .flush_ticket = shard->evicted_flush_ticket,
        .pages.number = ino,
        .map = {.volume = table->volume, .ino = ino},
    };
    inode->map.root = (extent_node *)inode->record.root;
    inode->map.block_count = &inode->record.blocks;
    table->count++;
    if (++shard->count > bucket_count(shard))
        grow(shard);
    LIST_INSERT_HEAD(bucket_of(shard, ino), inode, hash_link);
    return inode;
}

void inode_unhash(struct inode *inode)
{
    struct inode_shard *shard = lock_shard_of(inode->table, inode->ino);
    if (inode->state != INODE_UNHASHED) {
        inode->state = INODE_UNHASHED;
        LIST_REMOVE(inode, hash_link);
        shard->count--;
        inode->table->count--;
        shard->evicted_tid = max_u64(shard->evicted_tid, inode->sync_tid);
        shard->evicted_flush_ticket = max_u64(shard->evicted_flush_ticket, inode->flush_ticket);
        waitq_wake_all(&shard->changed);
    }
    pthread_mutex_unlock(&shard->mutex);
}

static int end_loading(struct inode *inode, int err, struct inode **loaded)
{
    if (err) {
        inode_unhash(inode);
        free(inode);
        return err;
    }
    struct inode_shard *shard = lock_shard_of(inode->table, inode->ino);
    inode->state = INODE_LIVE;
    waitq_wake_all(&shard->changed);
    pthread_mutex_unlock(&shard->mutex);
    *loaded = inode;
    return 0;
}

static int bad_number(struct inode_table *table, uint32_t ino, const char *problem)
{
    return volume_damaged(table->volume, problem, "a reference to inode %" PRIu32, ino);
}

/* With the shard's mutex held: a reference, or NULL if it is not in memory. */
static struct inode *hold_once_settled(struct inode_shard *shard, uint32_t ino)
{
    struct inode *found;
    while ((found = find_locked(shard, ino)) && found->state != INODE_LIVE)
        waitq_wait(&shard->changed, &shard->mutex, "an inode to come or go");
    if (found)
        found->references++;
    return found;
}

static bool is_being_deleted(struct inode_shard *shard, uint32_t ino)
{
    const struct inode *found = find_locked(shard, ino);
    return found && found->state == INODE_LEAVING && found->record.links == 0;
}

int inode_get(struct inode_table *table, uint32_t ino, enum inode_access access,
              struct inode **inode)
{
    const struct geometry *geometry = &table->volume->geometry;
    bool is_reserved = inode_is_reserved(geometry, ino);
    if (ino == 0 || ino > geometry->inode_count || (is_reserved && access != INODE_OF_VOLUME))
        return bad_number(table, ino, "no file can have that number");

    struct inode_shard *shard = lock_shard_of(table, ino);
    /* The deletion would wait for our caller, who may hold a handle, or be doing it. */
    if (access == INODE_OF_XATTR && is_being_deleted(shard, ino)) {
        pthread_mutex_unlock(&shard->mutex);
        return bad_number(table, ino, "an xattr's value is in a file that is being deleted");
    }
    struct inode *found = hold_once_settled(shard, ino);
    bool is_new = !found;
    if (is_new)
        found = add_locked(table, shard, ino);
    pthread_mutex_unlock(&shard->mutex);

    if (is_new)
        return end_loading(found, inode_load(found, access), inode);
    *inode = found;
    return 0;
}

/* -EAGAIN if it is in memory. The caller keeps numbers from being handed out. */
static int load_if_used(struct inode_table *table, uint32_t ino, struct inode **inode)
{
    struct inode_shard *shard = lock_shard_of(table, ino);
    struct inode *added = find_locked(shard, ino) ? NULL : add_locked(table, shard, ino);
    pthread_mutex_unlock(&shard->mutex);
    if (!added)
        return -EAGAIN;
    /* A slot that is not in use may hold anything. */
    bool is_used;
    int err = inode_number_is_used(table->volume, ino, &is_used);
    if (!err)
        err = is_used ? inode_load(added, INODE_BY_HANDLE) : -ESTALE;
    return end_loading(added, err, inode);
}

int inode_get_if_used(struct inode_table *table, uint32_t ino, struct inode **inode)
{
    for (;;) {
        /* Not under the lock: a deletion may wait for a commit, and that for a creation. */
        struct inode_shard *shard = lock_shard_of(table, ino);
        *inode = hold_once_settled(shard, ino);
        pthread_mutex_unlock(&shard->mutex);
        if (*inode)
            return 0;
        lock_exclusive(&table->numbers_lock, RANK_INODE_NUMBERS);
        int err = load_if_used(table, ino, inode);
        unlock(&table->numbers_lock, RANK_INODE_NUMBERS);
        if (err != -EAGAIN)
            return err;
    }
}

static struct inode *find_live(struct inode_table *table, uint32_t ino, unsigned references)
{
    struct inode_shard *shard = lock_shard_of(table, ino);
    struct inode *found = find_locked(shard, ino);
    if (found && found->state != INODE_LIVE)
        found = NULL;
    if (found)
        found->references += references;
    pthread_mutex_unlock(&shard->mutex);
    return found;
}

struct inode *inode_find(struct inode_table *table, uint32_t ino)
{
    return find_live(table, ino, 1);
}

struct inode *inode_peek(struct inode_table *table, uint32_t ino)
{
    return find_live(table, ino, 0);
}

static int create_granted(struct handle *handle, struct inode_table *table,
                          const struct inode_grant *grant, const struct inode_record *record,
                          uint32_t generation, struct inode **inode)
{
    struct inode_shard *shard = lock_shard_of(table, grant->ino);
    struct inode *created =
        find_locked(shard, grant->ino) ? NULL : add_locked(table, shard, grant->ino);
    pthread_mutex_unlock(&shard->mutex);
    if (!created)
        return bad_number(table, grant->ino, "the bitmap shows it as free");

    created->record = *record;
    created->record.generation = generation;
    created->flush_ticket = 0;
    created->is_being_made = true;
    return end_loading(created, inode_format(handle, created, grant->is_block_unused), inode);
}

int inode_create(struct handle *handle, struct inode_table *table, uint32_t parent_ino,
                 const struct inode_record *record, struct inode **inode)
{
    struct inode_grant grant;
    lock_shared(&table->numbers_lock, RANK_INODE_NUMBERS);
    int err =
        inode_number_allocate(handle, table->volume, parent_ino, S_ISDIR(record->mode), &grant);
    if (!err)
        err = create_granted(handle, table, &grant, record, table->next_generation++, inode);
    unlock(&table->numbers_lock, RANK_INODE_NUMBERS);
    return err;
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
    struct inode_shard *shard = lock_shard_of(inode->table, inode->ino);
    bool is_last = --inode->references == 0;
    if (is_last) {
        inode->state = INODE_LEAVING;
        if (inode->record.links == 0)
            inode->table->deletions++;
    }
    pthread_mutex_unlock(&shard->mutex);
    return is_last;
}

void inode_put(struct inode *inode)
{
    if (!inode || !drop_reference(inode))
        return;
    struct inode_table *table = inode->table;
    struct cache *cache = inode->volume->cache;
    /* Until its writes end, the inode must not be loaded again, nor its blocks be freed. */
    pages_wait_writeback(&inode->pages, 0, LBLK_END);
    pages_drop(cache, &inode->pages, 0, LBLK_END);
    map_unload(&inode->map);

    /* An orphan that cannot be deleted stays on the disk's list, for the next mount or e2fsck. */
    bool is_unlinked = inode->record.links == 0;
    if (inode_is_ghost(inode))
        ghost_release(inode);
    else if (is_unlinked && inode->volume->journal)
        inode_delete(inode);
    orphan_abandon(inode);
    inode_unhash(inode);
    if (inode->is_unlinked)
        table->unlinked_count--;
    free(inode);
    if (is_unlinked)
        table->deletions--;
}

bool inode_table_wait_for_deletions(struct inode_table *table)
{
    bool had_any = table->deletions > 0;
    uint64_t deadline_ns = monotonic_ns() + DELETION_PATIENCE_NS;
    while (table->deletions > 0 && monotonic_ns() < deadline_ns)
        fiber_sleep(NS_PER_MS);
    return had_any;
}

void inode_table_visit(struct inode_table *table, unsigned shard_number,
                       void (*visit)(struct inode *inode, void *context), void *context)
{
    struct inode_shard *shard = &table->shards[shard_number];
    pthread_mutex_lock(&shard->mutex);
    for (size_t i = 0; i < bucket_count(shard); i++) {
        struct inode *inode;
        LIST_FOREACH (inode, &shard->buckets[i], hash_link)
            if (inode->state == INODE_LIVE)
                visit(inode, context);
    }
    pthread_mutex_unlock(&shard->mutex);
}

struct snapshot {
    struct inode **inodes;
    size_t count;
    size_t capacity;
};

static void add_to_snapshot(struct inode *inode, void *context)
{
    struct snapshot *snapshot = context;
    snapshot->inodes =
        grow_array(snapshot->inodes, &snapshot->capacity, snapshot->count + 1, sizeof(inode));
    snapshot->inodes[snapshot->count++] = inode;
    inode_hold(inode);
}

struct inode **inode_table_snapshot(struct inode_table *table, size_t *count)
{
    struct snapshot snapshot = {0};
    for (unsigned i = 0; table->shards && i < INODE_SHARDS; i++)
        inode_table_visit(table, i, add_to_snapshot, &snapshot);
    *count = snapshot.count;
    return snapshot.inodes;
}
