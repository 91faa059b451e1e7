#include "file/range_lock.h"

/* So much of a file shares a shard. A request then spans two at most. */
#define CHUNK_BYTES MAX_READ_BYTES

enum {
    SHARD_BITS = 7,
    SHARDS = 1 << SHARD_BITS,
};

struct range_shard {
    CACHE_ALIGNED pthread_mutex_t mutex;
    TAILQ_HEAD(, range_part) parts; /* held and waiting, in order of arrival */
    struct waitq released;
};

struct range_shard *range_shards_create(void)
{
    struct range_shard *shards = must_zalloc_aligned(SHARDS * sizeof(*shards));
    for (unsigned i = 0; i < SHARDS; i++)
        TAILQ_INIT(&shards[i].parts);
    return shards;
}

static bool must_wait(const struct range_part *part)
{
    const struct range_part *earlier = TAILQ_FIRST(&part->shard->parts);
    for (; earlier != part; earlier = TAILQ_NEXT(earlier, link))
        if (earlier->inode == part->inode && earlier->first < part->end &&
            part->first < earlier->end &&
            (earlier->mode == RANGE_EXCLUSIVE || part->mode == RANGE_EXCLUSIVE))
            return true;
    return false;
}

static void lock_part(struct range_part *part)
{
    struct range_shard *shard = part->shard;
    pthread_mutex_lock(&shard->mutex);
    TAILQ_INSERT_TAIL(&shard->parts, part, link);
    while (must_wait(part))
        waitq_wait(&shard->released, &shard->mutex, "a range of a file");
    pthread_mutex_unlock(&shard->mutex);
}

void range_lock(struct range_lock *lock, struct inode *inode, uint64_t offset, uint64_t bytes,
                enum range_mode mode)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    uint64_t chunk_blocks = CHUNK_BYTES >> shift;
    uint64_t first = offset >> shift;
    uint64_t end = ((offset + max_u64(bytes, 1) - 1) >> shift) + 1;
    if (end <= first || (end - 1) / chunk_blocks - first / chunk_blocks >= ARRAY_LEN(lock->parts)) {
        range_lock_whole(lock, inode);
        return;
    }
    lock_shared(&as_file(inode)->contents_lock, RANK_CONTENTS);
    lock_rank_enter(RANK_RANGE);
    lock->inode = inode;
    lock->part_count = 0;
    /* In rising order, so that no two can each hold what the other waits for. */
    while (first < end) {
        uint64_t chunk = first / chunk_blocks;
        unsigned number = hash_to_bits(join_halves(chunk, inode->ino), SHARD_BITS);
        struct range_part *part = &lock->parts[lock->part_count++];
        *part = (struct range_part){.shard = &files_of(inode)->range_shards[number],
                                    .inode = inode,
                                    .first = first,
                                    .end = min_u64(end, (chunk + 1) * chunk_blocks),
                                    .mode = mode};
        lock_part(part);
        first = part->end;
    }
}

void range_lock_whole(struct range_lock *lock, struct inode *inode)
{
    lock_exclusive(&as_file(inode)->contents_lock, RANK_CONTENTS);
    lock_rank_enter(RANK_RANGE);
    lock->inode = inode;
    lock->part_count = 0;
}

void range_unlock(struct range_lock *lock)
{
    for (struct range_part *part = lock->parts; part < lock->parts + lock->part_count; part++) {
        struct range_shard *shard = part->shard;
        pthread_mutex_lock(&shard->mutex);
        TAILQ_REMOVE(&shard->parts, part, link);
        waitq_wake_all(&shard->released);
        pthread_mutex_unlock(&shard->mutex);
    }
    lock_rank_leave(RANK_RANGE);
    unlock(&as_file(lock->inode)->contents_lock, RANK_CONTENTS);
}
