/*
 * The live data: the newest copy of each data block that is in the log. Reads and overwrites ask
 * here for every block, so it is sharded and needs no lock of the journal's. Changes come under the
 * journal's mutex as well.
 */
#include "journal/internal.h"

enum {
    /* So many neighbours share a shard. */
    CHUNK_BLOCKS = 64
};

RB_DEFINE(live_tree, frozen, live_node, compare_frozen)

static struct live_shard *shard_of(struct journal *journal, uint64_t pblk)
{
    return &journal->live[pblk / CHUNK_BLOCKS % LIVE_SHARDS];
}

/* With the shard's mutex or the journal's held. */
static struct frozen *first_from(struct live_shard *shard, uint64_t pblk)
{
    struct frozen key = {.pblk = pblk};
    return RB_NFIND(live_tree, &shard->copies, &key);
}

static struct frozen *find(struct live_shard *shard, uint64_t pblk)
{
    struct frozen *frozen = first_from(shard, pblk);
    return frozen && frozen->pblk == pblk ? frozen : NULL;
}

struct frozen *live_replace(struct journal *journal, struct frozen *frozen)
{
    struct live_shard *shard = shard_of(journal, frozen->pblk);
    pthread_mutex_lock(&shard->mutex);
    struct frozen *older = find(shard, frozen->pblk);
    if (older) {
        RB_REMOVE(live_tree, &shard->copies, older);
        older->is_newest = false;
    } else {
        shard->count++;
    }
    RB_INSERT(live_tree, &shard->copies, frozen);
    frozen->is_newest = true;
    pthread_mutex_unlock(&shard->mutex);
    return older;
}

void live_remove(struct journal *journal, struct frozen *frozen)
{
    struct live_shard *shard = shard_of(journal, frozen->pblk);
    pthread_mutex_lock(&shard->mutex);
    RB_REMOVE(live_tree, &shard->copies, frozen);
    frozen->is_newest = false;
    shard->count--;
    pthread_mutex_unlock(&shard->mutex);
}

struct frozen *live_find_any(struct journal *journal, uint64_t pblk, uint32_t count)
{
    uint64_t end = pblk + min_u64(count, (uint64_t)LIVE_SHARDS * CHUNK_BLOCKS);
    for (uint64_t at = pblk - pblk % CHUNK_BLOCKS; at < end; at += CHUNK_BLOCKS) {
        struct frozen *frozen = first_from(shard_of(journal, at), pblk);
        if (frozen && frozen->pblk - pblk < count)
            return frozen;
    }
    return NULL;
}

/* A bit for each live block of the chunk that starts at `first`. */
static uint64_t live_in_chunk(struct journal *journal, uint64_t first)
{
    struct live_shard *shard = shard_of(journal, first);
    if (shard->count == 0)
        return 0;
    uint64_t bits = 0;
    pthread_mutex_lock(&shard->mutex);
    struct frozen *frozen = first_from(shard, first);
    for (; frozen && frozen->pblk - first < CHUNK_BLOCKS; frozen = RB_NEXT(live_tree, NULL, frozen))
        bits |= UINT64_C(1) << (frozen->pblk - first);
    pthread_mutex_unlock(&shard->mutex);
    return bits;
}

bool journal_data_is_live(struct journal *journal, uint64_t pblk, uint32_t *count)
{
    uint64_t bits = live_in_chunk(journal, pblk - pblk % CHUNK_BLOCKS);
    bool is_live = bits >> pblk % CHUNK_BLOCKS & 1;
    for (uint64_t at = pblk + 1; at < pblk + *count; at++) {
        if (at % CHUNK_BLOCKS == 0)
            bits = live_in_chunk(journal, at);
        if ((bits >> at % CHUNK_BLOCKS & 1) != is_live)
            *count = at - pblk;
    }
    return is_live;
}

bool journal_read_data(struct journal *journal, uint64_t pblk, uint8_t *data)
{
    struct live_shard *shard = journal ? shard_of(journal, pblk) : NULL;
    if (!shard || shard->count == 0)
        return false;
    pthread_mutex_lock(&shard->mutex);
    const struct frozen *frozen = find(shard, pblk);
    if (frozen)
        memcpy(data, frozen->copy->data, journal->cache->page_bytes);
    pthread_mutex_unlock(&shard->mutex);
    return frozen != NULL;
}
