#include "lane/keeper.h"

#include <sys/syscall.h>
#include <unistd.h>

#define CLIENT_PATIENCE_NS (500 * NS_PER_MS)

_Static_assert(LANE_FUTEXES < ROBUST_LIST_LIMIT, "Linux follows no longer list");
_Static_assert(sizeof(struct lane_futex) == sizeof(struct robust_list),
               "one offset leads from each entry to its futex");

static void *keeper_main(void *argument)
{
    struct keeper *keeper = argument;
    pthread_setname_np(pthread_self(), "aiosfs-keeper");
    keeper->list = (struct robust_list_head){
        .list.next = keeper->entries,
        .futex_offset = (intptr_t)keeper->futexes - (intptr_t)keeper->entries,
    };
    for (unsigned i = 0; i < LANE_FUTEXES; i++)
        keeper->entries[i].next =
            i + 1 < LANE_FUTEXES ? &keeper->entries[i + 1] : &keeper->list.list;
    /* A client cannot write to the maps, to say that it waits. */
    uint32_t alive = gettid() | FUTEX_WAITERS;
    if (syscall(SYS_set_robust_list, &keeper->list, sizeof(keeper->list)) == 0)
        for (unsigned i = 0; i < LANE_FUTEXES; i++)
            keeper->futexes[i].word = alive;
    sem_post(&keeper->has_started);
    TEMP_FAILURE_RETRY(sem_wait(&keeper->may_end));
    return NULL;
}

int keeper_start(struct keeper *keeper, struct lane_futex futexes[LANE_FUTEXES])
{
    keeper->futexes = futexes;
    sem_init(&keeper->has_started, 0, 0);
    sem_init(&keeper->may_end, 0, 0);
    int err = -pthread_create(&keeper->thread, NULL, keeper_main, keeper);
    if (!err)
        TEMP_FAILURE_RETRY(sem_wait(&keeper->has_started));
    return err;
}

void keeper_stop(struct keeper *keeper)
{
    sem_post(&keeper->may_end);
    pthread_join(keeper->thread, NULL);
}

void keeper_wait_for_clients(const struct keeper *keeper)
{
    uint64_t deadline_ns = monotonic_ns() + CLIENT_PATIENCE_NS;
    for (unsigned i = 0; i < LANE_FUTEXES; i++)
        while (lane_futex_waiters(&keeper->futexes[i]) > 0 && monotonic_ns() < deadline_ns)
            nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
}
