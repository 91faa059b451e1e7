#include "lane/publisher.h"

#include "base/counters.h"
#include "lane/image_readers.h"
#include "lane/keeper.h"
#include "source/claim.h"

/* A map that lacks some blocks is made again no sooner than this. */
#define PARTIAL_LIFETIME_NS NS_PER_S
#define RESTART_INTERVAL_NS NS_PER_S

enum {
    /* An inode's slot is one of so many, from its number on. */
    SLOT_CHOICES = 8,
    MAX_SEARCHES = 4,
    /* The runs may take this part of the cache's size, and one file's a half of that. */
    RUNS_SHARE = 16,
};

struct slot {
    uint32_t ino; /* 0 while it is free */
    bool is_being_filled;
    bool is_spoiled; /* withdrawn while it was being filled */
};

struct publisher {
    struct fs_bypass bypass;
    struct device *device;
    struct lane_config config;
    size_t max_runs;
    struct image_readers image_readers;

    pthread_mutex_t mutex;
    struct segments segments;
    struct keeper keeper;
    struct slot *slots; /* NULL until the first ticket */
    unsigned searches;
    size_t next_run; /* runs are handed out in order, and reused all at once */
    size_t live_runs;
    uint64_t may_restart_at_ns;
    unsigned evictions;
    bool has_issued; /* since withdraw_all() */
    uint64_t collected[LANE_COUNT_KINDS];
};

static struct lane_file *map_of(const struct publisher *publisher, const struct slot *slot)
{
    return &publisher->segments.maps->files[slot - publisher->slots];
}

/* The inode's slot, else a free one, else NULL. */
static struct slot *find_slot(const struct publisher *publisher, uint32_t ino)
{
    struct slot *free_slot = NULL;
    for (unsigned i = SLOT_CHOICES; i-- > 0;) {
        struct slot *slot = &publisher->slots[(ino + i) % LANE_FILES];
        if (slot->ino == ino)
            return slot;
        if (slot->ino == 0)
            free_slot = slot;
    }
    return free_slot;
}

static void end_map(struct publisher *publisher, struct slot *slot)
{
    struct lane_file *map = map_of(publisher, slot);
    if (atomic_exchange(&map->generation, 0) != 0)
        publisher->live_runs -= map->run_count;
    if (publisher->live_runs == 0)
        publisher->next_run = 0;
    if (!slot->is_being_filled)
        slot->ino = 0;
}

static void end_all_maps(struct publisher *publisher, bool spoils_searches)
{
    for (struct slot *slot = publisher->slots; slot < publisher->slots + LANE_FILES; slot++) {
        if (slot->ino != 0) {
            slot->is_spoiled |= spoils_searches;
            end_map(publisher, slot);
        }
    }
}

static void withdraw(struct fs_bypass *bypass, uint32_t ino)
{
    struct publisher *publisher = CONTAINER_OF(bypass, struct publisher, bypass);
    pthread_mutex_lock(&publisher->mutex);
    struct slot *slot = find_slot(publisher, ino);
    if (slot && slot->ino == ino) {
        slot->is_spoiled = true;
        end_map(publisher, slot);
    }
    pthread_mutex_unlock(&publisher->mutex);
}

static bool withdraw_all(struct fs_bypass *bypass)
{
    struct publisher *publisher = CONTAINER_OF(bypass, struct publisher, bypass);
    pthread_mutex_lock(&publisher->mutex);
    bool had_issued = publisher->has_issued;
    publisher->has_issued = false;
    if (had_issued || publisher->searches > 0)
        end_all_maps(publisher, true);
    pthread_mutex_unlock(&publisher->mutex);
    return had_issued;
}

static bool is_image_open(struct fs_bypass *bypass)
{
    return image_readers_exist(&CONTAINER_OF(bypass, struct publisher, bypass)->image_readers);
}

struct publisher *publisher_create(struct device *device, const struct lane_config *config)
{
    struct publisher *publisher = must_alloc(sizeof(*publisher));
    *publisher = (struct publisher){
        .bypass = {withdraw, withdraw_all, is_image_open},
        .device = device,
        .config = *config,
        .max_runs = min_u64(config->cache.bytes / RUNS_SHARE / sizeof(struct block_run), LANE_RUNS),
    };
    if (device->is_image)
        image_readers_find_former(&publisher->image_readers, device);
    if (config->mode != LANE_OFF && config->mount_device != 0)
        segments_create(&publisher->segments, config->others);
    return publisher;
}

void publisher_watch(struct publisher *publisher, struct fs *fs)
{
    fs_set_bypass(fs, &publisher->bypass);
}

static struct lane_switches switches_of(const struct publisher *publisher)
{
    const struct lane_config *config = &publisher->config;
    bool may_spin = publisher->device->sched->config.poll != POLL_OFF;
    return (struct lane_switches){
        .waiting = config->mode == LANE_BUSY ? LANE_SPINS
                   : may_spin                ? LANE_MEASURES
                                             : LANE_SLEEPS,
        .uses_ring = publisher->device->backend->uses_ring,
        .preload = config->preload,
        .cache = config->cache,
    };
}

static int start_sharing(struct publisher *publisher)
{
    struct segments *segments = &publisher->segments;
    if (!segments_describe_source(segments, publisher->device))
        return -EOPNOTSUPP;
    segments->maps->mount_device = publisher->config.mount_device;
    segments->maps->switches = switches_of(publisher);
    if (keeper_start(&publisher->keeper, segments->maps->keeper) != 0)
        return -EAGAIN;
    if (publisher->device->is_image)
        image_readers_adopt(&publisher->image_readers, publisher->device, &segments->notes->marks);
    publisher->slots = must_zalloc(LANE_FILES * sizeof(*publisher->slots));
    return 0;
}

void publisher_stop(struct publisher *publisher)
{
    if (publisher->slots)
        keeper_stop(&publisher->keeper);
}

void publisher_destroy(struct publisher *publisher)
{
    if (publisher->slots)
        keeper_wait_for_clients(&publisher->keeper);
    image_readers_destroy(&publisher->image_readers);
    segments_destroy(&publisher->segments);
    free(publisher->slots);
    free(publisher);
}

/*
 * Starting again costs every client a new ticket, so it must win half of the room, or be rare. A
 * map may well be out of use: a read-only mount hears of no close.
 */
static bool make_room(struct publisher *publisher, size_t runs)
{
    if (publisher->next_run + runs > publisher->max_runs &&
        (publisher->live_runs <= publisher->max_runs / 2 ||
         monotonic_ns() >= publisher->may_restart_at_ns)) {
        end_all_maps(publisher, false);
        publisher->may_restart_at_ns = monotonic_ns() + RESTART_INTERVAL_NS;
    }
    return publisher->next_run + runs <= publisher->max_runs;
}

static void publish(struct publisher *publisher, struct slot *slot, const struct fs_layout *layout)
{
    struct lane_maps *maps = publisher->segments.maps;
    struct lane_file *map = map_of(publisher, slot);
    for (size_t i = 0; i < layout->count; i++)
        maps->runs[publisher->next_run + i] = layout->runs[i];
    map->size = layout->size;
    map->improves_at_ns = layout->is_partial ? monotonic_ns() + PARTIAL_LIFETIME_NS : NO_DEADLINE;
    map->ino = slot->ino;
    map->block_shift = layout->block_shift;
    map->first_run = publisher->next_run;
    map->run_count = layout->count;
    map->generation = random_u64() | 1;
    /* An image that never wakes must not run out of marks. */
    image_readers_exist(&publisher->image_readers);
    publisher->next_run += layout->count;
    publisher->live_runs += layout->count;
}

/* With the mutex held, which it lets go of during the search. */
static int fill_slot(struct publisher *publisher, struct slot *slot, struct fs *fs,
                     struct fs_file *file)
{
    if (slot->is_being_filled || publisher->searches == MAX_SEARCHES)
        return -EAGAIN;
    *slot = (struct slot){.ino = fs_inode_number(fs_inode_of(file)), .is_being_filled = true};
    end_map(publisher, slot);
    publisher->searches++;
    pthread_mutex_unlock(&publisher->mutex);

    struct fs_layout layout = {0};
    int err = fs_find_layout(fs, file, publisher->max_runs / 2, &layout);

    pthread_mutex_lock(&publisher->mutex);
    bool is_good = !err && !slot->is_spoiled && make_room(publisher, layout.count);
    if (is_good)
        publish(publisher, slot, &layout);
    else
        slot->ino = 0;
    slot->is_being_filled = false;
    publisher->searches--;
    free(layout.runs);
    return is_good ? 0 : err == -EOPNOTSUPP ? err : -EAGAIN;
}

static int issue_locked(struct publisher *publisher, struct fs *fs, struct fs_file *file,
                        struct lane_ticket *ticket)
{
    uint32_t ino = fs_inode_number(fs_inode_of(file));
    struct slot *slot = find_slot(publisher, ino);
    if (!slot) {
        slot = &publisher->slots[(ino + publisher->evictions++ % SLOT_CHOICES) % LANE_FILES];
        if (slot->is_being_filled)
            return -EAGAIN;
        end_map(publisher, slot);
    }
    struct lane_file *map = map_of(publisher, slot);
    bool is_current = map->generation != 0 && monotonic_ns() < map->improves_at_ns;
    int err = is_current ? 0 : fill_slot(publisher, slot, fs, file);
    if (err)
        return err;
    struct lane_maps *maps = publisher->segments.maps;
    struct transfer_limits limits = device_limits(publisher->device);
    if (memcmp(&limits, &maps->limits, sizeof(limits)) != 0)
        maps->limits = limits;
    publisher->has_issued = true;
    *ticket = (struct lane_ticket){publisher->segments.maps_id, slot - publisher->slots,
                                   map->generation, maps->mount_serial};
    return 0;
}

int publisher_issue(struct publisher *publisher, struct fs *fs, struct fs_file *file,
                    struct lane_ticket *ticket)
{
    if (!publisher->segments.maps)
        return -EOPNOTSUPP;
    /* A client would drop its program's locks on the source by closing that. */
    if (claim_meets_process_lock(publisher->device))
        return -EAGAIN;
    pthread_mutex_lock(&publisher->mutex);
    int err = publisher->slots ? 0 : start_sharing(publisher);
    if (!err)
        err = issue_locked(publisher, fs, file, ticket);
    pthread_mutex_unlock(&publisher->mutex);
    return err;
}

void publisher_collect_counts(struct publisher *publisher)
{
    static const enum counter counters[LANE_COUNT_KINDS] = {
        [LANE_READS] = COUNTER_lane_reads,
        [LANE_READ_BYTES] = COUNTER_lane_read_bytes,
        [LANE_DECLINED] = COUNTER_lane_declined,
        [LANE_JOINS] = COUNTER_lane_joins,
    };
    pthread_mutex_lock(&publisher->mutex);
    for (unsigned kind = 0; publisher->slots && kind < LANE_COUNT_KINDS; kind++) {
        uint64_t total = 0;
        for (unsigned shard = 0; shard < LANE_COUNT_SHARDS; shard++)
            total += publisher->segments.notes->counts[shard].of[kind];
        counter_add(counters[kind], total - publisher->collected[kind]);
        publisher->collected[kind] = total;
    }
    pthread_mutex_unlock(&publisher->mutex);
}
