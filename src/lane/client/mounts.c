/* The mounts whose segments this process has attached. */
#include "client.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

static struct mount mounts[MAX_MOUNTS];
static atomic_bool is_changing;
static pthread_rwlock_t retention = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

bool mounts_retain(void)
{
    return pthread_rwlock_tryrdlock(&retention) == 0;
}

void mounts_release(void)
{
    pthread_rwlock_unlock(&retention);
}

/* So that a child inherits no join that is half done. */
static void before_fork(void)
{
    pthread_rwlock_wrlock(&retention);
}

static void in_child(void)
{
    retention = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

__attribute__((constructor)) static void follow_forks(void)
{
    pthread_atfork(before_fork, mounts_release, in_child);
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
    return mount->notes && lane_keeper(mount->maps) != 0;
}

static const struct mount *find(uint64_t serial)
{
    for (const struct mount *mount = mounts; mount < mounts + MAX_MOUNTS; mount++)
        if (is_live(mount) && mount->maps->mount_serial == serial)
            return mount;
    return NULL;
}

/*
 * The maps say what we open and read with our own rights, so they must be root's or our user's. A
 * segment takes the place of a former one, which other threads may still be looking at.
 */
static void *attach(int id, size_t bytes, const void *former, int flags)
{
    struct shmid_ds status;
    if (shmctl(id, IPC_STAT, &status) != 0 || status.shm_segsz != bytes ||
        (status.shm_perm.cuid != 0 && status.shm_perm.cuid != geteuid()))
        return NULL;
    void *memory = shmat(id, former, flags | (former ? SHM_REMAP : 0));
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_DONTDUMP);
    return memory;
}

static void replace_with_zeros(const void *memory, size_t bytes)
{
    if (memory)
        (void)!mmap((void *)memory, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
}

static const struct mount *join(const struct lane_ticket *issued)
{
    struct mount *mount = mounts;
    while (is_live(mount))
        if (++mount == mounts + MAX_MOUNTS)
            return NULL;
    const struct lane_maps *maps = attach(issued->maps_id, sizeof(*maps), mount->maps, SHM_RDONLY);
    if (!maps)
        return NULL;
    mount->maps = maps;
    struct lane_notes *notes = maps->mount_serial == issued->mount_serial
                                   ? attach(maps->notes_id, sizeof(*notes), mount->notes, 0)
                                   : NULL;
    if (!notes) {
        replace_with_zeros(maps, sizeof(*maps));
        return NULL;
    }
    mount->notes = notes;
    mount_count(mount, LANE_JOINS, 1);
    return mount;
}

static const struct mount *find_or_join(const struct lane_ticket *issued)
{
    const struct mount *mount = find(issued->mount_serial);
    if (mount)
        return mount;
    struct shield shield;
    shield_raise(&shield);
    if (mounts_retain()) {
        if (!atomic_exchange(&is_changing, true)) {
            mount = find(issued->mount_serial);
            mount = mount ? mount : join(issued);
            is_changing = false;
        }
        mounts_release();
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
    /* It fails in a signal handler that has interrupted a fork, and then we have the lock. */
    bool has_locked = pthread_rwlock_wrlock(&retention) == 0;
    for (struct mount *mount = mounts; mount < mounts + MAX_MOUNTS; mount++) {
        replace_with_zeros(mount->maps, sizeof(*mount->maps));
        replace_with_zeros(mount->notes, sizeof(*mount->notes));
    }
    if (has_locked)
        mounts_release();
}
