/* The mounts whose segments this process has attached. */
#include "client.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#define PAUSE_US 50

static struct mount mounts[MAX_MOUNTS];
/* In a page that any kind of fork wipes, since the child has none of those threads. */
static struct {
    atomic_uint retainers;
    atomic_bool is_changing;
} * gate;

static void *map_zeros(const void *place, size_t bytes)
{
    void *memory =
        mmap((void *)place, bytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0), -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

__attribute__((constructor)) static void make_gate(void)
{
    void *page = map_zeros(NULL, sizeof(*gate));
    if (page && madvise(page, sizeof(*gate), MADV_WIPEONFORK) == 0)
        gate = page;
}

bool mount_retain(const struct mount *mount)
{
    gate->retainers++;
    if (!gate->is_changing && mount->is_joined)
        return true;
    mount_release();
    return false;
}

void mount_release(void)
{
    gate->retainers--;
}

/* Under a shield. False if another thread is changing them. */
static bool begin_change(void)
{
    if (atomic_exchange(&gate->is_changing, true))
        return false;
    while (gate->retainers > 0)
        usleep(PAUSE_US);
    return true;
}

unsigned mount_number(const struct mount *mount)
{
    return mount - mounts;
}

bool ticket_is_valid(const struct ticket *ticket)
{
    atomic_thread_fence(memory_order_acquire);
    return ticket->map->generation == ticket->generation && lane_keeper(ticket->mount->maps) != 0;
}

void mount_count(const struct mount *mount, enum lane_count kind, uint64_t amount)
{
    unsigned shard = (unsigned)sched_getcpu() % LANE_COUNT_SHARDS;
    atomic_fetch_add_explicit(&mount->notes->counts[shard].of[kind], amount, memory_order_relaxed);
}

static bool is_live(const struct mount *mount)
{
    return mount->is_joined && lane_keeper(mount->maps) != 0;
}

static const struct mount *find(uint64_t serial)
{
    for (const struct mount *mount = mounts; mount < mounts + MAX_MOUNTS; mount++)
        if (is_live(mount) && mount->maps->mount_serial == serial)
            return mount;
    return NULL;
}

/* A segment takes the place of a former one, which other threads may still be looking at. */
static bool attach(int id, const void *place, size_t bytes, int flags)
{
    struct shmid_ds status;
    if (!place || shmctl(id, IPC_STAT, &status) != 0 || !lane_segment_is_trusted(&status, bytes) ||
        shmat(id, place, flags | SHM_REMAP) == MAP_FAILED)
        return false;
    madvise((void *)place, bytes, MADV_DONTDUMP);
    return true;
}

/* The addresses stay, or are chosen now. */
static void show_zeros(struct mount *mount)
{
    mount->is_joined = false;
    const struct lane_maps *maps = map_zeros(mount->maps, sizeof(*maps));
    struct lane_notes *notes = map_zeros(mount->notes, sizeof(*notes));
    if (!mount->maps && maps && notes) {
        mount->notes = notes;
        mount->maps = maps;
    }
}

static const struct mount *join(const struct lane_ticket *issued)
{
    struct mount *mount = mounts;
    while (is_live(mount))
        if (++mount == mounts + MAX_MOUNTS)
            return NULL;
    show_zeros(mount);
    const struct lane_maps *maps = mount->maps;
    if (!attach(issued->maps_id, maps, sizeof(*maps), SHM_RDONLY) ||
        maps->mount_serial != issued->mount_serial ||
        !attach(maps->notes_id, mount->notes, sizeof(*mount->notes), 0)) {
        show_zeros(mount);
        return NULL;
    }
    mount->is_joined = true;
    mount_count(mount, LANE_JOINS, 1);
    return mount;
}

static const struct mount *find_or_join(const struct lane_ticket *issued)
{
    const struct mount *mount = find(issued->mount_serial);
    if (mount || !gate)
        return mount;
    struct shield shield;
    shield_raise(&shield);
    if (begin_change()) {
        mount = find(issued->mount_serial);
        mount = mount ? mount : join(issued);
        gate->is_changing = false;
    }
    shield_lower(&shield);
    return mount;
}

bool mounts_admit(const struct lane_ticket *issued, struct ticket *ticket)
{
    bool is_possible = issued->slot < LANE_FILES && issued->generation != 0;
    const struct mount *mount = is_possible ? find_or_join(issued) : NULL;
    if (mount)
        *ticket = (struct ticket){mount, &mount->maps->files[issued->slot], issued->generation};
    return mount != NULL;
}

void mounts_forget(void)
{
    if (!gate)
        return;
    while (!begin_change())
        usleep(PAUSE_US);
    for (struct mount *mount = mounts; mount < mounts + MAX_MOUNTS && mount->maps; mount++)
        show_zeros(mount);
    gate->is_changing = false;
}
