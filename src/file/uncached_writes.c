#include "file/uncached_writes.h"

enum {
    SHARDS = 256,
    /* A write of several requests is one entry, until reads cut that up. */
    ENTRIES = 8,
};

struct entry {
    uint32_t ino;
    uint64_t from;
    uint64_t to; /* the entry is free unless this is past `from` */
};

/* By inode number. A new entry takes a free place, or else each place in turn. */
struct uncached_writes {
    CACHE_ALIGNED pthread_mutex_t mutex;
    atomic_bool is_used;
    unsigned next_victim;
    struct entry entries[ENTRIES];
};

struct uncached_writes *uncached_writes_create(void)
{
    return must_zalloc_aligned(SHARDS * sizeof(struct uncached_writes));
}

static struct uncached_writes *shard_of(const struct inode *inode)
{
    return &files_of(inode)->uncached_writes[inode->ino % SHARDS];
}

static bool overlaps(const struct entry *entry, const struct entry *other)
{
    return entry->ino == other->ino &&
           max_u64(entry->from, other->from) < min_u64(entry->to, other->to);
}

static void add_locked(struct uncached_writes *shard, struct entry added)
{
    struct entry *place = NULL;
    for (struct entry *entry = shard->entries; entry < shard->entries + ENTRIES; entry++) {
        if (entry->from >= entry->to) {
            place = entry;
        } else if (entry->ino == added.ino && entry->from <= added.to && added.from <= entry->to) {
            added.from = min_u64(added.from, entry->from);
            added.to = max_u64(added.to, entry->to);
            *entry = (struct entry){0};
            place = entry;
        }
    }
    *(place ? place : &shard->entries[shard->next_victim++ % ENTRIES]) = added;
    shard->is_used = true;
}

void uncached_writes_add(struct inode *inode, uint64_t offset, uint64_t bytes)
{
    struct uncached_writes *shard = shard_of(inode);
    pthread_mutex_lock(&shard->mutex);
    add_locked(shard, (struct entry){inode->ino, offset, offset + bytes});
    pthread_mutex_unlock(&shard->mutex);
}

void uncached_writes_forget(struct inode *inode, uint64_t offset, uint64_t bytes)
{
    struct uncached_writes *shard = shard_of(inode);
    if (!shard->is_used)
        return;
    struct entry shown = {inode->ino, offset, offset + bytes};
    struct entry rest = {0};
    pthread_mutex_lock(&shard->mutex);
    for (struct entry *entry = shard->entries; entry < shard->entries + ENTRIES; entry++) {
        if (overlaps(entry, &shown)) {
            if (entry->to > shown.to)
                rest = (struct entry){inode->ino, shown.to, entry->to};
            entry->to = shown.from;
        }
    }
    if (rest.to != 0)
        add_locked(shard, rest);
    pthread_mutex_unlock(&shard->mutex);
}

struct byte_range uncached_writes_find(struct inode *inode, uint64_t offset, uint64_t bytes)
{
    struct uncached_writes *shard = shard_of(inode);
    struct entry wanted = {inode->ino, offset, offset + bytes};
    struct entry first = {.from = wanted.to, .to = wanted.to};
    pthread_mutex_lock(&shard->mutex);
    for (const struct entry *entry = shard->entries; entry < shard->entries + ENTRIES; entry++)
        if (overlaps(entry, &wanted) && entry->from < first.from)
            first = *entry;
    pthread_mutex_unlock(&shard->mutex);
    uint64_t from = max_u64(first.from, offset);
    return (struct byte_range){from, min_u64(first.to, wanted.to) - from};
}
