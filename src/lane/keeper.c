#include "lane/keeper.h"

#include <sys/syscall.h>
#include <unistd.h>

static void *keeper_main(void *argument)
{
    struct keeper *keeper = argument;
    pthread_setname_np(pthread_self(), "aiosfs-keeper");
    keeper->entry.next = &keeper->list.list;
    keeper->list = (struct robust_list_head){
        .list.next = &keeper->entry,
        .futex_offset = (intptr_t)keeper->futex - (intptr_t)&keeper->entry,
    };
    if (syscall(SYS_set_robust_list, &keeper->list, sizeof(keeper->list)) == 0)
        *keeper->futex = gettid();
    sem_post(&keeper->has_started);
    TEMP_FAILURE_RETRY(sem_wait(&keeper->may_end));
    return NULL;
}

int keeper_start(struct keeper *keeper, _Atomic uint32_t *futex)
{
    keeper->futex = futex;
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
